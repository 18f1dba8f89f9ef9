"""What compressed-tensors' config says of a format that its current releases have."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from weightpress.bits import cdiv
from weightpress.formats.base import Shape
from weightpress.formats.common.quantized import Quantized


class Granularity(NamedTuple):
    """How many rows and columns share one scale. None means all of them."""

    rows: int | None
    columns: int | None

    def scale_shape(self, weight: Shape) -> Shape:
        if self.rows is None:
            return (1,)
        return cdiv(weight[0], self.rows), cdiv(weight[1], self.columns) if self.columns else 1


@dataclass(frozen=True, kw_only=True)
class StockFormat(Quantized):
    """A quantized format that stock loaders read."""

    bits: ClassVar[int]
    ct_format: ClassVar[str]
    ct_type: ClassVar[str] = "int"
    ct_extras: ClassVar[
        dict[str, Any]
    ] = {}  # of a `weights` object, beyond what `granularity` says

    @property
    @abstractmethod
    def granularity(self) -> Granularity: ...

    @property
    def has_zero_point(self) -> bool:
        return not self.options.get("symmetric", True)

    @property
    def codes_name(self) -> str:
        return "weight_packed" if "pack" in self.ct_format else "weight"
