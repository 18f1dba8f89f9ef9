"""Block-norm pruning in torch, which is the specification. It works a bounded tile at a time."""

import math

import torch

from weightpress.bits import INTEGERS, as_integers, cdiv, tile_size, tiles

Block = tuple[int, int]


def block_mask(
    data: torch.Tensor, block: Block, count: int, zeros: int, square: bool
) -> torch.Tensor:
    """The mask of `zeros` elements in each of the `count` lowest blocks. Neither is 0."""
    if block == (1, 1):
        return _spare(data, count, square).view(torch.int8)
    spared = _spare(_scores(data, block, square), count, False)
    return _thin(data, spared, block, zeros, square)


def _nan_key(dtype: torch.dtype) -> int:
    return int(torch.tensor(math.inf, dtype=dtype).view(INTEGERS[dtype.itemsize])) + 1


def _keys(x: torch.Tensor, square: bool) -> torch.Tensor:
    """Integers in the order of the sizes of `x`, with all NaNs equal and last."""
    bits = as_integers(x * x if square else x)
    return (bits & torch.iinfo(bits.dtype).max).clamp_(max=_nan_key(x.dtype))


def _scores(data: torch.Tensor, block: Block, square: bool) -> torch.Tensor:
    """Each block's mean size, added up one element at a time in row-major order."""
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


def _limit(scores: torch.Tensor, count: int, square: bool) -> tuple[int, int]:
    """The `count`-th lowest key, and how many of the `count` equal it.

    A sort would need 8 bytes of indices for each score, so this counts 16 bits at a time.
    """
    top, limit = 8 * scores.element_size() - 16, 0
    for shift in range(top, -1, -16):
        counts = scores.new_zeros(1 << 16, dtype=torch.int64)
        for tile in tiles(scores):
            keys = _keys(scores[tile], square).flatten()
            if shift < top:
                keys = keys[keys >> (shift + 16) == limit] >> shift & 0xFFFF
            elif shift:
                keys >>= shift
            counts += torch.bincount(keys, minlength=1 << 16)
        digit = int((counts.cumsum(0) < count).sum())
        count -= int(counts[:digit].sum())
        limit = limit << 16 | digit
    return limit, count


def _spare(scores: torch.Tensor, count: int, square: bool) -> torch.Tensor:
    """False for the `count` lowest scores, ties to the lower index."""
    spared = scores.new_empty(scores.shape, dtype=torch.bool)
    limit, ties = _limit(scores, count, square)
    for tile in tiles(scores):
        keys = _keys(scores[tile], square)
        spared[tile] = keys >= limit
        if ties:
            rows, cols = (keys == limit).nonzero()[:ties].unbind(1)
            spared[tile][rows, cols] = False
            ties -= len(rows)
    return spared


def _thin(
    data: torch.Tensor, spared: torch.Tensor, block: Block, zeros: int, square: bool
) -> torch.Tensor:
    """The mask that drops the `zeros` smallest elements of each block that is not spared."""
    h, w = block
    mask = data.new_empty(data.shape, dtype=torch.int8)
    most = max(tile_size(data.device) // (h * w), 1)
    height = max(most // spared.shape[1], 1)
    for n in range(0, spared.shape[0], height):
        for k in range(0, spared.shape[1], most):
            area = slice(n * h, (n + height) * h), slice(k * w, (k + most) * w)
            whole = spared[n : n + height, k : k + most]
            mask[area] = _thin_tile(data[area], whole, block, zeros, square)
    return mask


def _thin_tile(
    tile: torch.Tensor, spared: torch.Tensor, block: Block, zeros: int, square: bool
) -> torch.Tensor:
    (N, K), (down, across), (h, w) = tile.shape, spared.shape, block
    keep = spared[:, :, None].repeat(1, 1, h * w)
    if zeros < h * w:
        padding = _nan_key(tile.dtype)
        keys = as_integers(tile).new_full((down * h, across * w), padding)
        keys[:N, :K] = _keys(tile, square)
        chosen = keys.view(down, h, across, w).transpose(1, 2)[~spared].flatten(1)
        largest = chosen.argsort(dim=1, stable=True)[:, zeros:]
        keep[~spared] = torch.zeros_like(chosen, dtype=torch.bool).scatter_(1, largest, True)
    keep = keep.view(down, across, h, w).transpose(1, 2)
    return keep.reshape(down * h, across * w)[:N, :K]
