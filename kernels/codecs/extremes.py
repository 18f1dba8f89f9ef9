"""The range of each quantization group, found by comparing the bits of floats as integers.

Without its sign bit, a float's bits order like its magnitude, with infinity and NaN above every
number. An integer maximum therefore cannot lose a NaN, and it can be taken with an integer atomic.

    bits       0x0000 ... 0x7FFF      0x8000 ... 0xFFFF
    float      +0 ... +inf, NaN       -0 ... -inf, NaN
    maximum    as signed integers     as unsigned integers
"""

import triton
import triton.language as tl

from weightpress.kernels.common.numerics import maximum, widen


@triton.jit
def extremes(chunks: tl.tuple, SYMMETRIC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The bits of `max(0, -min)` and `max(0, max)`, as int32, for each row across `chunks`.

    `chunks` is a tuple of tiles of one shape. If SYMMETRIC, both results are `max |w|`.
    """
    WIDTH: tl.constexpr = chunks[0].dtype.primitive_bitwidth
    SIGNED: tl.constexpr = tl.int16 if WIDTH == 16 else tl.int32
    UNSIGNED: tl.constexpr = tl.uint16 if WIDTH == 16 else tl.uint32
    MAGNITUDE: tl.constexpr = (1 << (WIDTH - 1)) - 1
    for i in tl.static_range(len(chunks)):
        signed = chunks[i].to(SIGNED, bitcast=True)
        unsigned = chunks[i].to(UNSIGNED, bitcast=True)
        if SYMMETRIC:
            signed &= MAGNITUDE
        if i == 0:
            signed_max, unsigned_max = signed, unsigned
        else:
            signed_max, unsigned_max = maximum(signed_max, signed), maximum(unsigned_max, unsigned)
    pos_bits = tl.max(signed_max, 1).to(tl.int32)
    if SYMMETRIC:
        neg_bits = pos_bits
    else:
        pos_bits = tl.maximum(pos_bits, 0)
        lowest = tl.max(unsigned_max, 1).to(tl.uint32)
        neg_bits = (tl.maximum(lowest, MAGNITUDE + 1) & MAGNITUDE).to(tl.int32)
    return neg_bits, pos_bits


@triton.jit
def absmax_bits(chunks: tl.tuple) -> tl.tensor:
    """The bits of `max |w|`, as int32, for each row across a tuple of tiles of one shape."""
    return extremes(chunks, True)[1]


@triton.jit
def from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The DTYPE floats whose bits these int32 hold, as fp32."""
    if tl.float32 != DTYPE:
        bits = bits.to(tl.int16)
    return widen(bits.to(DTYPE, bitcast=True))
