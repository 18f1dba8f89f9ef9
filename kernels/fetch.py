"""How each storage of the compute layouts gives a program its words of codes.

A weight is cut into *blocks* of a 16-row *fragment* by a 128-column *step*. A fetch returns words
[rows, t, j]. Word (t, j) holds the *octet* of columns `32 j + 8 p + 2 t + h`, for p < 4 and h < 2,
which is what lane t of a row needs to feed a tensor core, so that no weight changes threads.

With 4-bit codes that is one word. Wider codes are split into *planes* of one byte, lowest first,
and each plane into two *quads*: weight (p, h) is byte `2 (p % 2) + h` of quad `p // 2`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weightpress.kernels.words import permute, prefetch, word


class Place(NamedTuple):
    """Where a program is in a weight."""

    first: Any  # its first fragment
    last: Any  # the weight's last fragment, which stands in for any beyond it
    step: Any
    steps: Any


@triton.jit
def blocks(place: Place, fragment: tl.tensor) -> tl.tensor:
    """The numbers of the blocks of these of the program's fragments."""
    return word(tl.minimum(place.first + fragment, place.last) * place.steps + place.step)


@triton.jit
def _rows(
    base_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """Load blocks laid out as [PARTS, 16 rows, WIDTH words], a tile [ROWS, WIDTH] for each part."""
    row = tl.arange(0, ROWS)
    start = blocks(place, row // 16).to(tl.int64) * (PARTS * 16 * WIDTH)
    pointers = base_ptr + ((row % 16 * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :])
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        parts += (word(tl.load(pointers + start[:, None] + part * 16 * WIDTH)),)
    return parts


@triton.jit
def plain(
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tuple:
    parts = _rows(codes_ptr, place, ROWS, 16, WORDS)
    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        words += (tl.reshape(parts[i], ROWS, 4, 4),)
    return words


@triton.jit
def two_of_four(
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tuple:
    """Lanes t and t ^ 1 share each four, and so the word that holds the values of two fours.

    A lane's two mask bits alone say which of them it takes: in the first half of a four a lone
    weight is the first value, and in the second half the second.
    """
    parts = _rows(codes_ptr, place, ROWS, 8, WORDS)
    mask = _rows(masks_ptr, place, ROWS, 4, 1)[0]
    t, j = tl.arange(0, 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    table = tl.where(t % 2 == 0, 0x10044044, 0x10144144)
    bits = (mask[:, :, None] >> word(j // 2 * 16 + j % 2 * 2)) & 0x3333
    selectors = permute(table, 0, bits) + 0x22002200
    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        shared = tl.broadcast_to(tl.reshape(parts[i], ROWS, 2, 1, 4), ROWS, 2, 2, 4)
        words += (permute(tl.reshape(shared, ROWS, 4, 4), 0, selectors >> 16 * (i % 2)),)
    return words


@triton.jit
def _chunk(codes_ptr: tl.tensor, chunk: tl.tensor, NEXT: tl.constexpr, PLANES: tl.constexpr) -> Any:
    """A word for each plane of a chunk, or of the one after it."""
    if PLANES == 1:
        planes: tl.tuple = (tl.load(codes_ptr + chunk.to(tl.int64) + NEXT),)
    else:
        wide_ptr = codes_ptr.to(tl.pointer_type(tl.uint64)) + chunk.to(tl.int64) * (PLANES // 2)
        planes = ()
        for i in tl.static_range(PLANES // 2):
            both = tl.load(wide_ptr + (NEXT * (PLANES // 2) + i))
            planes += (word(both), word(both >> 32))
    return planes


@triton.jit
def _run(codes_ptr: tl.tensor, mask: tl.tensor, start: tl.tensor, PLANES: tl.constexpr) -> tl.tuple:
    """The quads of each lane's four octets, in the order [j, plane, quad]."""
    sums: tl.tuple = ()  # nibble e counts an octet's weights up to e
    for j in tl.static_range(4):
        sums += (((mask >> j) & 0x11111111) * 0x11111111,)
    tops = permute(permute(sums[0], sums[1], 0x73), permute(sums[2], sums[3], 0x73), 0x5410)
    counts = tl.reshape((tops >> 4) & 0x0F0F0F0F, mask.shape[0] // 32, 32)
    before = tl.reshape(tl.cumsum(counts, 1) - counts, mask.shape[0])
    chunks = ((before >> 2) & 0x3F3F3F3F) + word(start >> 32)  # a byte for each octet
    skips = before & 0x03030303

    quads: tl.tuple = ()
    for j in tl.static_range(4):
        chunk = word(start) + permute(chunks, 0, 0x4440 + j)
        first, second = _chunk(codes_ptr, chunk, 0, PLANES), _chunk(codes_ptr, chunk, 1, PLANES)
        selectors = sums[j] * 16 + permute(skips, 0, 0x1111 * j) * 17
        for plane in tl.static_range(PLANES):
            for quad in tl.static_range(2):
                kept = permute(mask << (7 - j), mask << (3 - j), 0xFBEA if quad else 0xD9C8)
                quads += (permute(first[plane], second[plane], selectors >> 16 * quad) & kept,)
    return quads


@triton.jit
def bitmask(
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tuple:
    """`layouts/compact.py` describes the storage. It is read with one element to a thread."""
    thread = tl.multiple_of(tl.max_contiguous(tl.arange(0, 2 * ROWS) + place.step * 0, 1), 1)
    block, lane = blocks(place, thread // 32).to(tl.int64), thread % 32
    masks_ptr, starts_ptr = masks_ptr + lane + block * 64, starts_ptr + block * 2
    upper = _run(codes_ptr, word(tl.load(masks_ptr)), tl.load(starts_ptr), WORDS // 2)
    lower = _run(codes_ptr, word(tl.load(masks_ptr + 32)), tl.load(starts_ptr + 1), WORDS // 2)

    # The gathers depend on the masks, so the next block is asked for a step ahead.
    begin, end = word(tl.load(starts_ptr + 2)), word(tl.load(starts_ptr + 4))
    prefetch(codes_ptr + (begin + ((end - begin) * word(lane) >> 5)).to(tl.int64) * (WORDS // 2))
    prefetch(masks_ptr + 64 + lane)

    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        tile = tl.join(stack_four(upper, i, WORDS), stack_four(lower, i, WORDS))
        tile = tl.permute(tl.reshape(tile, ROWS // 16, 8, 4, 4, 2), 0, 4, 1, 2, 3)
        words += (tl.reshape(tile, ROWS, 4, 4),)
    return words


@triton.jit
def stack_four(items: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Four items of a tuple, stacked along two new last axes."""
    even = tl.join(items[FIRST], items[FIRST + 2 * STRIDE])
    return tl.join(even, tl.join(items[FIRST + STRIDE], items[FIRST + 3 * STRIDE]))
