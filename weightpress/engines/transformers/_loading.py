"""Puts a checkpoint's packed weights into a transformers model while transformers loads the rest.

transformers never sees the packed tensors, so it cannot cast, rename or drop them. It would only
warn of a missing tensor and make one up, so its account of the load is checked here too.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.reader import Checkpoint
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.engines._expert_stacks import stack_block, stray_tensors
from weightpress.engines._experts import ModelExperts, sizes_of
from weightpress.engines._layers import (
    DECLARED,
    ModelLinear,
    TokenTable,
    activations_of,
    token_table,
)
from weightpress.errors import InputError, error_context
from weightpress.planning.architectures import parameter_finder
from weightpress.planning.experts import ExpertBlock, find_blocks
from weightpress.planning.modules import is_conv1d, is_experts, is_linear, read_by_parents
from weightpress.planning.names import key_of, module_of
from weightpress.planning.planner import packs_embeddings


class _Reserved(torch.nn.Module):
    """Stands in for a packed layer during the load. `room` tells `device_map` the layer's size."""

    room: torch.Tensor

    def __init__(self, original: torch.nn.Module, nbytes: int) -> None:
        super().__init__()
        # GPT-2's initialiser reads this.
        self.weight = torch.empty(0, dtype=original.get_parameter("weight").dtype, device="cpu")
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
        find = parameter_finder(model, shapes)
        self._experts = self._reserve_experts(activations)
        taken = {w.name for block, _ in self._experts.values() for w in block.weights}
        packed = {}
        for weight in checkpoint.weights.values():
            if weight.format is None or weight.name in taken:
                continue
            with error_context(f"tensor {weight.name}"):
                if (found := find(weight.name)) is None:
                    raise InputError(f"{type(model).__name__} has no such weight")
                name, converted = found
                if converted:
                    raise InputError(
                        "transformers fuses or rearranges it as it loads, which a packed weight "
                        "does not allow; decompress the model, or compress it with --ignore for "
                        "this tensor"
                    )
                if list(weight.spec.shape) != shapes[name]:
                    raise InputError(f"it is {weight.spec}, but the model needs {shapes[name]}")
                packed[name] = weight
        self._table = self._reserve_table(packed)
        for name, weight in packed.items():
            with error_context(f"tensor {weight.name}"):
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
        find = parameter_finder(model, owners)
        for block in find_blocks(self._checkpoint.weights.values()).values():
            if (down := find(block.down[0][0].name)) is None:
                continue
            name = owners[down.name]
            module = model.get_submodule(name)
            with error_context(f"experts {block.name}"):
                block.require_shapes(*sizes_of(module), module.has_gate)
                if all(w.transposed == module.is_transposed for w in block.weights if w.stacked):
                    found[name] = block, activations_of(block.weights[0], activations)
                    model.set_submodule(
                        name, ModelExperts(module, sum(w.nbytes for w in block.weights))
                    )
        return found

    def _reserve_table(
        self, packed: dict[str, StoredWeight]
    ) -> tuple[TokenTable, StoredWeight] | None:
        """Take from `packed` a token embedding that can stay so, with the heads tied to it."""
        model, found = self._model, token_table(self._model)
        if not found:
            return None
        name, heads = found
        keys = [key_of(module, "weight") for module in (name, *heads)]
        stored = [key for key in keys if key in packed or key in self._checkpoint.weights]
        weight = packed.get(stored[0]) if stored else None  # a file may have it as the head
        if not (weight and weight.format and packs_embeddings(weight.format)):
            return None
        del packed[stored[0]]
        if len(stored) > 1:
            heads = []
            self._untie(keys[0])
        for module, size in [(name, weight.nbytes), *((head, 0) for head in heads)]:
            model.set_submodule(module, _Reserved(model.get_submodule(module), size))
            model.all_tied_weights_keys.pop(key_of(module, "weight"), None)
        return TokenTable(name, heads), weight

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
        """Check transformers' loading `info`, and then load the packed weights."""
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
        """Strike the packed tensors from `info`, and refuse whatever else it lists."""
        filled = {id(tensors[name]) for name in self._decoded}
        info.missing_keys = {key for key in info.missing_keys if id(tensors[key]) not in filled}
        info.unexpected_keys = set(info.unexpected_keys) - self._packed_keys() - self._zero_biases()
        info.unexpected_keys -= self._expert_keys(info.unexpected_keys)
        # A weight that we decode shows here with the shape of its empty stand-in.
        wrong = {k: list(shape) for k, shape, _ in info.mismatched_keys if k not in self._decoded}
        loaded = _shapes(self._model) | wrong
        info.mismatched_keys = set()  # or its own error, which names nothing, would replace ours
        with error_context(self._checkpoint.source.name):
            _refuse("missing", info.missing_keys)
            _refuse("unexpected", info.unexpected_keys)
            for key, shape in self._shapes.items():
                if loaded[key] != shape:
                    raise InputError(f"tensor {key} is {loaded[key]}, but the model needs {shape}")

    def _load_experts(self, name: str, block: ExpertBlock, activations: str | None) -> None:
        experts = self._model.get_submodule(name)
        with error_context(f"experts {block.name}"):
            load = partial(self._checkpoint.packed, device=experts.room.device)
            experts.fill(*stack_block(block, load, self._backend), activations, self._backend)
        if not block.down[0][0].stacked:
            # transformers has not seen the experts fused, and would not split them to save them.
            self._model._weight_conversions = None

    def _load_table(self, table: TokenTable, weight: StoredWeight) -> None:
        device = self._model.get_submodule(table.name).room.device
        packed = self._checkpoint.packed(weight).to(device)
        for name, module in table.packed_modules(self._model, packed, self._backend).items():
            self._model.set_submodule(name, module)

    def _load_layer(self, name: str, weight: StoredWeight, activations: str | None) -> None:
        reserved = self._model.get_submodule(name)
        packed = self._checkpoint.packed(weight).to(reserved.room.device)
        del reserved.room
        with error_context(f"tensor {weight.name}"):
            layer = ModelLinear(packed, reserved, weight.transposed, activations, self._backend)
        self._model.set_submodule(name, layer)

    def _expert_keys(self, keys: set[str]) -> set[str]:
        """The keys that transformers made of packed experts. Checks the file's keys instead."""
        for block, _ in self._experts.values():
            _refuse("unexpected", stray_tensors(block, self._checkpoint))
        owners = tuple(f"{name}." for name in self._experts)
        return {key for key in keys if key.startswith(owners) and not key.endswith("_bias")}

    def _zero_biases(self) -> set[str]:
        """AutoGPTQ stores a bias of zeros for a layer that has none."""
        source, keys = self._checkpoint.source, set()
        for name, (weight, _) in self._layers.items():
            key = weight.name.removesuffix("weight") + "bias"
            if key in source.specs and not source.read(key).any():
                keys |= {key, key_of(name, "bias")}
        return keys

    def _packed_keys(self) -> set[str]:
        """The stored tensors of the packed weights, under the file's names and the model's."""
        layers = {key_of(name, "weight"): weight for name, (weight, _) in self._layers.items()}
        if self._table:
            layers[key_of(self._table[0].name, "weight")] = self._table[1]
        keys = set()
        for name, weight in (layers | self._decoded).items():
            theirs, ours = weight.name.rpartition(".")[0], name.rpartition(".")[0]
            keys |= {*weight.stored, *(ours + key.removeprefix(theirs) for key in weight.stored)}
        return keys


def _refuse(kind: str, keys: Iterable[str]) -> None:
    if names := sorted(keys):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise InputError(f"{kind} tensor {', '.join(names[:5])}{more}")
