"""Quantizes blocks [blocks, 32] to llama.cpp's bytes, without a search."""

import triton
import triton.language as tl

from weightpress.kernels.codecs.extremes import absmax_bits, from_bits
from weightpress.kernels.common.numerics import from_e8m0, nearest_integer, widen


@triton.jit
def _first_sign(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The sign bit of each block's first chosen weight."""
    signs = (x.to(tl.uint32, bitcast=True) >> 31).to(tl.int32)
    return (tl.min(tl.where(chosen, 2 * tl.arange(0, 32)[None, :] + signs, 64), 1) & 1) << 31


@triton.jit
def _extreme_sign(x: tl.tensor, largest: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The sign bit of each block's first weight of the largest magnitude."""
    if tl.float32 == DTYPE:
        sign = _first_sign(x, tl.abs(x) == largest[:, None])
    else:  # the low bits are free for the position and the sign, so one maximum finds it
        bits, earlier = x.to(tl.uint32, bitcast=True), 62 - 2 * tl.arange(0, 32).to(tl.uint32)
        sign = tl.max((bits << 1 | bits >> 31) + earlier[None, :], 1).to(tl.int32) << 31
    return sign


@triton.jit
def _with_sign(x: tl.tensor, sign: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF | sign).to(tl.float32, bitcast=True)


@triton.jit
def _mxfp4(x: tl.tensor, largest: tl.tensor) -> tl.tuple:
    tiny = largest < 2.0**-64
    bits = tl.where(tiny, largest * 2.0**64, largest).to(tl.int32, bitcast=True)
    above = (bits >> 23) - tl.where(tiny, 190, 126)  # the exponent of the next power of two
    # log2f rounds up to that if the last bit of its result outweighs the gap.
    size = tl.where(above > 0, above - 1, -above).to(tl.float32).to(tl.int32, bitcast=True)
    reach = (size & 0x7F800000).to(tl.float32, bitcast=True) * 0.6931472
    rounds_up = (0x800000 - (bits & 0x7FFFFF)).to(tl.float32) < reach
    e = tl.where(largest == 0, 0, (above + 124 + rounds_up.to(tl.int32)) & 255)

    # Ties go down, so only a magnitude's quarters count, rounded up. The code is concave in them.
    scaled = x * from_e8m0(254 - e)[:, None]
    quarters = tl.ceil(tl.abs(scaled) * 4)
    eighths = tl.minimum(quarters * 4, tl.fma(quarters, 2.0, 18.0))
    eighths = tl.minimum(eighths, tl.minimum(quarters + 35, 63))
    codes = nearest_integer(tl.fma(eighths, 0.125, -0.4375))
    return tl.where(scaled < -0.25, codes + 8, codes), e


@triton.jit
def quantize(w: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The unsigned codes, d, and m. Without offsets m means nothing. MXFP4's d is its exponent."""
    x, largest = widen(w), from_bits(absmax_bits((w,)), w.dtype)
    HALF: tl.constexpr = 1 << T.BITS - 1
    low = largest
    if T.MXFP4:
        codes, d = _mxfp4(x, largest)
    else:
        if T.BITS == 8:
            d = tl.math.div_rn(largest, 127.0)
        elif T.M == 0:
            sign = tl.where(largest > 0, _extreme_sign(x, largest, w.dtype), 0)
            d = _with_sign(largest, sign) * (-1.0 / HALF)
        else:
            low = tl.min(x, 1)
            low = tl.where(low == 0, _with_sign(low, _first_sign(x, x == 0)), low)
            d = tl.math.div_rn(tl.abs(tl.max(x, 1) - low), 2.0 * HALF - 1)
            d, x = tl.where(largest == largest, d, largest), x - low[:, None]
        inverse = tl.where(d == 0, 0.0, tl.math.div_rn(1.0, d))
        # If the reciprocal overflows, x86 gives zeros. The stored scale is then 0.
        finite = tl.abs(inverse) < float("inf")
        scaled = x * tl.where(finite, inverse, 0.0)[:, None]
        if T.BITS == 8:  # one more bit of magnitude sends ties outward
            codes = nearest_integer(
                (scaled.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
            )
            codes += 128
        else:
            added = tl.where(finite, 0.5 if T.M else HALF + 0.5, 0.0)[:, None]
            codes = (scaled + added).to(tl.int32)
            codes = codes if T.M else tl.minimum(codes, 2 * HALF - 1)
        d, low = d.to(tl.float16), low.to(tl.float16)
    return codes, d, low
