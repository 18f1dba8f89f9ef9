"""`fp8`: compressed-tensors' `float-quantized`.

weight        float8_e4m3fn [N, K]
weight_scale  the weight's dtype, [N, 1], [1] or [ceil(N / 128), ceil(K / 128)]

Also read: blocks of any size, under a strategy such as "32x32", and DeepSeek's `weight_scale_inv`,
which multiplies as `weight_scale` does.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from weightpress.autotune.space import Job
from weightpress.errors import InputError
from weightpress.formats.base import Spec, Tensors
from weightpress.formats.common.compressed_tensors import Granularity
from weightpress.formats.common.scaled import ScaledFormat

if TYPE_CHECKING:
    from weightpress.kernels.codecs.scaled.codec import Codec

_LARGEST = 448.0
_STRATEGIES = {
    "channel": Granularity(1, None),
    "tensor": Granularity(None, None),
    "block": Granularity(128, 128),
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
        if not re.fullmatch(r"[1-9]\d{0,5}x[1-9]\d{0,5}", str(self.strategy)):
            self._require_choice("strategy", _STRATEGIES)
        elif self.strategy == "128x128":
            object.__setattr__(self, "strategy", "block")

    @property
    def granularity(self) -> Granularity:
        return _STRATEGIES.get(self.strategy) or Granularity(*map(int, self.strategy.split("x")))

    @property
    def _span(self) -> float:
        return _LARGEST

    def specs(self, weight: Spec) -> dict[str, Spec]:
        return {
            "weight": Spec(weight.shape, torch.float8_e4m3fn),
            "weight_scale": Spec(self.granularity.scale_shape(weight.shape), weight.dtype),
        }

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        tensors = dict(tensors)
        if "weight_scale_inv" in tensors and "weight_scale" not in tensors:
            tensors["weight_scale"] = tensors.pop("weight_scale_inv")
        if (scale := tensors.get("weight_scale")) is not None:
            scale = scale.float() if scale.dtype == torch.float8_e8m0fnu else scale
            tensors["weight_scale"] = scale if scale.ndim else scale[None]
        return super().validate(tensors, weight)

    def _require_writable(self) -> None:
        if self.strategy not in _STRATEGIES:
            raise InputError(f"fp8 reads blocks of {self.strategy}, but encodes only 128x128")

    def encode(self, weight: torch.Tensor) -> Tensors:
        self._require_writable()
        return super().encode(weight)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        self._require_writable()
        return super().encoder(weight)

    def _store_codes(
        self, tensors: Tensors, rows: slice, cols: slice, scaled: torch.Tensor
    ) -> None:
        # compressed-tensors adds a zero point of +0, which turns a quotient of -0.0 into +0.0.
        scaled = scaled.masked_fill(scaled == 0, 0).clamp(-_LARGEST, _LARGEST)
        tensors["weight"][rows, cols] = scaled.to(torch.float8_e4m3fn)

    def _load_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        return tensors["weight"][rows, cols].float()

    def _codec(self) -> "Codec":
        from weightpress.kernels.codecs.scaled.fp8 import CODEC

        return CODEC
