"""`int8-plain`: compressed-tensors' `int-quantized`.

weight             int8 [N, K]
weight_scale       the weight's dtype, [N, 1] or [1]
weight_zero_point  int8, shaped like the scale, if asymmetric
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from weightpress.formats.base import Format, Spec, Tensors
from weightpress.formats.common.compressed_tensors import Granularity
from weightpress.formats.common.scaled import ScaledFormat, nearest_code
from weightpress.formats.int_packed import Int8
from weightpress.quant.weight import QuantizedWeight

if TYPE_CHECKING:
    from weightpress.kernels.codecs.scaled.codec import Codec

_STRATEGIES = {"channel": Granularity(1, None), "tensor": Granularity(None, None)}


@dataclass(frozen=True, kw_only=True)
class Int8Plain(ScaledFormat):
    strategy: str = "channel"
    symmetric: bool = True

    name = "int8-plain"
    bits = 8
    ct_format = "int-quantized"
    variants = (
        {},
        {"symmetric": False},
        {"strategy": "tensor"},
        {"strategy": "tensor", "symmetric": False},
    )

    def __post_init__(self) -> None:
        self._require_choice("strategy", _STRATEGIES)
        self._require_choice("symmetric", (True, False))

    @property
    def granularity(self) -> Granularity:
        return _STRATEGIES[self.strategy]

    def specs(self, weight: Spec) -> dict[str, Spec]:
        scale = Spec(self.granularity.scale_shape(weight.shape), weight.dtype)
        specs = {"weight": Spec(weight.shape, torch.int8), "weight_scale": scale}
        if not self.symmetric:
            specs["weight_zero_point"] = Spec(scale.shape, torch.int8)
        return specs

    def _store_codes(
        self, tensors: Tensors, rows: slice, cols: slice, scaled: torch.Tensor
    ) -> None:
        tensors["weight"][rows, cols] = nearest_code(scaled, self.bits)

    def _load_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        return tensors["weight"][rows, cols].float()

    def _restore_otherwise(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        return Int8(symmetric=self.symmetric).from_quantized(contents)

    def _codec(self) -> "Codec":
        from weightpress.kernels.codecs.scaled.int8_plain import CODEC

        return CODEC
