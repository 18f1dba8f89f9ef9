"""The storage "bitmask", in torch: only the nonzeros, each octet within two aligned loads.

A *run* is 8 rows of a block, which one warp decodes: lane `4 * row + t` owns four octets j.

masks   int32 [runs, 32]       for each lane; weight e = 2 p + h of octet j is bit 4 e + j
codes   int32 [chunks, planes] a *chunk* is four marked weights, a word for each of their bytes
starts  int64 [runs]           the run's first chunk, and above it a byte for each j: its first
                               chunk, counted from there

Weights are ordered by run, j, lane and e. Where an octet would reach into a third chunk, the one
before it marks some of its zeros, so that it starts a chunk instead.
"""

import torch

from weightpress.bits import cdiv
from weightpress.errors import InputError

_LOOK_AHEAD = 2  # a kernel reads this many chunks and runs past the end, and one start more


def _runs(dense: torch.Tensor) -> torch.Tensor:
    """A view of a padded matrix as [fragment, step, half, j, row, t, p, h]."""
    return dense.view(len(dense) // 16, 2, 8, -1, 4, 4, 4, 2).permute(0, 3, 1, 4, 2, 6, 5, 7)


def _shifts(device: torch.device) -> torch.Tensor:
    """[j, 1, e]."""
    return torch.arange(32, dtype=torch.int32, device=device).view(8, 1, 4).permute(2, 1, 0)


def _slots(kept: torch.Tensor) -> torch.Tensor:
    """[4 * runs, 256 + 3]: which weights take room, and how much more fills the last chunk."""
    kept = kept.reshape(-1, 256)
    spare = -kept.sum(1, keepdim=True) % 4
    return torch.cat([kept, torch.arange(3, device=kept.device) < spare], 1)


def compact(dense: torch.Tensor, steps: int) -> tuple[torch.Tensor, ...]:
    """The codes, masks and starts of a matrix of integers."""
    padded = dense.new_zeros(cdiv(len(dense), 16) * 16, 128 * steps)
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
        codes.view(torch.uint8).view(-1, planes, 4).mT.copy_(
            stream.view(torch.uint8).view(-1, 4, planes)
        )
    chunks = slots.sum(1) // 4
    firsts = (chunks.cumsum(0) - chunks).view(-1, 4)
    offsets = (firsts - firsts[:, :1]) << torch.arange(32, 64, 8, device=dense.device)
    masks = (kept.int() << _shifts(dense.device)).sum((1, 3), dtype=torch.int32)
    return codes, masks, firsts[:, 0] + offsets.sum(1)


def join(slabs: list[tuple[torch.Tensor, ...]]) -> dict[str, torch.Tensor]:
    """The tensors of a layout, from those of its slabs of whole fragments."""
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
    parts: dict[str, torch.Tensor], fragments: slice, steps: int, dtype: torch.dtype
) -> torch.Tensor:
    """These fragments as a padded matrix of integers of `dtype`."""
    first, last = 2 * steps * fragments.start, 2 * steps * fragments.stop
    kept = (parts["masks"][first:last, None, :, None] >> _shifts(parts["masks"].device)) & 1
    start, stop = (int(parts["starts"][run]) & 0xFFFFFFFF for run in (first, last))
    slots = _slots(kept.bool())
    weights = slots.new_zeros(slots.shape, dtype=dtype)
    if stop > start:
        planes = parts["codes"][start:stop].view(torch.uint8).view(-1, dtype.itemsize, 4)
        weights.masked_scatter_(slots, planes.mT.reshape(-1).view(dtype))
    dense = weights.new_empty(16 * (fragments.stop - fragments.start), 128 * steps)
    _runs(dense).copy_(weights[:, :256].reshape(_runs(dense).shape))
    return dense
