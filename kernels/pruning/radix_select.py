"""Selects the `count` lowest scores with a radix select: no sort, and no read back to the host.

The *threshold*, the highest key to prune, is found RADIX_BITS at a time from the top. For each
digit, `count_digits` builds a histogram of the keys that match the digits so far, and `pick_digit`
finds the bin that holds the `count`-th key. Each such pass has one row of int64:

    [0]     the digits found so far
    [1]     how many keys are known to lie below them
    [2:]    the histogram of the next digit

Among keys that equal the threshold, the lowest indices are pruned. `count_ties` counts them in each
tile of TILE scores, a scan adds up the counts, and `mark_kept` writes the result.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config
from weightpress.bits import cdiv
from weightpress.kernels.codecs.vectors import as_matrices, flat_pointers
from weightpress.kernels.common.addressing import Matrix
from weightpress.kernels.common.launch import index_type, launch
from weightpress.kernels.common.scan import exclusive_sum
from weightpress.kernels.pruning.keys import order_key

# Each program of `count_digits` takes several tiles, because all contend for the same atomics.
_TILES = 8


@triton.jit
def _score_keys(
    scores: Matrix,
    tile: tl.tensor,
    total: tl.tensor,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The row-major indices and the keys of one tile of scores."""
    index = tile.to(INDEX) * TILE + tl.arange(0, TILE)
    return index, order_key(tl.load(flat_pointers(scores, index), index < total, 0.0), SQUARE)


@triton.jit(do_not_specialize=["shift"])
def count_digits(
    scores: Matrix,
    total: tl.tensor,
    pass_ptr: tl.tensor,
    shift: tl.tensor,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    RADIX_BITS: tl.constexpr,
) -> None:
    """Add to this pass's histogram of the digit at bit `shift`."""
    BINS: tl.constexpr = 1 << RADIX_BITS
    prefix = tl.load(pass_ptr)
    counts = tl.zeros((BINS,), tl.int32)
    tile = tl.program_id(0).to(INDEX) * TILES
    end = tl.minimum(tile + TILES, tl.cdiv(total, TILE))
    while tile < end:
        index, key = _score_keys(scores, tile, total, SQUARE, INDEX, TILE)
        key >>= shift
        matches = (index < total) & (key >> RADIX_BITS == prefix.to(key.dtype))
        counts += tl.histogram((key & (BINS - 1)).to(tl.int32), BINS, matches)
        tile += 1
    tl.atomic_add(pass_ptr + 2 + tl.arange(0, BINS), counts.to(tl.int64), counts > 0, "relaxed")


@triton.jit(do_not_specialize=["count"])
def pick_digit(
    pass_ptr: tl.tensor, next_ptr: tl.tensor, count: tl.tensor, RADIX_BITS: tl.constexpr
) -> None:
    """Append the chosen digit, and start the next pass's row. A single program runs."""
    counts = tl.load(pass_ptr + 2 + tl.arange(0, 1 << RADIX_BITS))
    below = tl.load(pass_ptr + 1)
    too_low = below + tl.cumsum(counts, 0) < count
    tl.store(next_ptr, (tl.load(pass_ptr) << RADIX_BITS) + tl.sum(too_low.to(tl.int32), 0))
    tl.store(next_ptr + 1, below + tl.sum(tl.where(too_low, counts, 0), 0))


@triton.jit
def count_ties(
    scores: Matrix,
    total: tl.tensor,
    result_ptr: tl.tensor,
    ties_ptr: tl.tensor,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Count each tile's keys that equal the threshold. `result_ptr` is the last pass's row."""
    index, key = _score_keys(scores, tl.program_id(0), total, SQUARE, INDEX, TILE)
    tied = (index < total) & (key == tl.load(result_ptr).to(key.dtype))
    tl.store(ties_ptr + tl.program_id(0), tl.sum(tied.to(tl.int32), 0))


@triton.jit(do_not_specialize=["count"])
def mark_kept(
    scores: Matrix,
    total: tl.tensor,
    result_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    count: tl.tensor,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write 1 for each score that is kept. `starts_ptr` has the ties before each tile."""
    index, key = _score_keys(scores, tl.program_id(0), total, SQUARE, INDEX, TILE)
    threshold = tl.load(result_ptr).to(key.dtype)
    # `quota` ties are left to prune before this tile, and `beyond` after it. At most one tile has
    # both pruned and kept ties, so only that tile needs a prefix sum.
    quota = count - tl.load(result_ptr + 1) - tl.load(starts_ptr + tl.program_id(0))
    beyond = count - tl.load(result_ptr + 1) - tl.load(starts_ptr + tl.program_id(0) + 1)
    if (quota > 0) & (beyond < 0):
        tied = key == threshold
        keep = (key > threshold) | (tied & (tl.cumsum(tied.to(tl.int32), 0) > quota.to(tl.int32)))
    else:
        keep = key > threshold - (quota <= 0).to(key.dtype)
    tl.store(keep_ptr + index, keep.to(tl.int8), index < total)


def keep_highest(scores: torch.Tensor, count: int, square: bool, config: Config) -> torch.Tensor:
    """int8, shaped like `scores`: 0 for the `count` lowest, and 1 for the rest."""
    total, bits = scores.numel(), config["RADIX_BITS"]
    (matrix,) = as_matrices(1, scores)
    tiles = cdiv(total, config["TILE"])
    options = {"SQUARE": square, "INDEX": index_type(total, [scores]), "TILE": config["TILE"]}
    options["num_warps"] = config["num_warps"]

    shifts = range(0, 8 * scores.element_size() - 1, bits)[::-1]
    passes = scores.new_zeros((len(shifts) + 1, 2 + (1 << bits)), dtype=torch.int64).unbind()
    for i, shift in enumerate(shifts):
        args = (matrix, total, passes[i], shift)
        launch(count_digits, cdiv(tiles, _TILES), args, TILES=_TILES, RADIX_BITS=bits, **options)
        launch(pick_digit, 1, (passes[i], passes[i + 1], count), RADIX_BITS=bits, num_warps=1)

    ties = scores.new_empty(tiles, dtype=torch.int32)
    launch(count_ties, tiles, (matrix, total, passes[-1], ties), **options)
    keep = scores.new_empty(scores.shape, dtype=torch.int8)
    starts = exclusive_sum(ties)
    launch(mark_kept, tiles, (matrix, total, passes[-1], starts, keep, count), **options)
    return keep


KERNELS = (count_digits, pick_digit, count_ties, mark_kept)
