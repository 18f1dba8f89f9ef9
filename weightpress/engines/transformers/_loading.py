"""Puts a checkpoint's packed weights into a transformers model while transformers loads the rest.

transformers never sees the packed tensors, so it cannot cast, rename or drop them. It would only
warn of a missing tensor and make one up, so its account of the load is checked here too.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from weightpress.backends import Backend
from weightpress.checkpoint.experts import ExpertBlock, find_blocks
from weightpress.checkpoint.reader import Checkpoint
from weightpress.checkpoint.weights import StoredWeight, key_of, module_of, naming
from weightpress.engines._experts import ModelExperts, is_experts, sizes_of
from weightpress.engines._layers import (
    DECLARED,
    ModelEmbedding,
    ModelLinear,
    TiedHead,
    activations_of,
    is_conv1d,
    is_linear,
    read_by_parents,
    token_table,
)
from weightpress.errors import InputError


class _Reserved(torch.nn.Module):
    """Stands for a packed layer during the load. Its room tells `device_map` the layer's size."""

    room: torch.Tensor

    def __init__(self, original: torch.nn.Module, nbytes: int) -> None:
        super().__init__()
        self.dtype, self.transposed = original.get_parameter("weight").dtype, is_conv1d(original)
        self.weight = torch.empty(0, dtype=self.dtype, device="cpu")  # GPT-2's initialiser reads it
        self.padding_idx = getattr(original, "padding_idx", None)
        self.register_parameter("bias", original._parameters.get("bias"))
        room = torch.empty(nbytes, dtype=torch.uint8, device="meta")
        self.register_buffer("room", room, persistent=False)


