"""How each storage of the compute layouts gives a program its words of codes.

A weight is cut into *blocks* of a 16-row *fragment* by a 128-column *step*. A warp takes a block,
and lane `4 g + t` its rows g and g + 8, the two *halves*. A fetch returns words [lanes, j, half].
Word j holds the *octet* of columns `32 j + 8 p + 2 t + h`, for p < 4 and h < 2. That is what the
lane needs to feed a tensor core, so no weight changes threads. Every load has the lanes as its
first axis, because the compiler then deals them out to threads in just that way. STAGES is the
depth of the loop's pipeline, or 0 outside a loop.

With 4-bit codes that is one word. Wider codes are split into *planes* of one byte, lowest first,
and each plane into two *quads*: weight (p, h) is byte `2 (p % 2) + h` of quad `p // 2`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import count_from
from weightpress.kernels.common.words import add_byte, advance, high_half, permute, prefetch, word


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
def lanes_of(place: Place, ROWS: tl.constexpr) -> tl.tensor:
    """The lanes of a program, one to a thread."""
    return count_from(place.step * 0, 2 * ROWS)


@triton.jit
def plain(
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """A block is [word of an octet, half, lane, j]."""
    lane = tl.arange(0, 2 * ROWS)[:, None]
    codes_ptr += lane % 32 * 4 + tl.arange(0, 4)[None, :]
    codes_ptr += blocks(place, lane // 32).to(tl.int64) * (256 * WORDS)
    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        upper, lower = tl.load(codes_ptr + 256 * i), tl.load(codes_ptr + (256 * i + 128))
        words += (word(tl.join(upper, lower)),)
    return words


@triton.jit
def two_of_four(
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Lanes t and t ^ 1 share each four, and so the word that holds the values of two fours.

    A lane's two mask bits alone say which of them it takes: in the first half of a four a lone
    weight is the first value, and in the second half the second.
    """
    lane, j = lanes_of(place, ROWS), tl.arange(0, 4)[None, :]
    masks_ptr += lane % 32 + blocks(place, lane // 32).to(tl.int64) * 64
    table = tl.where(lane % 2 == 0, 0x10044044, 0x10144144)[:, None]
    selectors: tl.tuple = ()
    for half in tl.static_range(2):
        mask = word(tl.load(masks_ptr + 32 * half))[:, None]
        bits = (mask >> word(j // 2 * 16 + j % 2 * 2)) & 0x3333
        selectors += (permute(table, 0, bits) + 0x22002200,)

    couple = tl.arange(0, ROWS)[:, None]
    codes_ptr += couple % 16 * 4 + j
    codes_ptr += blocks(place, couple // 16).to(tl.int64) * (128 * WORDS)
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
def two_nibbles_of_four(
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """As `two_of_four`. A word's low half has the first values of four fours, and its high half
    the second ones. So a lane that has both weights of a four finds them in place.
    """
    lane, j = lanes_of(place, ROWS), tl.arange(0, 4)[None, :]
    masks_ptr += lane % 32 + blocks(place, lane // 32).to(tl.int64) * 64
    couple = tl.arange(0, ROWS)[:, None]
    codes_ptr += couple % 16 * 4 + j + blocks(place, couple // 16).to(tl.int64) * 128
    near = tl.where(lane % 2 == 0, 0x1010, 0x3232)[:, None]  # the half that a lone weight is in
    both: tl.tuple = ()
    for half in tl.static_range(2):
        kept = ((word(tl.load(masks_ptr + 32 * half))[:, None] >> word(j)) & 0x11111111) * 15
        values = word(tl.load(codes_ptr + 64 * half))
        values = tl.reshape(tl.broadcast_to(values[:, None, :], ROWS, 2, 4), 2 * ROWS, 4)
        in_place = permute(kept, 0, near)
        both += ((values & in_place | permute(values, 0, near) & (in_place ^ 0xFFFFFFFF)) & kept,)
    return (tl.join(both[0], both[1]),)


@triton.jit
def lossless(
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """See `layouts/tensor_core/lossless.py`. Outliers come out as their base."""
    words = plain(codes_ptr, None, None, place, ROWS, 2, STAGES)
    nibbles = plain(masks_ptr, None, None, place, ROWS, 1, STAGES)[0]
    lane = tl.arange(0, 2 * ROWS)[:, None]
    four = tl.load(starts_ptr + lane // 4 % 4 + blocks(place, lane // 32).to(tl.int64) * 4)
    upper = lane // 16 % 2 * 0x1111
    base = tl.join(permute(four, 0, upper), permute(four, 0, upper + 0x2222))
    for q in tl.static_range(2):
        words += (((nibbles >> 4 * q) & 0x07070707) + base | (nibbles << 4 - 4 * q) & 0x80808080,)
    return words


@triton.jit
def _chunk(codes_ptr: tl.tensor, chunk: tl.tensor, NEXT: tl.constexpr, PLANES: tl.constexpr) -> Any:
    """A word for each plane of a chunk, or of the one after it."""
    codes_ptr = advance(codes_ptr, chunk, 4 * PLANES)
    if PLANES == 1:
        planes: tl.tuple = (tl.load(codes_ptr + NEXT),)
    else:
        wide_ptr = codes_ptr.to(tl.pointer_type(tl.uint64))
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
        chunk = add_byte(word(start), chunks, j)
        first, second = _chunk(codes_ptr, chunk, 0, PLANES), _chunk(codes_ptr, chunk, 1, PLANES)
        selectors = sums[j] * 16 + add_byte(0, skips, j) * 0x11111111
        even, odd = mask << (7 - j), mask << (3 - j)
        kept = (permute(even, odd, 0xD9C8, 0xFFFFFFFF), permute(even, odd, 0xFBEA, 0xFFFFFFFF))
        for plane in tl.static_range(PLANES):
            quads += (permute(first[plane], second[plane], selectors) & kept[0],)
            quads += (permute(first[plane], second[plane], high_half(selectors)) & kept[1],)
    return quads


@triton.jit
def bitmask(
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    place: Place,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """See `layouts/tensor_core/bitmask.py`. Each thread reads one element."""
    thread = lanes_of(place, ROWS)
    block, lane = blocks(place, thread // 32).to(tl.int64), thread % 32
    masks_ptr, starts_ptr = masks_ptr + lane + block * 64, starts_ptr + block * 2
    upper = _run(codes_ptr, word(tl.load(masks_ptr)), tl.load(starts_ptr), WORDS // 2)
    lower = _run(codes_ptr, word(tl.load(masks_ptr + 32)), tl.load(starts_ptr + 1), WORDS // 2)

    # The gathers depend on the masks, which the compiler therefore never loads ahead of time.
    if STAGES > 1:
        ahead = tl.minimum(STAGES + 1, place.steps - 1 - place.step)
        prefetch(masks_ptr + lane + 64 * ahead, True)
        prefetch(starts_ptr + 2 * ahead, True)
    elif STAGES == 1:
        begin, end = word(tl.load(starts_ptr + 2)), word(tl.load(starts_ptr + 4))
        chunk = begin + ((end - begin) * word(lane) >> 5)
        prefetch(codes_ptr + chunk.to(tl.int64) * (WORDS // 2), False)
        prefetch(masks_ptr + 64 + lane, False)

    words: tl.tuple = ()
    for i in tl.static_range(WORDS):
        tile = tl.join(stack_four(upper, i, WORDS), stack_four(lower, i, WORDS))
        words += (tl.reshape(tile, 2 * ROWS, 4, 2),)
    return words


@triton.jit
def stack_four(items: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Four items of a tuple, stacked along two new last axes."""
    even = tl.join(items[FIRST], items[FIRST + 2 * STRIDE])
    return tl.join(even, tl.join(items[FIRST + STRIDE], items[FIRST + 3 * STRIDE]))
