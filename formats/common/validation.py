"""Checks of options and stored tensors. Each error says what was needed and what arrived."""

import math
from collections.abc import Collection

import torch

from weightpress.bits import tiles
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.specs import Spec, Tensors, dtype_name


def require_options(format: Format, **choices: Collection[object]) -> None:
    """Raise unless each named option is one of its choices, and of that choice's type."""
    for option, allowed in choices.items():
        value = getattr(format, option)
        if not any(type(value) is type(choice) and value == choice for choice in allowed):
            listed = " or ".join(map(repr, allowed))
            raise InputError(f"{format.name}: option {option} must be {listed}, got {value!r}")


def require_matrix(format: Format, weight: Spec, dtypes: Collection[torch.dtype]) -> None:
    if len(weight.shape) != 2 or weight.dtype not in dtypes:
        known = " or ".join(", ".join(map(dtype_name, dtypes)).rsplit(", ", 1))
        raise InputError(f"{format.name} needs a 2-D weight [N, K] in {known}, got {weight}")


def require_names(format: Format, tensors: Tensors, names: Collection[str]) -> None:
    if missing := [name for name in names if name not in tensors]:
        raise InputError(f"{format}: missing tensor {', '.join(missing)}; got {sorted(tensors)}")
    if extra := [name for name in tensors if name not in names]:
        raise InputError(f"{format}: unexpected tensor {', '.join(extra)}; need {sorted(names)}")


def require_specs(format: Format, tensors: Tensors, specs: dict[str, Spec], weight: Spec) -> None:
    require_names(format, tensors, specs)
    for name, spec in specs.items():
        if Spec.of(tensors[name]) != spec:
            raise InputError(
                f"{format}: a weight of shape {list(weight.shape)} needs {name} to be {spec}, "
                f"got {Spec.of(tensors[name])}"
            )


def require_shape(format: Format, tensors: Tensors, name: str, weight: Spec) -> None:
    """Raise unless the tensor of this name lists the weight's sizes."""
    if (stored := tensors[name].flatten().tolist()) != list(weight.shape):
        raise InputError(f"{format}: tensor {name} says {stored}, not {list(weight.shape)}")


def require_finite(caller: str, weight: torch.Tensor) -> None:
    """Raise if the matrix holds a NaN or an infinity, and say where."""
    for rows, cols in tiles(weight):
        for n, k in (~weight[rows, cols].isfinite()).nonzero()[:1].tolist():
            value, at = weight[rows, cols][n, k].item(), [rows.start + n, cols.start + k]
            found = "NaN" if math.isnan(value) else f"infinity ({value})"
            raise InputError(f"{caller} needs finite weights, got {found} at {at}")