def _shapes(model: torch.nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


class ModelLoader:
    """Made while the model is on the meta device. `finish` runs when its dense tensors are in."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, activations: str | None, backend: Backend
    ) -> None:
        self._model, self._checkpoint, self._backend = model, checkpoint, backend
        self._layers: dict[str, tuple[StoredWeight, str | None]] = {}
        self._decoded: dict[str, StoredWeight] = {}  # packed, but not the weights of linear layers
        shapes, self._read = _shapes(model), read_by_parents(model)
        rename = _renamer(model, shapes)
        self._experts = self._reserve_experts(activations)
        taken = {w.name for block, _ in self._experts.values() for w in block.weights}
        packed = {}
        for weight in checkpoint.weights.values():
            if weight.format is None or weight.name in taken:
                continue
            with naming(f"tensor {weight.name}"):
                name = rename(weight.name)
                if list(weight.spec.shape) != shapes[name]:
                    raise InputError(f"it is {weight.spec}, but the model needs {shapes[name]}")
                packed[name] = weight
        self._table = self._reserve_table(packed)
        for name, weight in packed.items():
            with naming(f"tensor {weight.name}"):
                owner = module_of(name)
                if owner and self._can_replace(model.get_submodule(owner), weight):
                    self._reserve(owner, weight, activations_of(weight, activations))
                else:
                    self._decoded[name] = weight
        if activations not in (DECLARED, None) and not (self._layers or self._experts):
            raise InputError(f"{activations} activations need packed layers, and there are none")
        self._shapes = _shapes(model)

    def _reserve_experts(
        self, activations: str | None
    ) -> dict[str, tuple[ExpertBlock, str | None]]:
        """Empty the modules of fused experts that can stay packed."""
        model, found = self._model, {}
        owners = {
            key_of(name, "down_proj"): name for name, m in model.named_modules() if is_experts(m)
        }
        rename = _renamer(model, owners, fusing=True)
        for block in find_blocks(self._checkpoint.weights.values()).values():
            try:
                name = owners[rename(block.down[0][0].name)]
            except InputError:
                continue
            module = model.get_submodule(name)
            with naming(f"experts {block.name}"):
                block.require_shapes(*sizes_of(module), module.has_gate)
                if all(w.transposed == module.is_transposed for w in block.weights if w.stacked):
                    found[name] = block, activations_of(block.weights[0], activations)
                    model.set_submodule(name, ModelExperts(module, block.nbytes))
        return found

    def _reserve_table(
        self, packed: dict[str, StoredWeight]
    ) -> tuple[str, list[str], StoredWeight] | None:
        """A token embedding that can stay packed, taken from `packed`; and the heads sharing it."""
        model, found = self._model, token_table(self._model)
        if not found:
            return None
        name, heads = found
        keys = [key_of(module, "weight") for module in (name, *heads)]
        stored = [key for key in keys if key in packed or key in self._checkpoint.weights]
        weight = packed.get(stored[0]) if stored else None  # a file may have it as the head
        if not (weight and weight.format and weight.format.name == "lossless"):
            return None
        del packed[stored[0]]
        if len(stored) > 1:
            heads = []
            self._untie(keys[0])
        for module, size in [(name, weight.nbytes), *((head, 0) for head in heads)]:
            model.set_submodule(module, _Reserved(model.get_submodule(module), size))
            model.all_tied_weights_keys.pop(key_of(module, "weight"), None)
        return name, heads, weight

    def _can_replace(self, module: torch.nn.Module, weight: StoredWeight) -> bool:
        fits = is_linear(module) and is_conv1d(module) == weight.transposed
        return fits and module not in self._read

    def _reserve(self, name: str, weight: StoredWeight, activations: str | None) -> None:
        model = self._model
        model.set_submodule(name, _Reserved(model.get_submodule(name), weight.nbytes))
        self._layers[name] = weight, activations
        self._untie(key_of(name, "weight"))

    def _untie(self, key: str) -> None:
        """A weight that is packed by itself cannot be shared."""
        model = self._model
        for pair in [pair for pair in model.all_tied_weights_keys.items() if key in pair]:
            del model.all_tied_weights_keys[pair[0]]
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False

    def finish(self, info: Any) -> None:
        """Check transformers' `info`, and load what is ours to load."""
        tensors = self._model.state_dict(keep_vars=True)
        self._check(info, tensors)
        for name, weight in self._decoded.items():
            tensor = tensors[name].detach()
            tensor.copy_(self._checkpoint.dense(weight, self._backend, tensor.device))
        for name, (block, activations) in self._experts.items():
            self._load_experts(name, block, activations)
        if self._table:
            self._load_table(*self._table)
        for name, (weight, activations) in self._layers.items():
            self._load_layer(name, weight, activations)

    def _check(self, info: Any, tensors: dict[str, torch.Tensor]) -> None:
        """Strike our tensors from `info`, and refuse whatever else it lists."""
        filled = {id(tensors[name]) for name in self._decoded}
        info.missing_keys = {key for key in info.missing_keys if id(tensors[key]) not in filled}
        info.unexpected_keys = set(info.unexpected_keys) - self._our_keys() - self._idle_biases()
        info.unexpected_keys -= self._expert_keys(info.unexpected_keys)
        loaded = _shapes(self._model) | {key: list(shape) for key, shape, _ in info.mismatched_keys}
        info.mismatched_keys = set()  # or its own error, which names nothing, would replace ours
        with naming(self._checkpoint.source.name):
            _refuse("missing", info.missing_keys)
            _refuse("unexpected", info.unexpected_keys)
            for key, shape in self._shapes.items():
                if loaded[key] != shape:
                    raise InputError(f"tensor {key} is {loaded[key]}, but the model needs {shape}")

    def _load_experts(self, name: str, block: ExpertBlock, activations: str | None) -> None:
        experts = self._model.get_submodule(name)
        with naming(f"experts {block.name}"):
            first, down = block.load(self._checkpoint, experts.room.device, self._backend)
            experts.fill(first, down, activations, self._backend)

    def _load_table(self, name: str, heads: list[str], weight: StoredWeight) -> None:
        model, reserved = self._model, self._model.get_submodule(name)
        packed = self._checkpoint.packed(weight).to(reserved.room.device)
        table = ModelEmbedding(packed, reserved, self._backend)
        model.set_submodule(name, table)
        for head in heads:
            model.set_submodule(head, TiedHead(table, model.get_submodule(head).bias))

    def _load_layer(self, name: str, weight: StoredWeight, activations: str | None) -> None:
        reserved = self._model.get_submodule(name)
        packed = self._checkpoint.packed(weight).to(reserved.room.device)
        del reserved.room
        with naming(f"tensor {weight.name}"):
            layer = ModelLinear(
                packed,
                reserved.bias,
                activations=activations,
                backend=self._backend,
                dtype=reserved.dtype,
                transposed=reserved.transposed,
            )
        self._model.set_submodule(name, layer)

    def _expert_keys(self, keys: set[str]) -> set[str]:
        """Those in packed experts, which transformers has renamed. The file's own are checked."""
        for block, _ in self._experts.values():
            _refuse("unexpected", block.strays(self._checkpoint))
        owners = tuple(f"{name}." for name in self._experts)
        return {key for key in keys if key.startswith(owners) and not key.endswith("_bias")}

    def _idle_biases(self) -> set[str]:
        """AutoGPTQ stores a bias of zeros for a layer that has none."""
        locations, keys = self._checkpoint.source.locations, set()
        for name, (weight, _) in self._layers.items():
            key = weight.name.removesuffix("weight") + "bias"
            if key in locations and not locations[key].read().any():
                keys |= {key, key_of(name, "bias")}
        return keys

    def _our_keys(self) -> set[str]:
        """The stored tensors of the packed weights, under the file's names and the model's."""
        layers = {key_of(name, "weight"): weight for name, (weight, _) in self._layers.items()}
        if self._table:
            layers[key_of(self._table[0], "weight")] = self._table[2]
        keys = set()
        for name, weight in (layers | self._decoded).items():
            theirs, ours = weight.name.rpartition(".")[0], name.rpartition(".")[0]
            keys |= {*weight.stored, *(ours + key.removeprefix(theirs) for key in weight.stored)}
        return keys


def _renamer(model: Any, known: Container[str], fusing: bool = False) -> Callable[[str], str]:
    """Turns a file's name for a weight into the model's, as transformers would."""
    conversions, prefix = get_model_conversion_mapping(model), f"{model.base_model_prefix}."

    def rename(key: str) -> str:
        name = key
        for conversion in conversions:
            name, matched = conversion.rename_source_key(name)
            if matched and isinstance(conversion, WeightConverter) and not fusing:
                raise InputError(
                    "transformers fuses or rearranges it as it loads, which a packed weight does "
                    "not allow; decompress the model, or compress it with --ignore for this tensor"
                )
        for candidate in (name, key):
            for spelling in (candidate, prefix + candidate, candidate.removeprefix(prefix)):
                if spelling in known:
                    return spelling
        raise InputError(f"{type(model).__name__} has no such weight")

    return rename


def _refuse(kind: str, keys: Iterable[str]) -> None:
    if names := sorted(keys):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise InputError(f"{kind} tensor {', '.join(names[:5])}{more}")
