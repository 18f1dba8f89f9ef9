"""Puts a checkpoint's packed weights into a transformers model while transformers loads the rest.

transformers never sees the packed tensors, so it cannot cast, rename or drop them. It would only
warn of a missing tensor and make one up, so its account of the load is checked here too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers.core_model_loading import WeightRenaming

from weightpress.backends import Backend
from weightpress.bits import same_tensors
from weightpress.checkpoint.dialects.gguf import Gguf
from weightpress.checkpoint.dialects.kv_cache import CACHE_SCALE
from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.reader import Checkpoint
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.engines._expert_stacks import stack_block
from weightpress.engines._experts import ModelExperts, sizes_of
from weightpress.engines._layers import (
    DECLARED,
    ModelLinear,
    activations_of,
    table_modules,
)
from weightpress.engines.transformers._unused import check_unused
from weightpress.errors import InputError, error_context, refuse_tensors
from weightpress.nn.lookup import can_look_up
from weightpress.planning.experts import ExpertBlock, find_blocks
from weightpress.planning.modules import (
    expert_projections,
    is_conv1d,
    is_experts,
    is_linear,
    is_transposed,
)
from weightpress.planning.names import key_of, module_of
from weightpress.planning.renaming import Renamer, assemble, split_expert_converters
from weightpress.planning.token_table import TokenTable, token_table
from weightpress.planning.weight_reads import read_by_parents

_HIDDEN = "<packed>"
# Whether the call of `from_pretrained` has `ignore_mismatched_sizes`, which no quantizer is told.
resizes_heads = ContextVar("resizes_heads", default=False)


class _Hide(WeightRenaming):  # type: ignore[misc]
    """Renames the tensors that we load to a name that no model has."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(_HIDDEN, _HIDDEN)
        self._keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _HIDDEN if source_key in self._keys else source_key, None


def _vacate(module: Any, parameters: Iterable[str], nbytes: int) -> None:
    """Take parameters out of the state dict. The model's initialiser still finds them, on meta.

    The buffer `room` tells `device_map` the packed size, and then tells us the device.
    """
    for name in parameters:
        vars(module)[name] = stand_in = module._parameters.pop(name).detach()
        stand_in._is_hf_initialized = True
    room = torch.empty(nbytes, dtype=torch.uint8, device="meta")
    module.register_buffer("room", room, persistent=False)


def _device_of(vacated: Any) -> torch.device:
    """A module that `device_map` sends to the disk stays in memory, where it is small."""
    device: torch.device = vacated.room.device
    del vacated.room
    return torch.device("cpu") if device.type == "meta" else device


