"""What compressed-tensors' config says of a format that its current releases have."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from weightpress.bits import cdiv, tiles
from weightpress.errors import InputError
from weightpress.formats.base import Format, Shape, Spec, dtype_name

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Sharing(NamedTuple):
    """How many rows and columns share one scale. None means all of them."""

    rows: int | None
    columns: int | None

    def scale_shape(self, weight: Shape) -> Shape:
        if self.rows is None:
            return (1,)
        return cdiv(weight[0], self.rows), cdiv(weight[1], self.columns) if self.columns else 1


@dataclass(frozen=True, kw_only=True)
class StockFormat(Format):
    """A quantized format that stock loaders read."""

    bits: ClassVar[int]
    ct_format: ClassVar[str]
    ct_type: ClassVar[str] = "int"
    ct_extras: ClassVar[dict[str, Any]] = {}  # of a `weights` object, beyond what `sharing` says

    @property
    @abstractmethod
    def sharing(self) -> Sharing: ...

    @property
    def has_zero_point(self) -> bool:
        return not self.options.get("symmetric", True)

    @property
    def codes_name(self) -> str:
        return "weight_packed" if "pack" in self.ct_format else "weight"

    def check(self, weight: Spec) -> None:
        if len(weight.shape) != 2 or weight.dtype not in FLOATS:
            raise InputError(
                f"{self.name} needs a 2-D weight [N, K] in bfloat16, float16 or float32, "
                f"got {weight}"
            )

    def check_output(self, dtype: torch.dtype) -> None:
        if dtype not in FLOATS:
            raise InputError(
                f"{self.name} decodes to bfloat16, float16 or float32, not {dtype_name(dtype)}"
            )

    def _require_finite(self, weight: torch.Tensor) -> None:
        for rows, cols in tiles(weight):
            for n, k in (~weight[rows, cols].isfinite()).nonzero()[:1].tolist():
                value, at = weight[rows, cols][n, k].item(), [rows.start + n, cols.start + k]
                found = "NaN" if value != value else f"infinity ({value})"
                raise InputError(f"{self.name} needs finite weights, got {found} at {at}")
