"""The codec of `fp8`: each code is one float8_e4m3fn byte, and there are no zero points."""

import triton
import triton.language as tl

from weightpress.kernels.codecs.scaled.codec import Codec
from weightpress.kernels.common.numerics import from_e4m3, to_e4m3


@triton.jit
def _to_code(scaled: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return to_e4m3(scaled + 0.0)  # compressed-tensors adds a zero point, which makes -0.0 +0.0


@triton.jit
def _to_value(field: tl.tensor, zero: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return from_e4m3(field)


CODEC = Codec(8, 448.0, _to_code, _to_value)
