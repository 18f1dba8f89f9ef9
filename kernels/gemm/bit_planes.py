"""Integers of 2, 3, 5, 6 and 7 bits, which a block holds as *bit planes* of 4, 2 and 1 bits.

The loader merges the planes into the words of int4 or int8 that the package's docstring draws, so
that each code is in the low bits of a nibble or a byte, its *cell*. Bits above it are left as junk.

A plane's word has the same cells, each filled with the fields of several merged words. Merging is
then a shift and a bit select. These are the merged words (j, or j and the quad) in one cell:

                       nibbles: int2, int3        bytes: int5 to int7
      bit of the cell    3    2    1    0        7    6    5    4    3    2    1    0
      4-bit plane                              |        j,1        |        j,0        |
      2-bit plane     |  2J+1   |   2J    |    | 2J+1,1  | 2J+1,0  |  2J,1   |  2J,0   |
      1-bit plane     | 3  | 2  | 1  | 0  |    |3,1 |3,0 |2,1 |2,0 |1,1 |1,0 |0,1 |0,0 |

A block has the widest plane first, and that holds the codes' lowest bits. The 4-bit plane is int32
[half, lane, j], the 2-bit plane [lane, half, J], and the 1-bit plane [lane, half].
"""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import stack, unstack
from weightpress.kernels.common.words import and_xor, permute, select_bits, subtract_pairs, word
from weightpress.kernels.gemm.tile_loads import CodePtrs, TileCoord, block_index


@triton.jit
def _load_words(ptr: tl.tensor, lane: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Each lane's COUNT adjacent words, in one load."""
    return unstack(word(tl.load(ptr + (lane % 32 * COUNT + tl.arange(0, COUNT)[None, :]))))


@triton.jit
def _merge(
    below: tl.tensor,
    plane: tl.tuple,
    HALF: tl.constexpr,
    N: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Put a plane on top of merged word N of a row. N is j for nibbles, else 2 j + quad."""
    CELL: tl.constexpr = 4 if BITS < 4 else 8
    WIDTH: tl.constexpr = len(plane) // 2
    LOW: tl.constexpr = BITS & (8 - 2 * WIDTH)  # the bits that wider planes hold
    SHIFT: tl.constexpr = N * WIDTH % CELL - LOW
    merged = plane[HALF * WIDTH + N * WIDTH // CELL]
    merged = merged >> SHIFT if SHIFT >= 0 else merged << -SHIFT
    if LOW > 0:
        merged = select_bits(below, merged, ((1 << LOW) - 1) * (0xFFFFFFFF // ((1 << CELL) - 1)))
    return merged


@triton.jit
def load_planes(
    ptrs: CodePtrs, coord: TileCoord, ROWS: tl.constexpr, BITS: tl.constexpr, STAGES: tl.constexpr
) -> tl.tuple:
    """As the loaders of `tile_loads`."""
    lane = tl.arange(0, 2 * ROWS)[:, None]
    ptr = ptrs.codes + block_index(coord, lane // 32).to(tl.int64) * (64 * BITS)
    planes: tl.tuple = ()
    if BITS & 4 != 0:
        planes += (_load_words(ptr, lane, 4) + _load_words(ptr + 128, lane, 4),)
    if BITS & 2 != 0:
        planes += (_load_words(ptr + 64 * (BITS & 4), lane, 4),)
    if BITS & 1 != 0:
        planes += (_load_words(ptr + 64 * (BITS & 6), lane, 2),)

    QUADS: tl.constexpr = 1 + BITS // 4
    words: tl.tuple = ()
    for quad in tl.static_range(QUADS):
        halves: tl.tuple = ()
        for half in tl.static_range(2):
            vectors: tl.tuple = ()
            for j in tl.static_range(4):
                merged = planes[0][0]
                for i in tl.static_range(len(planes)):
                    merged = _merge(merged, planes[i], half, QUADS * j + quad, BITS)
                vectors += (merged,)
            halves += (stack(vectors),)
        words += (tl.join(halves[0], halves[1]),)
    return words


@triton.jit
def narrow_pair(
    words: tl.tuple, P: tl.constexpr, zero: tl.tensor, DTYPE: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """As `dequantize.int4_pair`: even bf16's mantissa holds a code whose sign bit is flipped."""
    BASE: tl.constexpr = 0x43004300 if tl.bfloat16 == DTYPE else 0x64006400
    MASK: tl.constexpr = (1 << BITS) - 1
    SIGN: tl.constexpr = 1 << (BITS - 1)
    if BITS < 4:
        pair = and_xor(words[0] >> 4 * P, MASK * 0x10001, BASE + SIGN * 0x10001)
    else:
        quad = and_xor(words[P // 2], MASK * 0x01010101, SIGN * 0x01010101)
        pair = permute(quad, BASE >> 24, 0x4342 if P % 2 else 0x4140)
    offset = word(BASE + SIGN * 0x10001)
    if zero is not None:
        offset = (zero + SIGN & (0xF if BITS < 4 else 0xFF)) * 0x10001 + BASE
    return subtract_pairs(pair, offset, DTYPE)


@triton.jit
def sign_extend(words: tl.tuple, BITS: tl.constexpr) -> tl.tuple:
    """The merged words as those of int4 or int8, for the 8-bit tensor cores."""
    CELL: tl.constexpr = 4 if BITS < 4 else 8
    ONES: tl.constexpr = 0xFFFFFFFF // ((1 << CELL) - 1)
    extended: tl.tuple = ()
    for i in tl.static_range(len(words)):
        signs = words[i] & (ONES << (BITS - 1))
        extended += ((words[i] & (ONES * ((1 << BITS) - 1))) + signs * ((2 << (CELL - BITS)) - 2),)
    return extended
