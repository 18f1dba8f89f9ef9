"""Scores each block of H by W elements by its mean `abs(x)`, or its mean `x * x` if SQUARE.

A program takes BLOCKS consecutive blocks. The order of the additions decides a score's bits, so a
single thread adds up each block, in row-major order as the reference does.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import Matrix, block_indices, entry, locate
from weightpress.kernels.common.numerics import round_to, widen
from weightpress.kernels.pruning.keys import to_dtype


class BlockGrid(NamedTuple):
    """An [N, K] matrix cut into blocks, as one kernel argument."""

    N: Any
    K: Any
    per_row: Any  # blocks along K
    total: Any  # blocks in all


@triton.jit
def _norm(x: tl.tensor, SQUARE: tl.constexpr) -> tl.tensor:
    """`abs(x)`, or `x * x` rounded to x's dtype, widened to the type of the sums."""
    if x.dtype == tl.float64:
        norm = x * x if SQUARE else tl.abs(x)
    else:
        wide = widen(x)
        norm = round_to(wide * wide, x.dtype) if SQUARE else tl.abs(wide)
    return norm


@triton.jit
def score_blocks(
    data: Matrix,
    scores_ptr: tl.tensor,
    grid: BlockGrid,
    H: tl.constexpr,
    W: tl.constexpr,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = scores_ptr.dtype.element_ty
    SUM: tl.constexpr = tl.float64 if tl.float64 == DTYPE else tl.float32
    UNROLL: tl.constexpr = min(W & -W, 4)
    block = block_indices(tl.program_id(0), BLOCKS, INDEX)
    inside = block < grid.total
    block_row, block_column = locate(block, grid.per_row)
    n0, k0 = block_row * H, block_column * W
    height, width = tl.minimum(grid.N - n0, H), tl.minimum(grid.K - k0, W)
    total = tl.zeros((BLOCKS,), SUM)
    element = tl.zeros((), INDEX)
    while element < H * W:
        for step in tl.static_range(UNROLL):
            i, j = element // W, element % W + step
            x = tl.load(entry(data, n0 + i, k0 + j), inside & (i < height) & (j < width), 0.0)
            total += _norm(x, SQUARE)
        element += UNROLL
    count = (height * width).to(SUM)
    mean = total / count if tl.float64 == SUM else tl.math.div_rn(total, count)
    tl.store(scores_ptr + block, to_dtype(mean, DTYPE), inside)
