"""The codec of `int8-plain`: codes and zero points are signed bytes."""

import triton
import triton.language as tl

from weightpress.kernels.codecs.scaled.codec import Codec, offset_code
from weightpress.kernels.common.addressing import Matrix, entry
from weightpress.kernels.common.numerics import difference


@triton.jit
def _to_code(scaled: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return offset_code(scaled, BITS).to(tl.uint8) ^ 0x80  # flipping bit 7 subtracts the offset


@triton.jit
def _to_value(field: tl.tensor, zero: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return difference(field.to(tl.int8, bitcast=True).to(tl.int32), zero)


@triton.jit
def _store_zero(
    zeros: Matrix,
    row: tl.tensor,
    group: tl.tensor,
    zero: tl.tensor,
    mask: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    tl.store(entry(zeros, row, group), zero.to(tl.int8), mask)


@triton.jit
def _load_zero(
    zeros: Matrix, row: tl.tensor, group: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    return tl.load(entry(zeros, row, group), mask).to(tl.int32)


CODEC = Codec(8, 127.5, _to_code, _to_value, _store_zero, _load_zero)
