"""The reference of block-norm pruning in torch, which is its specification.

It scores the blocks, selects the lowest, and masks the smallest elements within them. Each step
works a tile at a time, which bounds its temporary memory.
"""

import math

import torch

from weightpress.bits import INTEGERS, as_integers, cdiv, tile_size, tiles

Block = tuple[int, int]


def block_mask(
    data: torch.Tensor, block: Block, count: int, zeros: int, square: bool
) -> torch.Tensor:
    """The int8 mask that drops `zeros` elements in each of the `count` lowest-scoring blocks.

    `count` and `zeros` are at least 1. `square` selects the L2 norm over L1.
    """
    if block == (1, 1):
        return _keep_highest(data, count, square).view(torch.int8)
    keep_block = _keep_highest(_scores(data, block, square), count, False)
    return _mask_blocks(data, keep_block, block, zeros, square)


def _nan_key(dtype: torch.dtype) -> int:
    return int(torch.tensor(math.inf, dtype=dtype).view(INTEGERS[dtype.itemsize])) + 1


def _keys(x: torch.Tensor, square: bool) -> torch.Tensor:
    """Integers that order like `abs(x)`, or like `x * x`. All NaNs are equal and come last."""
    bits = as_integers(x * x if square else x)
    return (bits & torch.iinfo(bits.dtype).max).clamp_(max=_nan_key(x.dtype))


def _scores(data: torch.Tensor, block: Block, square: bool) -> torch.Tensor:
    """Each block's mean `abs(x)` or `x * x`, added one element at a time in row-major order."""
    (N, K), (h, w) = data.shape, block
    scores = data.new_empty(cdiv(N, h), cdiv(K, w))
    wide = torch.promote_types(data.dtype, torch.float32)
    for rows, cols in tiles(scores):
        part = data[rows.start * h : rows.stop * h, cols.start * w : cols.stop * w]
        total = torch.zeros_like(scores[rows, cols], dtype=wide)
        for i in range(min(h, part.shape[0])):
            for j in range(min(w, part.shape[1])):
                x = part[i::h, j::w]
                total[: x.shape[0], : x.shape[1]].add_(x * x if square else x.abs())
        heights = torch.arange(part.shape[0], 0, -h, device=data.device).clamp_(max=h)
        widths = torch.arange(part.shape[1], 0, -w, device=data.device).clamp_(max=w)
        scores[rows, cols] = total / torch.outer(heights, widths).to(wide)
    return scores


def _threshold(scores: torch.Tensor, count: int, square: bool) -> tuple[int, int]:
    """The `count`-th lowest key, and how many of the `count` lowest keys equal it.

    This is a radix select, 16 bits at a time. A sort would need 8 bytes of indices for each score.
    """
    top, threshold = 8 * scores.element_size() - 16, 0
    for shift in range(top, -1, -16):
        counts = scores.new_zeros(1 << 16, dtype=torch.int64)
        for tile in tiles(scores):
            keys = _keys(scores[tile], square).flatten()
            if shift < top:
                keys = keys[keys >> (shift + 16) == threshold] >> shift & 0xFFFF
            elif shift:
                keys >>= shift
            counts += torch.bincount(keys, minlength=1 << 16)
        digit = int((counts.cumsum(0) < count).sum())
        count -= int(counts[:digit].sum())
        threshold = threshold << 16 | digit
    return threshold, count


def _keep_highest(scores: torch.Tensor, count: int, square: bool) -> torch.Tensor:
    """False for the `count` lowest scores. Among equal scores, the lower index is pruned first."""
    keep_block = scores.new_empty(scores.shape, dtype=torch.bool)
    threshold, ties = _threshold(scores, count, square)
    for tile in tiles(scores):
        keys = _keys(scores[tile], square)
        keep_block[tile] = keys >= threshold
        if ties:
            rows, cols = (keys == threshold).nonzero()[:ties].unbind(1)
            keep_block[tile][rows, cols] = False
            ties -= len(rows)
    return keep_block


def _mask_blocks(
    data: torch.Tensor, keep_block: torch.Tensor, block: Block, zeros: int, square: bool
) -> torch.Tensor:
    """The mask that drops the `zeros` smallest elements of each block not in `keep_block`."""
    h, w = block
    mask = data.new_empty(data.shape, dtype=torch.int8)
    per_tile = max(tile_size(data.device) // (h * w), 1)
    height = max(per_tile // keep_block.shape[1], 1)
    for n in range(0, keep_block.shape[0], height):
        for k in range(0, keep_block.shape[1], per_tile):
            area = slice(n * h, (n + height) * h), slice(k * w, (k + per_tile) * w)
            whole = keep_block[n : n + height, k : k + per_tile]
            mask[area] = _mask_tile(data[area], whole, block, zeros, square)
    return mask


def _mask_tile(
    tile: torch.Tensor, keep_block: torch.Tensor, block: Block, zeros: int, square: bool
) -> torch.Tensor:
    """`_mask_blocks` for one tile of whole blocks. Edge blocks are padded with NaN keys."""
    (N, K), (rows, cols), (h, w) = tile.shape, keep_block.shape, block
    keep = keep_block[:, :, None].repeat(1, 1, h * w)
    if zeros < h * w:
        padding = _nan_key(tile.dtype)
        keys = as_integers(tile).new_full((rows * h, cols * w), padding)
        keys[:N, :K] = _keys(tile, square)
        chosen = keys.view(rows, h, cols, w).transpose(1, 2)[~keep_block].flatten(1)
        largest = chosen.argsort(dim=1, stable=True)[:, zeros:]
        keep[~keep_block] = torch.zeros_like(chosen, dtype=torch.bool).scatter_(1, largest, True)
    keep = keep.view(rows, cols, h, w).transpose(1, 2)
    return keep.reshape(rows * h, cols * w)[:N, :K]
