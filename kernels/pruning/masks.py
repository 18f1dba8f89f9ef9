"""Writes the mask that drops the `zeros` smallest elements of each selected block.

A program takes BLOCKS consecutive blocks, CHUNK elements of each at a time. It finds each block's
threshold, the highest key to drop, by a binary search over the key's bits from the top. Keys below
the threshold are dropped, and so are the first `quota` keys that equal it.

The first CHUNK keys of a block stay in registers. A larger block reads the rest again for each bit.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import Matrix, entry, locate
from weightpress.kernels.pruning.keys import order_key
from weightpress.kernels.pruning.scores import BlockGrid


@triton.jit
def _locate_chunk(
    grid: BlockGrid,
    first: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Block, row, column and bounds mask for CHUNK elements of each block, from `first` on."""
    lane = tl.arange(0, BLOCKS * CHUNK)
    block = tl.program_id(0).to(first.dtype) * BLOCKS + lane // CHUNK
    element = first + lane % CHUNK
    block_row, block_column = locate(block, grid.per_row)
    row, k = block_row * H + element // W, block_column * W + element % W
    inside = (block < grid.total) & (element < H * W) & (row < grid.N) & (k < grid.K)
    return block, row, k, inside


@triton.jit
def _load_keys(
    data: Matrix,
    grid: BlockGrid,
    first: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    SQUARE: tl.constexpr,
    BLOCKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """[BLOCKS, CHUNK]: the keys from element `first` on. Padding has the key of NaN."""
    _, row, k, inside = _locate_chunk(grid, first, H, W, BLOCKS, CHUNK)
    key = order_key(tl.load(entry(data, row, k), inside, 0.0), SQUARE)
    DTYPE: tl.constexpr = data.ptr.dtype.element_ty
    NAN: tl.constexpr = (1 << (DTYPE.primitive_bitwidth - 1)) - (1 << DTYPE.fp_mantissa_width) + 1
    return tl.reshape(tl.where(inside, key, NAN), BLOCKS, CHUNK)


@triton.jit(do_not_specialize=["zeros"])
def mask_blocks(
    data: Matrix,
    keep_block_ptr: tl.tensor,  # 1 for each block that stays whole; None if all blocks are selected
    mask_ptr: tl.tensor,
    grid: BlockGrid,
    zeros: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    ZERO_ALL: tl.constexpr,  # `zeros` is H * W, so the data does not matter
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    start = tl.zeros((), INDEX)
    if not ZERO_ALL:
        head = _load_keys(data, grid, start, H, W, SQUARE, BLOCKS, CHUNK)
        threshold = tl.zeros((BLOCKS,), head.dtype)
        quota = tl.zeros((BLOCKS,), INDEX) + zeros
        bit = tl.full((), 1 << (data.ptr.dtype.element_ty.primitive_bitwidth - 2), head.dtype)
        while bit > 0:
            trial = threshold | bit
            below = tl.sum((head < trial[:, None]).to(INDEX), 1)
            if H * W > CHUNK:
                rest = start + CHUNK
                while rest < H * W:
                    tail = _load_keys(data, grid, rest, H, W, SQUARE, BLOCKS, CHUNK)
                    below += tl.sum((tail < trial[:, None]).to(INDEX), 1)
                    rest += CHUNK
            threshold = tl.where(below < zeros, trial, threshold)
            quota = tl.where(below < zeros, zeros - below, quota)
            bit >>= 1
    while start < H * W:
        block, row, k, inside = _locate_chunk(grid, start, H, W, BLOCKS, CHUNK)
        if ZERO_ALL:
            keep = tl.zeros((BLOCKS * CHUNK,), tl.int8)
        else:
            if H * W > CHUNK:
                key = _load_keys(data, grid, start, H, W, SQUARE, BLOCKS, CHUNK)
            else:
                key = head
            tied = (key == threshold[:, None]).to(INDEX)
            excess = (tied != 0) & (tl.cumsum(tied, 1) > quota[:, None])
            keep = tl.reshape(((key > threshold[:, None]) | excess).to(tl.int8), BLOCKS * CHUNK)
            quota -= tl.sum(tied, 1)
        if keep_block_ptr is not None:
            keep |= tl.load(keep_block_ptr + block, inside, 0)
        tl.store(mask_ptr + row * grid.K + k, keep, inside)
        start += CHUNK
