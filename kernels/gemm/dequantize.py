"""Converts the codes of each element type to numbers, mostly by bit tricks in place of `cvt`.

The functions take the words of a vector, which the package's docstring draws, and are of 3 kinds:

    *_pair   weights (P, 0) and (P, 1) less the zero point, as two 16-bit floats in a word
    *_wide   the same two weights in fp32, for an element type that 16 bits cannot hold
    *_quad   four weights as the bytes of a word, for the 8-bit tensor cores

Integer codes are in two's complement. So in each element type that may be sparse, the all-zero code
that a loader gives for a missing weight is the weight 0.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.words import (
    and_xor,
    e4m3_pair,
    high_half,
    multiply_pairs,
    opaque_constant,
    permute,
    shuffle_lookup,
    subtract_pairs,
    word,
)
from weightpress.quant.elements import IQ4
from weightpress.quant.nf4_levels import LEVELS

_NF4_LEVELS, _IQ4_LEVELS = tl.constexpr(LEVELS), tl.constexpr(IQ4.levels)


@triton.jit
def int4_pair(words: tl.tuple, P: tl.constexpr, zero: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    # Weight (p, h) is nibble p + 4 h. The last mantissa bit of bf16 128.0 and of fp16 1024.0 is
    # worth 1, so code + 8 is placed there, and that float plus 8 is subtracted.
    EIGHT: tl.constexpr = 0x43084308 if tl.bfloat16 == DTYPE else 0x64086408
    offset = word(EIGHT) if zero is None else and_xor(zero * 0x10001, 0x000F000F, EIGHT)
    return subtract_pairs(and_xor(words[0] >> 4 * P, 0x000F000F, EIGHT), offset, DTYPE)


@triton.jit
def subnormal_pair(words: tl.tuple, P: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Integers less their least value, times 2**-24: as the bits of fp16, with no arithmetic."""
    MASK: tl.constexpr = (1 << BITS) - 1
    SIGN: tl.constexpr = 1 << (BITS - 1)
    if BITS <= 4:
        pair = and_xor(words[0] >> 4 * P, MASK * 0x10001, SIGN * 0x10001)
    else:
        quad = and_xor(words[P // 2], MASK * 0x01010101, SIGN * 0x01010101)
        pair = permute(quad, 0, 0x4342 if P % 2 else 0x4140)
    return pair


@triton.jit
def e2m1_tiny_pair(
    words: tl.tuple, P: tl.constexpr, zero: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """The weights times 2**-126 in bf16, or times 2**-14 in fp16.

    The code's two exponent bits become DTYPE's lowest, and its mantissa bit DTYPE's highest.
    """
    if tl.bfloat16 == DTYPE:
        nibbles = words[0] >> 8 * (P // 2)
        pair = (nibbles & (0x000F000F << 4 * (P % 2))) * (0x1040 >> 4 * (P % 2)) & 0x81C081C0
    else:  # the bits all land in fp16's high byte, so four codes are moved at once
        sizes, signs = (words[0] >> 3, words[0]) if P % 2 else (words[0] << 1, words[0] << 4)
        quad = signs & 0x80808080 | sizes & 0x0E0E0E0E
        pair = permute(quad, 0, 0x3414 if P // 2 else 0x2404)
    return pair


@triton.jit
def e2m1_pair(words: tl.tuple, P: tl.constexpr, zero: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    tiny = e2m1_tiny_pair(words, P, zero, DTYPE)
    return multiply_pairs(tiny, 0x7E807E80 if tl.bfloat16 == DTYPE else 0x74007400, DTYPE)


@triton.jit
def _signed_bytes(quad: tl.tensor, SELECTOR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The two int8 that SELECTOR picks from a word, as a pair."""
    if tl.bfloat16 == DTYPE:
        # bf16's mantissa takes the low seven bits. The sign bit makes the subtrahend 256, not 128.
        spread = permute(quad, 0x43, SELECTOR)
        pair = subtract_pairs(spread & 0xFF7FFF7F, spread & 0xFF80FF80, DTYPE)
    else:
        pair = subtract_pairs(permute(quad ^ 0x80808080, 0x64, SELECTOR), 0x64806480, DTYPE)
    return pair


@triton.jit
def int8_pair(words: tl.tuple, P: tl.constexpr, zero: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    pair = _signed_bytes(words[P // 2], 0x4342 if P % 2 else 0x4140, DTYPE)
    if zero is not None:
        pair = subtract_pairs(pair, _signed_bytes(zero, 0x4040, DTYPE), DTYPE)
    return pair


@triton.jit
def fp8_pair(words: tl.tuple, P: tl.constexpr, zero: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return e4m3_pair(words[P // 2], P % 2, DTYPE)


@triton.jit
def raw_pair(words: tl.tuple, P: tl.constexpr, zero: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Codes that are floats already: the bytes of the first two planes, zipped."""
    return permute(words[P // 2], words[2 + P // 2], 0x7362 if P % 2 else 0x5140)


@triton.jit
def _floats(lower: tl.tensor, upper: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two fp32, from a word with their low 16 bits and a word with their high 16 bits."""
    first, second = permute(lower, upper, 0x5410), permute(lower, upper, 0x7632)
    return first.to(tl.float32, bitcast=True), second.to(tl.float32, bitcast=True)


@triton.jit
def raw_wide(words: tl.tuple, P: tl.constexpr) -> tl.tuple:
    return _floats(raw_pair(words, P, None, None), raw_pair(words[4:], P, None, None))


@triton.jit
def nf4_wide(words: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """Weight (p, h) is nibble 2 p + h. Levels rounded to 16 bits would bias long sums."""
    first = shuffle_lookup(words[0] >> 8 * P, _NF4_LEVELS)
    return first, shuffle_lookup(words[0] >> 8 * P + 4, _NF4_LEVELS)


@triton.jit
def iq4_wide(words: tl.tuple, P: tl.constexpr) -> tl.tuple:
    first = shuffle_lookup(words[0] >> 8 * P, _IQ4_LEVELS)
    return first, shuffle_lookup(words[0] >> 8 * P + 4, _IQ4_LEVELS)


@triton.jit
def _selectors(codes: tl.tensor, HIGH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`permute` selectors for four nibbles: an index into 8 bytes, and a choice of two tables."""
    indices = codes & 0x77777777
    tops = codes + indices * opaque_constant(0xFFFFFFFF)  # a multiply-add spares the ALU
    return high_half(indices) if HIGH else indices, (tops >> 1 + 16 * HIGH) + 0x3210


@triton.jit
def _look_up_bytes(
    selectors: tl.tuple, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """Four bytes from a table of sixteen, in the words A to D."""
    below = permute(opaque_constant(A), B, selectors[0])
    above = permute(opaque_constant(C), D, selectors[0])
    return permute(below, above, selectors[1])


@triton.jit
def byte_quad(words: tl.tuple, Q: tl.constexpr, zero: tl.tensor) -> tl.tensor:
    return words[Q]


@triton.jit
def int4_quad(words: tl.tuple, Q: tl.constexpr, zero: tl.tensor) -> tl.tensor:
    """The even or the odd nibbles as int8: 16 times the code, or else the code less `zero`."""
    if zero is None:
        quad = (words[0] << 4 * (1 - Q)) & 0xF0F0F0F0
    else:
        raised = and_xor(words[0] >> 4 * Q, 0x0F0F0F0F, 0x88888888)  # so that no byte borrows
        quad = (raised - and_xor(zero, 0xF, 8) * 0x01010101) ^ 0x80808080
    return quad


@triton.jit
def int4_subnormal_quad(words: tl.tuple, Q: tl.constexpr, zero: tl.tensor) -> tl.tensor:
    """The even or the odd nibbles less `zero`, as a sign and a magnitude under 16.

    Read as e4m3, such a byte is worth 2**-9 of that integer.
    """
    raised = and_xor(words[0] >> 4 * Q, 0x0F0F0F0F, 0x88888888)
    above = raised - and_xor(zero, 0xF, 8) * 0x01010101  # each byte is 128 + code - zero
    below = 0x01010100 - above  # and here 128 + zero - code
    negative = permute(below, 0, 0xBA98, 0xFFFFFFFF)
    return and_xor(negative, 0x80808080, 0x80808080) ^ (above ^ (above ^ below) & negative)


@triton.jit
def int4_e4m3_quad(words: tl.tuple, Q: tl.constexpr, zero: tl.tensor) -> tl.tensor:
    """The low or the high four nibbles as e4m3."""
    return _look_up_bytes(_selectors(words[0], Q), 0x44403800, 0x4E4C4A48, 0xCACCCED0, 0xB8C0C4C8)