def _shapes(model: torch.nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


class ModelLoader:
    """Made while the model is on the meta device. `finish` runs when its dense tensors are in."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, activations: str | None, backend: Backend
    ) -> None:
        self._model, self._checkpoint, self._backend = model, checkpoint, backend
        self._renamer, self._read = Renamer(model), read_by_parents(model)
        self._dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        self._names = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        found = {name: self._renamer.find(name) for name in checkpoint.weights}
        self._destinations = {name: to for name, to in found.items() if to}
        # The weights that make up each parameter: several if transformers fuses them.
        sources: dict[str, list[StoredWeight]] = defaultdict(list)
        for name, to in self._destinations.items():
            sources[to.parameter].append(checkpoint.weights[name])
        packed = {name: ws for name, ws in sources.items() if any(w.format for w in ws)}
        self._check_shapes(packed)

        self._experts = self._reserve_experts(packed, activations)
        self._table = self._reserve_table(packed, sources)
        self._layers = self._reserve_layers(packed, activations)
        self._decoded = packed  # what is left has no packed module to run it
        for target, origin in list(model.all_tied_weights_keys.items()):
            if target in packed and origin in packed:  # transformers would compare them on meta
                del model.all_tied_weights_keys[target]
        if activations not in (DECLARED, None) and not (self._layers or self._experts):
            raise InputError(f"{activations} activations need packed layers, and there are none")
        self._shapes = _shapes(model)
        self.conversions_were_changed = False

    def _check_shapes(self, packed: dict[str, list[StoredWeight]]) -> None:
        for weight in (weight for weights in packed.values() for weight in weights):
            to = self._destinations[weight.name]
            if not to.converter and weight.spec.shape != to.shape:
                needs = f"the model needs {list(to.shape)}"
                raise InputError(f"tensor {weight.name}: it is {weight.spec}, but {needs}")

    def _reserve_experts(
        self, packed: dict[str, list[StoredWeight]], activations: str | None
    ) -> dict[str, tuple[ExpertBlock, str | None]]:
        """Take from `packed` the blocks of fused experts that can stay so."""
        found = {}
        for name, module in self._model.named_modules():
            if not is_experts(module):
                continue
            keys = [key_of(name, parameter) for parameter in expert_projections(module)]
            if not all(key in packed for key in keys):
                continue
            weights = [replace(w, parameter=key) for key in keys for w in packed[key]]
            blocks = list(find_blocks(weights).values())
            turned = (self._destinations[w.name].transposes(w.spec.shape) for w in weights)
            fits = all(
                turns is not None and (w.transposed != turns) == is_transposed(module)
                for w, turns in zip(weights, turned, strict=True)
            )
            if fits and len(blocks) == 1 and len(blocks[0].weights) == len(weights):
                with error_context(f"experts {blocks[0].name}"):
                    blocks[0].require_shapes(*sizes_of(module), "gate_up_proj" in keys[0])
                    found[name] = blocks[0], activations_of(weights[0], activations)
                _vacate(module, expert_projections(module), sum(w.nbytes for w in weights))
                for key in keys:
                    del packed[key]
        return found

    def _reserve_table(
        self, packed: dict[str, list[StoredWeight]], sources: dict[str, list[StoredWeight]]
    ) -> tuple[TokenTable, StoredWeight] | None:
        """Take from `packed` a token embedding that can stay so, with the heads tied to it."""
        model, found = self._model, token_table(self._model)
        if not found:
            return None
        name, heads = found
        keys = [key_of(module, "weight") for module in (name, *heads)]
        stored = [key for key in keys if key in sources]  # a file may have it as the head
        weight = self._as_it_is(packed.get(stored[0], [])) if stored else None
        if not (weight and weight.format and can_look_up(weight.format)):
            return None
        if self._checkpoint.config.get("quant_method") not in (Native.method, Gguf.method):
            return None  # once it is decoded, the model can be saved in a peer's layout again
        del packed[stored[0]]
        if all(self._is_copy(weight, packed.get(key, [])) for key in stored[1:]):
            for key in stored[1:]:
                del packed[key]
        else:
            heads = []
            self._untie(keys[0])
        for module, size in [(name, weight.nbytes), *((head, 0) for head in heads)]:
            _vacate(model.get_submodule(module), ["weight"], size)
            model.all_tied_weights_keys.pop(key_of(module, "weight"), None)
        return TokenTable(name, heads), weight

    def _is_copy(self, weight: StoredWeight, others: list[StoredWeight]) -> bool:
        if not (other := self._as_it_is(others)) or other.format != weight.format:
            return False
        return same_tensors(*(self._checkpoint.packed(w).tensors for w in (weight, other)))

    def _reserve_layers(
        self, packed: dict[str, list[StoredWeight]], activations: str | None
    ) -> dict[str, tuple[StoredWeight, str | None]]:
        """Take from `packed` the weights of linear layers that ours can replace."""
        layers = {}
        for key, weights in list(packed.items()):
            if not (name := module_of(key)) or not (weight := self._as_it_is(weights)):
                continue
            module = self._model.get_submodule(name)
            fits = is_linear(module) and is_conv1d(module) == weight.transposed
            if fits and module not in self._read and self._names[module] == 1:
                with error_context(f"tensor {weight.name}"):
                    layers[name] = weight, activations_of(weight, activations)
                _vacate(module, ["weight"], weight.nbytes)
                self._untie(key)
                del packed[key]
        return layers

    def _as_it_is(self, weights: list[StoredWeight]) -> StoredWeight | None:
        """The one weight that makes up a parameter, unless transformers would rearrange it."""
        plain = weights and not self._destinations[weights[0].name].converter
        return weights[0] if plain else None

    def _untie(self, key: str) -> None:
        """A weight that is packed by itself cannot be shared."""
        model = self._model
        for pair in [pair for pair in model.all_tied_weights_keys.items() if key in pair]:
            del model.all_tied_weights_keys[pair[0]]
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False

    def change_conversions(self, conversions: list[Any]) -> list[Any]:
        """transformers' list of renamings and converters, made to pass over what we load."""
        conversions = [*conversions, *split_expert_converters(self._model)]
        weights = self._checkpoint.weights
        ours = {w.name for ws in self._decoded.values() for w in ws} | self._zero_biases()
        ours |= {name for name, weight in weights.items() if weight.format}
        ours |= set(filter(CACHE_SCALE.search, weights.keys() - self._destinations.keys()))
        for name in sorted(ours):  # a conversion that has matched is undone by `save_pretrained`
            for conversion in conversions:
                name = conversion.rename_source_key(name)[0]
        self.conversions_were_changed = True
        return [_Hide(self._checkpoint.source.specs.keys() - (weights.keys() - ours)), *conversions]

    def _zero_biases(self) -> set[str]:
        """AutoGPTQ stores a bias of zeros for a layer that has none."""
        weights, source = self._checkpoint.weights, self._checkpoint.source
        keys = (w.name.removesuffix("weight") + "bias" for w in weights.values() if w.format)
        extra = (key for key in keys if key in weights and key not in self._destinations)
        return {key for key in extra if not source.read(key).any()}

    def unused(self) -> set[str]:
        """The packed weights that the model has no place for, under the names it would use."""
        weights = (w for w in self._checkpoint.weights.values() if w.format)
        return {self._renamer.rename(w.name) for w in weights if w.name not in self._destinations}

    def finish(self, info: Any) -> None:
        """Check transformers' loading `info`, and load the packed weights."""
        tensors, filled = self._model.state_dict(keep_vars=True), set()
        for name, weights in self._decoded.items():
            with error_context(f"tensor {weights[0].name}"):
                device, decode = tensors[name].device, self._checkpoint.dense
                stored = {w.name: decode(w, self._backend, device).to(device) for w in weights}
                for key, dense in assemble(self._model, self._destinations, stored).items():
                    tensor = tensors[key]
                    tensor.data = dense.to(tensor.device, self._dtypes[key]).contiguous()
                    filled.add(id(tensor))
        self._check(info, {name for name, tensor in tensors.items() if id(tensor) in filled})
        for name, (block, activations) in self._experts.items():
            self._load_experts(name, block, activations)
        if self._table:
            self._load_table(*self._table)
        for name, (weight, activations) in self._layers.items():
            self._load_layer(name, weight, activations)

    def _check(self, info: Any, decoded: set[str]) -> None:
        """Strike our own tensors from `info`, and refuse whatever else it lists."""
        info.missing_keys = set(info.missing_keys) - decoded
        info.unexpected_keys = {key for key in info.unexpected_keys if _HIDDEN not in key}
        # A weight that we decode shows here with the shape of its codes or its empty stand-in.
        wrong = {key: list(shape) for key, shape, _ in info.mismatched_keys if key not in decoded}
        wrong = {k: s for k, s in wrong.items() if not (resizes_heads.get() and self._is_head(k))}
        loaded = _shapes(self._model) | wrong
        info.mismatched_keys = set()  # or its own error, which names nothing, would replace ours
        with error_context(self._checkpoint.source.name):
            lost = (key for key in info.missing_keys if not self._is_new_head(key))
            refuse_tensors("missing", lost)
            check_unused(self._model, info.unexpected_keys)
            info.unexpected_keys = set()
            for key, shape in self._shapes.items():
                if loaded[key] != shape:
                    raise InputError(f"tensor {key} is {loaded[key]}, but the model needs {shape}")

    def _is_new_head(self, key: str) -> bool:
        """Whether another class than the checkpoint's adds the tensor, for the user to train."""
        model, named = self._model, self._checkpoint.source.config.get("architectures")
        return isinstance(named, list) and type(model).__name__ not in named and self._is_head(key)

    def _is_head(self, key: str) -> bool:
        model = self._model
        inside = model.base_model is model or key.startswith(f"{model.base_model_prefix}.")
        return not inside or ".pooler." in f".{key}"

    def _load_experts(self, name: str, block: ExpertBlock, activations: str | None) -> None:
        vacated = self._model.get_submodule(name)
        with error_context(f"experts {block.name}"):
            load = partial(self._checkpoint.packed, device=_device_of(vacated))
            stacks = stack_block(block, load, self._backend)
            experts = ModelExperts(vacated, *stacks, activations, self._backend)
        self._model.set_submodule(name, experts)

    def _load_table(self, table: TokenTable, weight: StoredWeight) -> None:
        device = _device_of(self._model.get_submodule(table.name))
        packed = self._checkpoint.packed(weight).to(device)
        for name, module in table_modules(self._model, table, packed, self._backend).items():
            self._model.set_submodule(name, module)

    def _load_layer(self, name: str, weight: StoredWeight, activations: str | None) -> None:
        vacated = self._model.get_submodule(name)
        packed = self._checkpoint.packed(weight).to(_device_of(vacated))
        in_fp32 = self._model._keep_in_fp32_modules or ()
        if vacated.weight.dtype == torch.float16 and name.rpartition(".")[2] in in_fp32:
            vacated.weight = vacated.weight.float()  # T5 casts the layer's input to this dtype
        with error_context(f"tensor {weight.name}"):
            layer = ModelLinear(packed, vacated, weight.transposed, activations, self._backend)
        self._model.set_submodule(name, layer)
