"""The codecs of `int2` to `int8`: offset codes in int32 words, zero points packed down N."""

import triton
import triton.language as tl

from weightpress.kernels.codecs.scaled.codec import Codec, offset_code
from weightpress.kernels.common.addressing import Matrix, entry
from weightpress.kernels.common.words import and_xor, word


@triton.jit
def _to_value(field: tl.tensor, zero: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """As `numerics.difference`. One instruction cuts the field out and makes it a float."""
    code = and_xor(word(field), (1 << BITS) - 1, 0x4B400000).to(tl.float32, bitcast=True)
    return code - (zero + (0x4B400000 + (1 << (BITS - 1)))).to(tl.float32, bitcast=True)


@triton.jit
def _place(row: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The word in which a row's zero point starts, and at which bit."""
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
    # The rows of one word may belong to different programs, so each ORs its field into zeros.
    cell, shift = _place(row, BITS)
    field = zero + (1 << (BITS - 1))
    tl.atomic_or(entry(zeros, cell, group), field << shift, mask, sem="relaxed")
    if 32 % BITS != 0:
        rest = field >> 1 >> (31 - shift)
        tl.atomic_or(entry(zeros, cell + 1, group), rest, mask & (shift > 32 - BITS), sem="relaxed")


@triton.jit
def _load_zero(
    zeros: Matrix, row: tl.tensor, group: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    cell, shift = _place(row, BITS)
    bits = (tl.load(entry(zeros, cell, group), mask).to(tl.uint32) >> shift.to(tl.uint32)).to(
        tl.int32
    )
    if 32 % BITS != 0:
        rest = tl.load(entry(zeros, cell + 1, group), mask & (shift > 32 - BITS), 0)
        bits |= rest << 1 << (31 - shift)
    return (bits & ((1 << BITS) - 1)) - (1 << (BITS - 1))


CODECS = {
    bits: Codec(bits, (2**bits - 1) / 2, offset_code, _to_value, _store_zero, _load_zero)
    for bits in range(2, 9)
}
