"""The codecs of `int2` to `int8`.

Codes and zero points are stored with 2**(BITS - 1) added, as bit streams in int32 words. A row's
codes are packed along K, and a group's zero points along N.
"""

import triton
import triton.language as tl

from weightpress.kernels.codecs.scaled.codec import Codec, offset_code
from weightpress.kernels.common.addressing import Matrix, entry
from weightpress.kernels.common.words import and_xor, word


@triton.jit
def _to_value(field: tl.tensor, zero: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`code - zero` in fp32, with no integer-to-float conversion.

    0x4B400000 is the float 1.5 * 2**23, whose ulp is 1. One `lop3` masks the field and puts it in
    that float's low bits; subtracting the zero point in the same form leaves the difference.
    """
    code = and_xor(word(field), (1 << BITS) - 1, 0x4B400000).to(tl.float32, bitcast=True)
    return code - (zero + (0x4B400000 + (1 << (BITS - 1)))).to(tl.float32, bitcast=True)


@triton.jit
def _locate_zero(row: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The word in which a row's zero point starts, and its first bit there."""
    within = (row & 31) * BITS
    return (row >> 5) * BITS + (within >> 5), (within & 31).to(tl.int32)


@triton.jit
def _store_zero(
    zeros: Matrix,
    row: tl.tensor,
    group: tl.tensor,
    zero: tl.tensor,
    mask: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    # The rows of one word may belong to different programs, so each ORs its field into the
    # word, which must start as 0. A field may continue in the next word.
    word_row, shift = _locate_zero(row, BITS)
    field = zero + (1 << (BITS - 1))
    tl.atomic_or(entry(zeros, word_row, group), field << shift, mask, sem="relaxed")
    if 32 % BITS != 0:
        rest = field >> 1 >> (31 - shift)
        tl.atomic_or(entry(zeros, word_row + 1, group), rest, mask & (shift > 32 - BITS), "relaxed")


@triton.jit
def _load_zero(
    zeros: Matrix, row: tl.tensor, group: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    word_row, shift = _locate_zero(row, BITS)
    packed = tl.load(entry(zeros, word_row, group), mask).to(tl.uint32)
    bits = (packed >> shift.to(tl.uint32)).to(tl.int32)
    if 32 % BITS != 0:
        rest = tl.load(entry(zeros, word_row + 1, group), mask & (shift > 32 - BITS), 0)
        bits |= rest << 1 << (31 - shift)
    return (bits & ((1 << BITS) - 1)) - (1 << (BITS - 1))


CODECS = {
    bits: Codec(bits, (2**bits - 1) / 2, offset_code, _to_value, _store_zero, _load_zero)
    for bits in range(2, 9)
}
