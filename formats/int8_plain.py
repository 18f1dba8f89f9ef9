"""`int8-plain`: compressed-tensors' `int-quantized`.

weight             int8 [N, K]
weight_scale       the weight's dtype, [N, 1] or [1]
weight_zero_point  int8, shaped like the scale, if asymmetric
"""

from weightpress.formats.base import Format
from weightpress.formats.common.scaled import STRATEGIES, ScaledFormat
from weightpress.formats.common.validation import require_options
from weightpress.formats.int_packed import Int8
from weightpress.quant.elements import INT
from weightpress.quant.scheme import Scheme
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Tensors


class Int8Plain(ScaledFormat):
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
        require_options(self, strategy=STRATEGIES, symmetric=(True, False))

    @property
    def scheme(self) -> Scheme:
        return Scheme(INT[8], STRATEGIES[self.strategy], self.symmetric)

    def _fall_back(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        return Int8(symmetric=self.symmetric).from_quantized(weight)
