"""`fp8`: compressed-tensors' `float-quantized`.

weight        float8_e4m3fn [N, K]
weight_scale  the weight's dtype, [N, 1], [1] or [ceil(N / 128), ceil(K / 128)]
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from weightpress.formats.base import Spec, Tensors
from weightpress.formats.scaled import ScaledFormat
from weightpress.formats.stock import Sharing

if TYPE_CHECKING:
    from weightpress.kernels.codec import Codec

_LARGEST = 448.0
_STRATEGIES = {
    "channel": Sharing(1, None),
    "tensor": Sharing(None, None),
    "block": Sharing(128, 128),
}


@dataclass(frozen=True, kw_only=True)
class Fp8(ScaledFormat):
    strategy: str = "channel"

    name = "fp8"
    bits = 8
    ct_format = "float-quantized"
    ct_type = "float"
    variants = ({}, {"strategy": "tensor"}, {"strategy": "block"})

    def __post_init__(self) -> None:
        self._require_choice("strategy", _STRATEGIES)

    @property
    def sharing(self) -> Sharing:
        return _STRATEGIES[self.strategy]

    @property
    def _span(self) -> float:
        return _LARGEST

    def specs(self, weight: Spec) -> dict[str, Spec]:
        return {
            "weight": Spec(weight.shape, torch.float8_e4m3fn),
            "weight_scale": Spec(self.sharing.scale_shape(weight.shape), weight.dtype),
        }

    def _store_codes(
        self, tensors: Tensors, rows: slice, cols: slice, scaled: torch.Tensor
    ) -> None:
        # compressed-tensors adds a zero point of +0, which turns a quotient of -0.0 into +0.0.
        scaled = scaled.masked_fill(scaled == 0, 0).clamp(-_LARGEST, _LARGEST)
        tensors["weight"][rows, cols] = scaled.to(torch.float8_e4m3fn)

    def _load_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        return tensors["weight"][rows, cols].float()

    def _codec(self) -> "Codec":
        from weightpress.kernels.fp8 import CODEC

        return CODEC
