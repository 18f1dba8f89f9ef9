"""Integer *keys* that order floats by norm, for selections that work on bits.

A key is the bits of `abs(x)`, or of `x * x` if SQUARE. Every NaN has the same key, one above that
of infinity.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.numerics import narrow, widen


@triton.jit
def to_dtype(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 to DTYPE. If DTYPE is float64, so is `x` already."""
    return x if tl.float64 == DTYPE else narrow(x, DTYPE)


@triton.jit
def order_key(x: tl.tensor, SQUARE: tl.constexpr) -> tl.tensor:
    """The key of `x`: int64 for float64, else int32. A square is first rounded to x's dtype."""
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    MAGNITUDE: tl.constexpr = (1 << (WIDTH - 1)) - 1
    INFINITY: tl.constexpr = MAGNITUDE + 1 - (1 << x.dtype.fp_mantissa_width)
    if SQUARE:
        wide = x if WIDTH == 64 else widen(x)
        x = to_dtype(wide * wide, x.dtype)
    bits = x.to(tl.core.get_int_dtype(WIDTH, True), bitcast=True)
    return tl.minimum(bits.to(tl.int64 if WIDTH == 64 else tl.int32) & MAGNITUDE, INFINITY + 1)
