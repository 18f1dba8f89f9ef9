"""The storage "bitmask": only nonzero weights are kept, and two aligned loads reach any vector.

A *run* is one half of a block, 8 rows by 128 columns, in which lane 4 g + t owns four vectors j. A
*chunk* is four marked weights, stored as one word for each byte plane.

    masks   int32 [runs, 32]        a word for each lane. Bit 4 e + j marks weight e = 2 p + h of
                                    vector j
    codes   int32 [chunks, planes]  the marked weights, ordered by run, j, lane and e
    starts  int64 [runs]            the run's first chunk in the low 32 bits. Above them, a byte
                                    for each j: its first chunk, counted from the run's

Where a vector would reach into a third chunk, the previous lane's vector marks some of its zeros as
padding, so that the vector starts a chunk instead.
"""

import torch

from weightpress.bits import cdiv
from weightpress.errors import InputError

_LOOK_AHEAD = 2  # the kernel reads this many chunks and runs past the end, and one start more


def _runs(dense: torch.Tensor) -> torch.Tensor:
    """View a padded matrix as [row block, K tile, half, j, g, t, p, h]."""
    return dense.view(len(dense) // 16, 2, 8, -1, 4, 4, 4, 2).permute(0, 3, 1, 4, 2, 6, 5, 7)


def _shifts(device: torch.device) -> torch.Tensor:
    """[j, 1, e]: the position of each weight's bit in a mask word."""
    return torch.arange(32, dtype=torch.int32, device=device).view(8, 1, 4).permute(2, 1, 0)


def _slots(kept: torch.Tensor) -> torch.Tensor:
    """[4 * runs, 256 + 3]: for each j of each run, the marks, then padding to a whole chunk."""
    kept = kept.reshape(-1, 256)
    spare = -kept.sum(1, keepdim=True) % 4
    return torch.cat([kept, torch.arange(3, device=kept.device) < spare], 1)


def compact(dense: torch.Tensor, k_tiles: int) -> tuple[torch.Tensor, ...]:
    """Compress a matrix of integers to (codes, masks, starts)."""
    padded = dense.new_zeros(cdiv(len(dense), 16) * 16, 128 * k_tiles)
    padded[: len(dense), : dense.shape[1]] = dense
    weights = _runs(padded).reshape(-1, 4, 32, 8)
    counts = weights.count_nonzero(3)
    used, extra = torch.zeros_like(counts[:, :, 0]), torch.zeros_like(counts)
    for lane in range(1, 32):
        used = (used + counts[:, :, lane - 1]) % 4
        extra[:, :, lane - 1] = torch.where(used + counts[:, :, lane] > 8, 4 - used, 0)
        used += extra[:, :, lane - 1]
    kept = (weights != 0) | ((weights == 0).cumsum(3, dtype=torch.int8) <= extra[..., None])

    slots = _slots(kept)
    stream = torch.nn.functional.pad(weights.view(-1, 256), (0, 3))[slots]
    planes = dense.element_size()
    codes = stream.new_empty((len(stream) // 4, planes), dtype=torch.int32)
    if len(codes):
        by_plane = stream.view(torch.uint8).view(-1, 4, planes).mT
        codes.view(torch.uint8).view(-1, planes, 4).copy_(by_plane)
    chunks = slots.sum(1) // 4
    firsts = (chunks.cumsum(0) - chunks).view(-1, 4)
    offsets = (firsts - firsts[:, :1]) << torch.arange(32, 64, 8, device=dense.device)
    masks = (kept.int() << _shifts(dense.device)).sum((1, 3), dtype=torch.int32)
    return codes, masks, firsts[:, 0] + offsets.sum(1)


def join(slabs: list[tuple[torch.Tensor, ...]]) -> dict[str, torch.Tensor]:
    """Concatenate what `compact` gave for slabs of whole row blocks, and pad for look-ahead."""
    starts, total = [], 0
    for codes, _, relative in slabs:
        starts.append(relative + total)
        total += len(codes)
    if total + _LOOK_AHEAD >= 2**32:
        raise InputError(f"a sparse weight may hold at most 2**34 nonzeros, got about {4 * total}")
    codes, masks, _ = slabs[0]
    return {
        "codes": torch.cat([*(s[0] for s in slabs), codes.new_zeros(_LOOK_AHEAD, codes.shape[1])]),
        "masks": torch.cat([*(s[1] for s in slabs), masks.new_zeros(_LOOK_AHEAD, 32)]),
        "starts": torch.cat([*starts, starts[0].new_full((_LOOK_AHEAD + 1,), total)]),
    }


def expand(
    parts: dict[str, torch.Tensor], row_blocks: slice, k_tiles: int, dtype: torch.dtype
) -> torch.Tensor:
    """Decompress some row blocks to a padded matrix of integers of `dtype`."""
    first, last = 2 * k_tiles * row_blocks.start, 2 * k_tiles * row_blocks.stop
    kept = (parts["masks"][first:last, None, :, None] >> _shifts(parts["masks"].device)) & 1
    start, stop = (int(parts["starts"][run]) & 0xFFFFFFFF for run in (first, last))
    slots = _slots(kept.bool())
    weights = slots.new_zeros(slots.shape, dtype=dtype)
    if stop > start:
        planes = parts["codes"][start:stop].view(torch.uint8).view(-1, dtype.itemsize, 4)
        weights.masked_scatter_(slots, planes.mT.reshape(-1).view(dtype))
    dense = weights.new_empty(16 * (row_blocks.stop - row_blocks.start), 128 * k_tiles)
    _runs(dense).copy_(weights[:, :256].reshape(_runs(dense).shape))
    return dense
