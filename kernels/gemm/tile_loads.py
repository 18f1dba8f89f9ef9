"""Loads the codes of one K tile, with one function for each storage.

Each `load_*` returns a tuple of WORDS tensors [lanes, j, half], which hold a lane's vectors as the
package's docstring draws them. The sparse storages are expanded, with zero codes for the missing
weights. STAGES is the depth of the loop's pipeline, or 0 outside a loop.

Every load has the lanes as its first axis. Triton then gives each lane's data to one thread, and no
weight changes threads before the dot.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import count_from, stack
from weightpress.kernels.common.words import (
    add_byte,
    advance,
    high_half,
    load_unpipelined,
    permute,
    prefetch,
    word,
)


class CodePtrs(NamedTuple):
    """Pointers to the tensors that hold a weight's codes. One that the storage lacks is None."""

    codes: Any
    masks: Any
    starts: Any


class TileCoord(NamedTuple):
    """The blocks that a program is working on."""

    first: Any  # the program's first row block
    last: Any  # the weight's last row block, which is read in place of any beyond it
    k_tile: Any
    k_tiles: Any
    abreast: Any = None  # the adjacent K tiles that it takes at once, if several; see `gemv`


@triton.jit
def block_index(coord: TileCoord, block: tl.tensor, WHOLE_ROWS: tl.constexpr = False) -> tl.tensor:
    """The index in the weight of the program's `block`. WHOLE_ROWS gives that of its row block."""
    k_tile = coord.k_tile
    if coord.abreast is not None:
        block, k_tile = block // coord.abreast, k_tile + block % coord.abreast
    row_block = tl.minimum(coord.first + block, coord.last)
    return word(row_block if WHOLE_ROWS else row_block * coord.k_tiles + k_tile)


@triton.jit
def lane_ids(coord: TileCoord, ROWS: tl.constexpr) -> tl.tensor:
    """0 to 2 * ROWS, which is 32 lanes for each row block, with each lane in one thread."""
    return count_from(coord.k_tile * 0, 2 * ROWS)


