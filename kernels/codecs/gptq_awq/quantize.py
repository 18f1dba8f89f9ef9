"""Scales, zero points and codes, with every rounding that AutoGPTQ and AutoAWQ make.

A group's range arrives as the bits that `extremes` returns. Scales are fp32, and zero points int32.
"""

import triton
import triton.language as tl

from weightpress.kernels.codecs.extremes import from_bits
from weightpress.kernels.codecs.subnormal_scales import FP16_ULP
from weightpress.kernels.common.addressing import unstack
from weightpress.kernels.common.numerics import (
    clamp_unsigned,
    difference,
    divide,
    divide_exactly,
    maximum,
    narrow,
    nearest_integer,
    quotient,
    round_to,
    widen,
)
from weightpress.kernels.common.words import min_u16x2, pack_pair, word


@triton.jit
def gptq_qparams(
    neg_bits: tl.tensor,
    pos_bits: tl.tensor,
    BITS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the zero point. A group whose scale is stored as 0 gets the range [-1, 1]."""
    STEPS: tl.constexpr = 2.0**BITS - 1
    neg_max = from_bits(neg_bits, DTYPE)
    extent = from_bits(pos_bits, DTYPE) + neg_max
    scale = tl.math.div_rn(extent, STEPS)
    if tl.float16 == DTYPE:  # a subnormal that is a step off over the range gives way, upwards
        stored = round_to(scale, DTYPE)
        excess = extent - stored * STEPS
        holding = tl.where(excess > 0, stored + FP16_ULP, stored)
        scale = tl.where(tl.abs(excess) >= stored, holding, scale)
    empty = round_to(scale, DTYPE) == 0
    scale = tl.where(empty, 2 / STEPS, scale)
    if SYMMETRIC:
        zero = tl.full(scale.shape, 1 << (BITS - 1), tl.int32)
    else:
        ratio = divide_exactly(tl.where(empty, 1.0, neg_max), scale)
        zero = nearest_integer(tl.minimum(ratio, STEPS))
    return scale, zero


@triton.jit
def has_fast_scales(scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Whether every scale allows the fast path of `gptq_codes`.

    In this range `divide_exactly` needs no rescaling, and each nonzero code times a scale is a
    normal number of DTYPE.
    """
    MIN: tl.constexpr = 2.0**-14 if tl.float16 == DTYPE else 2.0**-64
    MAX: tl.constexpr = 2.0**8 if tl.float16 == DTYPE else 2.0**64
    return tl.min(((scale >= MIN) & (scale <= MAX)).to(tl.int32), 0) == 1


@triton.jit
def gptq_codes(
    w: tl.tensor, scale: tl.tensor, zero: tl.tensor, BITS: tl.constexpr, FAST: tl.constexpr
) -> tl.tensor:
    """The unsigned codes of `w`. FAST needs `has_fast_scales`.

    AutoGPTQ rounds twice: its quantizer returns dequantized weights, and its packer derives the
    codes from those again, with the scale as stored.
    """
    MAX: tl.constexpr = (1 << BITS) - 1
    code = clamp_unsigned(nearest_integer(divide_exactly(widen(w), scale, FAST)) + zero, MAX)
    # Up to 4 bits, the second rounding changes a code only if the stored scale is subnormal.
    if BITS == 8 or not FAST:
        shifted = round_to(scale * difference(code, zero), w.dtype) + zero.to(tl.float32) * scale
        second = nearest_integer(divide_exactly(shifted, round_to(scale, w.dtype), FAST))
        second = clamp_unsigned(second, MAX)
        code = second if FAST else tl.where(tl.abs(shifted) < float("inf"), second, code)
    return code


@triton.jit
def awq_qparams(
    neg_bits: tl.tensor, pos_bits: tl.tensor, absmin_inverted: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the zero point, computed in fp16.

    AutoAWQ's range need not include 0. In a group of one sign, the end nearer to 0 is the smallest
    magnitude, whose complemented bits are `absmin_inverted`. No zero point reaches an end that lies
    over half a step from 0, so that end moves to 0.
    """
    absmin = from_bits(absmin_inverted ^ ((1 << (DTYPE.primitive_bitwidth - 1)) - 1), DTYPE)
    neg_max, pos_max = from_bits(neg_bits, DTYPE), from_bits(pos_bits, DTYPE)
    absmin = tl.where(absmin * 31.0 > neg_max + pos_max, 0.0, absmin)
    lo = round_to(tl.where(neg_bits > 0, -neg_max, absmin), tl.float16)
    hi = round_to(tl.where(pos_bits > 0, pos_max, -absmin), tl.float16)
    extent = round_to(hi - lo, tl.float16)
    # AutoAWQ's floor is 1e-5, or 168 ulps. Far below it, 7 more ulps round the scale up instead.
    floor = tl.where((extent > 0) & (extent < 84 * FP16_ULP), extent + 7 * FP16_ULP, 168 * FP16_ULP)
    extent = tl.where(extent < floor, floor, extent)  # keeps a NaN
    scale = round_to(tl.math.div_rn(extent, 15.0), tl.float16)
    return scale, clamp_unsigned(nearest_integer(divide(-lo, scale, tl.float16)), 15)


@triton.jit
def awq_packs(w: tl.tensor, scale: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """The packs of `w`, with their nibbles in the order of `awq_nibble`.

    Codes are clamped and packed as pairs of 16 bits. Shifting pair i left by i nibbles gives that
    order:

        nibble    7  6  5  4    3  2  1  0
        code      7  5  3  1    6  4  2  0
    """
    half = widen(w) if w.dtype == tl.float16 else widen(narrow(widen(w), tl.float16))
    # At 1536, or 0x6600, one ulp of fp16 is 1. So the sum has the bits 0x6600 + round(w / scale).
    bits = (narrow(quotient(half, scale, tl.float16), tl.float16) + 1536).to(tl.int16, bitcast=True)
    least = 0x6600 - zero  # the bits that stand for code 0
    bits = maximum(bits, tl.broadcast_to(least.to(tl.int16), bits.shape))
    codes, least = unstack(tl.reshape(bits, w.shape[0], w.shape[1] // 8, 8)), word(least) * 0x10001
    packs = (0 - least) * 0x1111  # subtracts `least` from all four pairs in advance
    for i in tl.static_range(4):
        packs += min_u16x2(pack_pair(codes[2 * i], codes[2 * i + 1]), least + 0xF000F) << 4 * i
    return packs
