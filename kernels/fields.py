"""Loads and stores of codes: one to a byte, or eight nibbles to an int32 word, lowest first.

Both work an octet to a thread, which is what a thread holds of a 16-bit dense tile. Wider accesses
would send the codes through shared memory.
"""

import triton
import triton.language as tl

from weightpress.kernels.tiles import Matrix, entry, repeat, tile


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
    j = tl.arange(0, OCTETS) % (WIDTH // 8)
    octet = repeat(start >> 3, WIDTH // 8) + j
    octet = tl.multiple_of(tl.max_contiguous(octet, 1), 1)  # as in `run_of`
    row, inside = repeat(row, WIDTH // 8), repeat(inside, WIDTH // 8)
    if LIMIT < WIDTH:
        inside &= j < LIMIT // 8
    values = tl.reshape(values, OCTETS, 8)
    if BITS == 4:
        if codes.K is not None:
            inside &= octet < codes.K
        word = tl.sum(values << 4 * tl.arange(0, 8)[None, :], 1)
        tl.store(entry(codes, row, octet), word, inside)
    else:
        pointers, mask = tile(codes, row, octet * 8, inside, 8)
        tl.store(pointers, values.to(tl.uint8), mask)


@triton.jit
def load_codes(
    codes: Matrix, row: tl.tensor, octet: tl.tensor, inside: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """[octets, 8]: unsigned fields, as int32 for nibbles and as uint8 for bytes."""
    if BITS == 4:
        word = tl.load(entry(codes, row, octet), inside)
        values = (word[:, None] >> 4 * tl.arange(0, 8)[None, :]) & 0xF
    else:
        pointers, mask = tile(codes, row, octet * 8, inside, 8)
        values = tl.load(pointers, mask)
    return values
