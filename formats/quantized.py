"""What every format that rounds a float matrix has in common."""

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

    def check_finite(self, weight: torch.Tensor, tensors: Tensors) -> None:
        # A NaN or an infinity always reaches its scale, so the weight need not be read again.
        scale = tensors[self.scale_name]
        if not scale.numel() or scale.max().item() < float("inf"):
            return
        self._require_finite(weight)
        raise InputError(
            f"{self}: the weights of one group span more than {dtype_name(scale.dtype)} can hold, "
            f"so its scale would not be finite. {self._remedy}"
        )

    def _require_finite(self, weight: torch.Tensor) -> None:
        for rows, cols in tiles(weight):
            for n, k in (~weight[rows, cols].isfinite()).nonzero()[:1].tolist():
                value, at = weight[rows, cols][n, k].item(), [rows.start + n, cols.start + k]
                found = "NaN" if value != value else f"infinity ({value})"
                raise InputError(f"{self.name} needs finite weights, got {found} at {at}")

    def _stored_specs(self, tensors: Tensors, weight: Spec) -> dict[str, Spec]:
        """`specs`, allowing for scales in any float dtype."""
        specs, scale = self.specs(weight), tensors.get(self.scale_name)
        if scale is not None and scale.dtype in FLOATS:
            specs[self.scale_name] = specs[self.scale_name]._replace(dtype=scale.dtype)
        return specs

    def _require_range(self, name: str, tensor: torch.Tensor, start: int, stop: int) -> None:
        if tensor.numel() and not start <= int(tensor.min()) <= int(tensor.max()) < stop:
            raise InputError(
                f"{self}: {name} must lie in {start}..{stop - 1}, "
                f"got {int(tensor.min())}..{int(tensor.max())}"
            )

    def _allocate(self, weight: Spec, device: torch.device) -> Tensors:
        specs = self.specs(weight)
        return {n: torch.empty(s.shape, dtype=s.dtype, device=device) for n, s in specs.items()}


def fold(values: torch.Tensor, size: int | None, reduce: str) -> torch.Tensor:
    """Reduce each run of `size` columns. A reduction over a view copies nothing."""
    size = min(size or values.shape[1], values.shape[1])
    whole = values.shape[1] // size * size
    runs = [values[:, :whole].view(len(values), -1, size), values[:, None, whole:]]
    return torch.cat([getattr(run, reduce)(2) for run in runs if run.numel()], 1)
