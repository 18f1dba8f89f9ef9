"""What every format that rounds a float matrix has in common."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from weightpress.bits import tiles
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Format, Spec, Tensors, dtype_name


@dataclass(frozen=True, kw_only=True)
class Quantized(Format):
    scale_name: ClassVar[str] = "weight_scale"
    _remedy: ClassVar[str] = "Use symmetric=True or a wider dtype"

    def check(self, weight: Spec) -> None:
        if len(weight.shape) != 2 or weight.dtype not in FLOATS:
            raise InputError(
                f"{self.name} needs a 2-D weight [N, K] in bfloat16, float16 or float32, "
                f"got {weight}"
            )

    def check_output(self, dtype: torch.dtype) -> None:
        self._require_float_output(dtype)

    def has_finite_scales(self, tensors: Tensors) -> bool:
        """A NaN or an infinity always reaches its scale, so the weight need not be read again."""
        scale = tensors[self.scale_name]
        return not scale.numel() or scale.max().item() < float("inf")

    def check_finite(self, weight: torch.Tensor, tensors: Tensors) -> None:
        if self.has_finite_scales(tensors):
            return
        require_finite(self.name, weight)
        dtype = dtype_name(tensors[self.scale_name].dtype)
        raise InputError(
            f"{self}: the weights of one group span more than {dtype} can hold, "
            f"so its scale would not be finite. {self._remedy}"
        )

    def _stored_specs(self, tensors: Tensors, weight: Spec) -> dict[str, Spec]:
        """`specs`, allowing for scales in any float dtype."""
        specs, scale = self.specs(weight), tensors.get(self.scale_name)
        if scale is not None and scale.dtype in FLOATS:
            specs[self.scale_name] = specs[self.scale_name]._replace(dtype=scale.dtype)
        return specs


def require_finite(caller: str, weight: torch.Tensor) -> None:
    """Raise if the matrix holds a NaN or an infinity, and say where."""
    for rows, cols in tiles(weight):
        for n, k in (~weight[rows, cols].isfinite()).nonzero()[:1].tolist():
            value, at = weight[rows, cols][n, k].item(), [rows.start + n, cols.start + k]
            found = "NaN" if math.isnan(value) else f"infinity ({value})"
            raise InputError(f"{caller} needs finite weights, got {found} at {at}")


def fold(values: torch.Tensor, size: int | None, reduce: str) -> torch.Tensor:
    """Reduce each run of `size` columns. A reduction over a view copies nothing."""
    size = min(size or values.shape[1], values.shape[1])
    whole = values.shape[1] // size * size
    runs = [values[:, :whole].view(len(values), -1, size), values[:, None, whole:]]
    return torch.cat([getattr(run, reduce)(2) for run in runs if run.numel()], 1)
