"""The codecs of `int4` and `int8`: offset codes in int32 words, zero points packed down N."""

import triton
import triton.language as tl

from weightpress.kernels.codec import Codec, offset_code
from weightpress.kernels.numerics import difference
from weightpress.kernels.tiles import Matrix, entry, locate


@triton.jit
def _to_value(field: tl.tensor, zero: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return difference(field.to(tl.int32), zero + (1 << (BITS - 1)))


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
    word, field = locate(row, 32 // BITS)
    bits = (zero + (1 << (BITS - 1))) << (field * BITS).to(tl.int32)
    tl.atomic_or(entry(zeros, word, group), bits, mask, sem="relaxed")


@triton.jit
def _load_zero(
    zeros: Matrix, row: tl.tensor, group: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    word, field = locate(row, 32 // BITS)
    bits = tl.load(entry(zeros, word, group), mask) >> (field * BITS).to(tl.int32)
    return (bits & ((1 << BITS) - 1)) - (1 << (BITS - 1))


CODECS = {
    bits: Codec(bits, (2**bits - 1) / 2, offset_code, _to_value, _store_zero, _load_zero)
    for bits in (4, 8)
}
