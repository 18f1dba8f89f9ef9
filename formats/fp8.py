"""`fp8`: compressed-tensors' `float-quantized`.

weight        float8_e4m3fn [N, K]
weight_scale  the weight's dtype, [N, 1], [1] or [ceil(N / 128), ceil(K / 128)]

Also read: blocks of any size, under a strategy such as "32x32", and DeepSeek's `weight_scale_inv`,
which multiplies as `weight_scale` does.
"""

import re

import torch

from weightpress.autotune.space import Job
from weightpress.errors import InputError
from weightpress.formats.common.scaled import STRATEGIES, ScaledFormat
from weightpress.formats.common.validation import require_options
from weightpress.quant.elements import FP8
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import Scheme
from weightpress.specs import Spec, Tensors

_STRATEGIES = STRATEGIES | {"block": Granularity(128, 128)}


class Fp8(ScaledFormat):
    strategy: str = "channel"

    name = "fp8"
    bits = 8
    variants = ({}, {"strategy": "tensor"}, {"strategy": "block"})

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[1-9]\d{0,5}x[1-9]\d{0,5}", str(self.strategy)):
            require_options(self, strategy=_STRATEGIES)
        elif self.strategy == "128x128":
            object.__setattr__(self, "strategy", "block")

    @property
    def scheme(self) -> Scheme:
        named = _STRATEGIES.get(self.strategy)
        return Scheme(FP8, named or Granularity(*map(int, self.strategy.split("x"))))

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
