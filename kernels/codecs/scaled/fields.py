"""Loads and stores of packed codes. The 8 fields of a vector, lowest first, take BITS bytes.

With 3 bits, where each digit is one bit of that field:

    byte 2      byte 1      byte 0
    77766655    54443332    22111000

A vector of 4-bit fields is accessed as one int32, a vector of 2-bit or 6-bit fields as int16 words,
and the others as bytes. Each thread packs or unpacks whole vectors, because that is how threads
hold a 16-bit dense tile. Wider accesses would send the codes through shared memory.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import Matrix, entry, repeat, tile, vectors_of


@triton.jit
def _word_pointers(
    codes: Matrix, row: tl.tensor, offset: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the words (bytes or int16) `codes[row, offset]`, and their bounds mask."""
    if codes.K is not None:
        inside &= offset < codes.K
    return entry(codes, row, offset), inside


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
    VECTORS: tl.constexpr = values.numel // 8
    vector = vectors_of(start, WIDTH)
    row, inside = repeat(row, WIDTH // 8), repeat(inside, WIDTH // 8)
    if LIMIT < WIDTH:
        inside &= tl.arange(0, VECTORS) % (WIDTH // 8) < LIMIT // 8
    values = tl.reshape(values, VECTORS, 8)
    if BITS == 4:
        if codes.K is not None:
            inside &= vector < codes.K
        word = tl.sum(values << 4 * tl.arange(0, 8)[None, :], 1)
        tl.store(entry(codes, row, vector), word, inside)
    elif BITS == 8:
        pointers, mask = tile(codes, row, vector * 8, inside, 8)
        tl.store(pointers, values.to(tl.uint8), mask)
    else:
        # Pack each half of the vector into 32 bits, then join the halves in 64.
        halves = tl.reshape(values << BITS * (tl.arange(0, 8) % 4)[None, :], VECTORS, 2, 4)
        low, high = tl.split(tl.sum(halves, 2))
        stream = low.to(tl.uint64) | (high.to(tl.uint64) << 4 * BITS)
        WORD: tl.constexpr = codes.ptr.dtype.element_ty
        WORDS: tl.constexpr = 8 * BITS // WORD.primitive_bitwidth
        for i in tl.static_range(WORDS):
            pointer, mask = _word_pointers(codes, row, vector * WORDS + i, inside)
            tl.store(pointer, (stream >> i * WORD.primitive_bitwidth).to(WORD), mask)


@triton.jit
def load_codes(
    codes: Matrix, row: tl.tensor, vector: tl.tensor, inside: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """[vectors, 8]: the fields, as uint8 if BITS is 8, else as int32 with junk above BITS."""
    if BITS == 4:
        word = tl.load(entry(codes, row, vector), inside)
        values = word[:, None] >> 4 * tl.arange(0, 8)[None, :]
    elif BITS == 8:
        pointers, mask = tile(codes, row, vector * 8, inside, 8)
        values = tl.load(pointers, mask)
    else:
        WORD_BITS: tl.constexpr = codes.ptr.dtype.element_ty.primitive_bitwidth
        stream = tl.zeros(vector.shape, tl.uint64)
        WORDS: tl.constexpr = 8 * BITS // WORD_BITS
        for i in tl.static_range(WORDS):
            pointer, mask = _word_pointers(codes, row, vector * WORDS + i, inside)
            word = tl.load(pointer, mask).to(tl.uint64) & ((1 << WORD_BITS) - 1)
            stream |= word << i * WORD_BITS
        low, high = stream.to(tl.int32), (stream >> 4 * BITS).to(tl.int32)
        j = tl.arange(0, 8)[None, :]
        values = tl.where(j < 4, low[:, None], high[:, None]) >> BITS * (j % 4)
    return values
