"""Loads and stores of codes. An octet of b-bit fields, lowest first, takes b bytes.

Those of nibbles are one int32, and the others are addressed as bytes, or for even b as int16.

All work an octet to a thread, which is what a thread holds of a 16-bit dense tile. Wider accesses
would send the codes through shared memory.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import Matrix, entry, octets_of, repeat, tile


@triton.jit
def _cell(
    codes: Matrix,
    row: tl.tensor,
    octet: tl.tensor,
    inside: tl.tensor,
    NUMBER: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to one of the bytes or int16 of each octet, and which of them exist."""
    place = octet * (8 * BITS // codes.ptr.dtype.element_ty.primitive_bitwidth) + NUMBER
    if codes.K is not None:
        inside &= place < codes.K
    return entry(codes, row, place), inside


@triton.jit
def store_codes(
    codes: Matrix,
    row: tl.tensor,
    start: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    LIMIT: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Store `values[i, j]`, for j below LIMIT, as field `start[i] + j` of `row[i]`."""
    WIDTH: tl.constexpr = values.shape[1]
    OCTETS: tl.constexpr = values.numel // 8
    octet = octets_of(start, WIDTH)
    row, inside = repeat(row, WIDTH // 8), repeat(inside, WIDTH // 8)
    if LIMIT < WIDTH:
        inside &= tl.arange(0, OCTETS) % (WIDTH // 8) < LIMIT // 8
    values = tl.reshape(values, OCTETS, 8)
    if BITS == 4:
        if codes.K is not None:
            inside &= octet < codes.K
        word = tl.sum(values << 4 * tl.arange(0, 8)[None, :], 1)
        tl.store(entry(codes, row, octet), word, inside)
    elif BITS == 8:
        pointers, mask = tile(codes, row, octet * 8, inside, 8)
        tl.store(pointers, values.to(tl.uint8), mask)
    else:
        fours = tl.reshape(values << BITS * (tl.arange(0, 8) % 4)[None, :], OCTETS, 2, 4)
        low, high = tl.split(tl.sum(fours, 2))
        stream = low.to(tl.uint64) | (high.to(tl.uint64) << 4 * BITS)
        CELL: tl.constexpr = codes.ptr.dtype.element_ty
        for i in tl.static_range(8 * BITS // CELL.primitive_bitwidth):
            pointer, mask = _cell(codes, row, octet, inside, i, BITS)
            tl.store(pointer, (stream >> i * CELL.primitive_bitwidth).to(CELL), mask)


@triton.jit
def load_codes(
    codes: Matrix, row: tl.tensor, octet: tl.tensor, inside: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """[octets, 8]: unsigned fields, as uint8 for bytes and else as int32 with junk on top."""
    if BITS == 4:
        word = tl.load(entry(codes, row, octet), inside)
        values = word[:, None] >> 4 * tl.arange(0, 8)[None, :]
    elif BITS == 8:
        pointers, mask = tile(codes, row, octet * 8, inside, 8)
        values = tl.load(pointers, mask)
    else:
        CELL: tl.constexpr = codes.ptr.dtype.element_ty.primitive_bitwidth
        stream = tl.zeros(octet.shape, tl.uint64)
        for i in tl.static_range(8 * BITS // CELL):
            pointer, mask = _cell(codes, row, octet, inside, i, BITS)
            stream |= (tl.load(pointer, mask).to(tl.uint64) & ((1 << CELL) - 1)) << i * CELL
        low, high = stream.to(tl.int32), (stream >> 4 * BITS).to(tl.int32)
        j = tl.arange(0, 8)[None, :]
        values = tl.where(j < 4, low[:, None], high[:, None]) >> BITS * (j % 4)
    return values
