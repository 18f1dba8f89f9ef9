"""`int8-plain`: compressed-tensors' `int-quantized`.

weight             int8 [N, K]
weight_scale       the weight's dtype, [N, 1] or [1]
weight_zero_point  int8, shaped like the scale, if asymmetric
"""

from dataclasses import dataclass

import torch

from weightpress.autotune.space import Job
from weightpress.formats.base import Format
from weightpress.formats.common.packer import Packer
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.common.scaled import BytePacker, scaled_params
from weightpress.formats.common.validation import require_choice
from weightpress.formats.int_packed import Int8
from weightpress.quant.elements import INT
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import Scheme
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec, Tensors

_STRATEGIES = {"channel": Granularity(1, None), "tensor": Granularity(None, None)}


@dataclass(frozen=True, kw_only=True)
class Int8Plain(QuantizedFormat):
    strategy: str = "channel"
    symmetric: bool = True

    name = "int8-plain"
    bits = 8
    variants = (
        {},
        {"symmetric": False},
        {"strategy": "tensor"},
        {"strategy": "tensor", "symmetric": False},
    )

    def __post_init__(self) -> None:
        require_choice(self, "strategy", _STRATEGIES)
        require_choice(self, "symmetric", (True, False))

    @property
    def scheme(self) -> Scheme:
        return Scheme(INT[8], _STRATEGIES[self.strategy], self.symmetric)

    def packer(self, weight: Spec) -> Packer:
        return BytePacker(self.scheme, weight)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.scaled import dispatch, int8_plain

        params = scaled_params(self, int8_plain.CODEC)
        return dispatch.encoder(params, weight, lambda: self._allocate(weight))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.scaled import dispatch, int8_plain

        return dispatch.decoder(scaled_params(self, int8_plain.CODEC), tensors, out)

    def _fall_back(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        return Int8(symmetric=self.symmetric).from_quantized(weight)
