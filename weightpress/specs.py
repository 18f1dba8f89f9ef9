"""Shapes and dtypes of tensors, apart from their data."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from weightpress.errors import InputError

Tensors = dict[str, torch.Tensor]
Shape = tuple[int, ...]
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allocate(specs: Mapping[str, Spec], device: torch.device) -> Tensors:
    """Uninitialized tensors."""
    return {name: torch.empty(s.shape, dtype=s.dtype, device=device) for name, s in specs.items()}


def require_range(subject: str, tensor: torch.Tensor, valid: range) -> None:
    """Raise unless every integer lies in the range. Reads from the device."""
    if tensor.numel() and not valid.start <= int(tensor.min()) <= int(tensor.max()) < valid.stop:
        raise InputError(
            f"{subject} must lie in {valid.start}..{valid.stop - 1}, "
            f"got {int(tensor.min())} to {int(tensor.max())}"
        )