@triton.jit
def load_plain(
    ptrs: CodePtrs, coord: TileCoord, ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr
) -> tl.tuple:
    """A block is int32 [word of a vector, half, lane, j]."""
    lane = tl.arange(0, 2 * ROWS)[:, None]
    codes_ptr = ptrs.codes + (lane % 32 * 4 + tl.arange(0, 4)[None, :])
    codes_ptr += block_index(coord, lane // 32).to(tl.int64) * (256 * WORDS)
    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        upper, lower = tl.load(codes_ptr + 256 * i), tl.load(codes_ptr + (256 * i + 128))
        words += (word(tl.join(upper, lower)),)
    return words


@triton.jit
def load_2_4(
    ptrs: CodePtrs, coord: TileCoord, ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr
) -> tl.tuple:
    """2:4 sparsity with codes of a byte or more.

    Lanes t and t ^ 1 each own two columns of a 2:4 group, so both load the word that holds the kept
    values of two groups. A lane's two mask bits alone say which values it takes. With both bits set
    it takes both. With one bit set, the even lane takes the group's first value and the odd lane
    the second.
    """
    lane, j = lane_ids(coord, ROWS), tl.arange(0, 4)[None, :]
    masks_ptr = ptrs.masks + (lane % 32 + block_index(coord, lane // 32).to(tl.int64) * 64)
    table = tl.where(lane % 2 == 0, 0x10044044, 0x10144144)[:, None]
    selectors: tl.tuple = ()
    for half in tl.static_range(2):
        mask = word(tl.load(masks_ptr + 32 * half))[:, None]
        bits = (mask >> word(j // 2 * 16 + j % 2 * 2)) & 0x3333
        selectors += (permute(table, 0, bits) + 0x22002200,)

    lane_pair = tl.arange(0, ROWS)[:, None]
    codes_ptr = ptrs.codes + (lane_pair % 16 * 4 + j)
    codes_ptr += block_index(coord, lane_pair // 16).to(tl.int64) * (128 * WORDS)
    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        both: tl.tuple = ()
        for half in tl.static_range(2):
            values = tl.load(codes_ptr + (128 * i + 64 * half))
            values = tl.reshape(tl.broadcast_to(values[:, None, :], ROWS, 2, 4), 2 * ROWS, 4)
            both += (permute(values, 0, selectors[half] >> 16 * (i % 2)),)
        words += (tl.join(both[0], both[1]),)
    return words


@triton.jit
def load_2_4_nibbles(
    ptrs: CodePtrs, coord: TileCoord, ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr
) -> tl.tuple:
    """As `load_2_4`, for 4-bit codes.

    A word's low 16 bits hold the first values of four 2:4 groups, and its high 16 bits the second
    values. So a lane that owns both values of a group finds them where a dense word has them.
    """
    lane, j = lane_ids(coord, ROWS), tl.arange(0, 4)[None, :]
    masks_ptr = ptrs.masks + (lane % 32 + block_index(coord, lane // 32).to(tl.int64) * 64)
    lane_pair = tl.arange(0, ROWS)[:, None]
    offset = lane_pair % 16 * 4 + j + block_index(coord, lane_pair // 16).to(tl.int64) * 128
    codes_ptr = ptrs.codes + offset
    near = tl.where(lane % 2 == 0, 0x1010, 0x3232)[:, None]  # where this lane's lone values are
    both: tl.tuple = ()
    for half in tl.static_range(2):
        kept = ((word(tl.load(masks_ptr + 32 * half))[:, None] >> word(j)) & 0x11111111) * 15
        values = word(tl.load(codes_ptr + 64 * half))
        values = tl.reshape(tl.broadcast_to(values[:, None, :], ROWS, 2, 4), 2 * ROWS, 4)
        in_place = permute(kept, 0, near)
        both += ((values & in_place | permute(values, 0, near) & (in_place ^ 0xFFFFFFFF)) & kept,)
    return (tl.join(both[0], both[1]),)


@triton.jit
def load_lossless(
    ptrs: CodePtrs, coord: TileCoord, ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr
) -> tl.tuple:
    """Rebuild both byte planes of bf16. `layouts/tensor_core/lossless.py` has the tensors.

    An outlier comes out as a placeholder, which `outliers.py` corrects.
    """
    words = load_plain(ptrs, coord, ROWS, 2, STAGES)
    nibbles = load_plain(CodePtrs(ptrs.masks, None, None), coord, ROWS, 1, STAGES)[0]
    lane = tl.arange(0, 2 * ROWS)[:, None]
    bases = tl.load(ptrs.starts + lane // 4 % 4 + block_index(coord, lane // 32).to(tl.int64) * 4)
    upper = lane // 16 % 2 * 0x1111
    base = tl.join(permute(bases, 0, upper), permute(bases, 0, upper + 0x2222))
    for q in tl.static_range(2):
        words += (((nibbles >> 4 * q) & 0x07070707) + base | (nibbles << 4 - 4 * q) & 0x80808080,)
    return words


@triton.jit
def _load_chunk(
    codes_ptr: tl.tensor, chunk: tl.tensor, NEXT: tl.constexpr, PLANES: tl.constexpr
) -> Any:
    """Load chunk number `chunk + NEXT`: a word for each plane."""
    codes_ptr = advance(codes_ptr, chunk, 4 * PLANES)
    if PLANES == 1:
        planes: tl.tuple = (load_unpipelined(codes_ptr + NEXT),)
    else:
        wide_ptr = codes_ptr.to(tl.pointer_type(tl.uint64))
        planes = ()
        for i in tl.static_range(PLANES // 2):
            both = load_unpipelined(wide_ptr + (NEXT * (PLANES // 2) + i))
            planes += (word(both), word(both >> 32))
    return planes


@triton.jit
def _load_run(
    codes_ptr: tl.tensor, mask: tl.tensor, start: tl.tensor, PLANES: tl.constexpr
) -> tl.tuple:
    """Gather the quads of each lane's four vectors in one run, in the order [j, plane, quad]."""
    sums: tl.tuple = ()  # nibble e counts a vector's marked weights up to and including e
    for j in tl.static_range(4):
        sums += (((mask >> j) & 0x11111111) * 0x11111111,)
    tops = permute(permute(sums[0], sums[1], 0x73), permute(sums[2], sums[3], 0x73), 0x5410)
    counts = tl.reshape((tops >> 4) & 0x0F0F0F0F, mask.shape[0] // 32, 32)
    before = tl.reshape(tl.cumsum(counts, 1) - counts, mask.shape[0])
    chunks = ((before >> 2) & 0x3F3F3F3F) + word(start >> 32)  # a byte for each vector
    skips = before & 0x03030303

    quads: tl.tuple = ()
    for j in tl.static_range(4):
        chunk = add_byte(word(start), chunks, j)
        first = _load_chunk(codes_ptr, chunk, 0, PLANES)
        second = _load_chunk(codes_ptr, chunk, 1, PLANES)
        selectors = sums[j] * 16 + add_byte(0, skips, j) * 0x11111111
        even, odd = mask << (7 - j), mask << (3 - j)
        kept = (permute(even, odd, 0xD9C8, 0xFFFFFFFF), permute(even, odd, 0xFBEA, 0xFFFFFFFF))
        for plane in tl.static_range(PLANES):
            quads += (permute(first[plane], second[plane], selectors) & kept[0],)
            quads += (permute(first[plane], second[plane], high_half(selectors)) & kept[1],)
    return quads


@triton.jit
def load_bitmask(
    ptrs: CodePtrs, coord: TileCoord, ROWS: tl.constexpr, WORDS: tl.constexpr, STAGES: tl.constexpr
) -> tl.tuple:
    """Unstructured sparsity. `layouts/tensor_core/bitmask.py` has the tensors."""
    thread = lane_ids(coord, ROWS)
    block, lane = block_index(coord, thread // 32).to(tl.int64), thread % 32
    masks_ptr, starts_ptr = ptrs.masks + lane + block * 64, ptrs.starts + block * 2
    PLANES: tl.constexpr = WORDS // 2
    upper = _load_run(ptrs.codes, word(tl.load(masks_ptr)), tl.load(starts_ptr), PLANES)
    lower = _load_run(ptrs.codes, word(tl.load(masks_ptr + 32)), tl.load(starts_ptr + 1), PLANES)

    # The gathers depend on the masks and go straight to registers, so prefetch the next block's.
    if STAGES > 0:
        begin, end = word(tl.load(starts_ptr + 2)), word(tl.load(starts_ptr + 4))
        chunk = begin + ((end - begin) * word(lane) >> 5)
        prefetch(ptrs.codes + chunk.to(tl.int64) * PLANES, STAGES > 1)
        if STAGES == 1:
            prefetch(masks_ptr + 64 + lane, False)

    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        words += (tl.join(stack(upper[i::WORDS]), stack(lower[i::WORDS])),)
    return words
