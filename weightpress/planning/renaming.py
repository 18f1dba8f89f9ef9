"""Follows a checkpoint's tensor to the parameter of a transformers model that it is loaded into."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from weightpress.errors import InputError
from weightpress.planning.modules import is_batched_experts


class Destination(NamedTuple):
    parameter: str  # the first one, if the tensor is split
    shape: tuple[int, ...]  # of the parameter
    converter: Any = None  # set if transformers fuses, splits or transposes the tensor
    pattern: str | None = None  # the converter's source pattern that matched

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]

    def transposes(self, stored: tuple[int, ...]) -> bool | None:
        """Whether a tensor of experts that is stored in this shape is transposed on its way.

        None if more happens to it than that, and than stacking experts or joining gate and up.
        """
        transposed = False
        for operation in self.converter.operations if self.converter else ():
            kind = type(operation).__name__
            if kind == "Transpose" and {operation.dim0 % 3, operation.dim1 % 3} == {1, 2}:
                transposed ^= not getattr(operation, "check_dims", False) or stored != self.shape
            elif kind != "MergeModulelist" and (kind != "Concatenate" or len(stored) != 2):
                return None
        return transposed


def split_expert_converters(model: torch.nn.Module) -> list[Any]:
    """Fuse Llama 4's experts, which other quantizers store one by one. transformers does not."""
    from transformers.core_model_loading import (
        Concatenate,
        MergeModulelist,
        Transpose,
        WeightConverter,
    )

    if not any(map(is_batched_experts, model.modules())):
        return []
    gate, up, down = (f"experts.*.{kind}_proj.weight" for kind in ("gate", "up", "down"))
    merge, turn = MergeModulelist(dim=0), Transpose(1, 2)
    return [
        WeightConverter([gate, up], "experts.gate_up_proj", [merge, Concatenate(dim=1), turn]),
        WeightConverter(down, "experts.down_proj", [merge, turn]),
    ]


def model_conversions(model: torch.nn.Module) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [*get_model_conversion_mapping(model), *split_expert_converters(model)]


def as_checkpoint(model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Some of a model's tensors as its checkpoints have them, or else as they are.

    A conversion fails if it gets only some of its inputs, or asks a packed module for the shape of
    a parameter. transformers loads either form.
    """
    from transformers.core_model_loading import revert_weight_conversion

    try:
        return dict(revert_weight_conversion(model, dict(tensors)))
    except (ValueError, AttributeError):
        return dict(tensors)


def assemble(
    model: Any, destinations: Mapping[str, Destination], stored: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The parameters that transformers makes of `stored`, which all have one destination."""
    from transformers.core_model_loading import dot_natural_key

    names = sorted(stored, key=dot_natural_key)
    parameter = destinations[names[0]].parameter
    if (converter := copy.deepcopy(destinations[names[0]].converter)) is None:
        return {parameter: stored[names[0]]}
    for name in names:
        converter.add_tensor(parameter, name, destinations[name].pattern, stored[name])
    try:
        made = converter.convert(parameter, model=model, config=model.config)
    except (RuntimeError, ValueError, KeyError) as error:
        raise InputError(f"transformers cannot make {parameter} of it: {error}") from error
    return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


class Renamer:
    """Renames as transformers does. `shapes` has the model's tensors, by default all."""

    def __init__(self, model: Any, shapes: Mapping[str, tuple[int, ...]] | None = None) -> None:
        from transformers.core_model_loading import WeightConverter

        conversions = model_conversions(model)
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._renamings = [c for c in conversions if not isinstance(c, WeightConverter)]
        self._prefix = f"{model.base_model_prefix}."
        if shapes is None:
            shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self._shapes = shapes

    def rename(self, key: str) -> str:
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key

    def find(self, key: str) -> Destination | None:
        """None if the model has no place for the tensor."""
        renamed = self.rename(key)
        routes: list[tuple[str, Any, str | None]] = [(renamed, None, None), (key, None, None)]
        for converter in self._converters:
            target, pattern = converter.rename_source_key(renamed)
            if pattern is not None:
                routes[0] = target, converter, pattern
                break
        for name, converter, pattern in routes:
            for spelling in (name, self._prefix + name, name.removeprefix(self._prefix)):
                if spelling in self._shapes:
                    return Destination(spelling, self._shapes[spelling], converter, pattern)
        return None

    def moves_scales_along(self, key: str) -> bool:
        """Whether the tensors that a quantizer stores beside this weight are renamed as it is."""
        return self.rename(f"{key}_scale") == f"{self.rename(key)}_scale"
