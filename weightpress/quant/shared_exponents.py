"""bf16 in 12 bits: the arithmetic of the format `lossless`, in torch.

    bf16     s hhhhhhh llllllll
    stored   s     ddd llllllll     ddd = hhhhhhh - base

A group of 128 weights in a row shares one *base*: its largest hhhhhhh less 7, and at least 0.
A weight below its base is an *outlier*: its 12 bits are 0, and it is listed apart.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from weightpress.bits import cdiv, pack, unpack

GROUP = 128
EXCEPTION_BYTES = 10  # an outlier's int64 position and bf16 value


class SharedExponents(NamedTuple):
    """The tensors of the format `lossless`, which `formats/lossless.py` describes."""

    low: torch.Tensor
    high: torch.Tensor
    bases: torch.Tensor
    positions: torch.Tensor
    values: torch.Tensor


def max_outliers(N: int, K: int) -> int:
    """The most outliers with which the weight still gets smaller; negative if it never does."""
    return (N * (K - cdiv(K, 2) - cdiv(K, GROUP)) - 1) // EXCEPTION_BYTES


def split(
    tiles: Iterable[tuple[slice, slice, torch.Tensor]], N: int, K: int, device: torch.device
) -> SharedExponents | None:
    """Encode tiles (rows, columns, bf16 weights) in row-major order. None if nothing is saved."""
    if (room := max_outliers(N, K)) < 0:
        return None
    low, high, bases = (
        torch.empty((N, cdiv(K, n)), dtype=torch.uint8, device=device) for n in (1, 2, GROUP)
    )
    positions, values = [], []
    for rows, cols, tile in tiles:
        bits = tile.view(torch.int16)
        top = (bits >> 8).to(torch.int8)
        size = top & 0x7F
        groups = torch.nn.functional.pad(size, (0, -size.shape[1] % GROUP))
        base = (groups.reshape(len(tile), -1, GROUP).amax(2) - 7).clamp(min=0)
        step = size - base.repeat_interleave(GROUP, 1)[:, : size.shape[1]]
        outlier = step < 0
        n, k = outlier.nonzero().unbind(1)
        if (room := room - len(n)) < 0:
            return None
        positions.append((n + rows.start) * K + k + cols.start)
        values.append(bits[n, k])
        nibbles = (step | (top >> 4) & 8).masked_fill(outlier, 0).view(torch.uint8)
        low[rows, cols] = bits.to(torch.uint8).masked_fill(outlier, 0)
        high[rows, cols.start // 2 : cdiv(cols.stop, 2)] = pack(nibbles, 4)
        bases[rows, cols.start // GROUP : cdiv(cols.stop, GROUP)] = base
    outliers = torch.cat(values).view(torch.bfloat16)
    return SharedExponents(low, high, bases, torch.cat(positions), outliers)


def merge_fields(low: torch.Tensor, nibbles: torch.Tensor, bases: torch.Tensor) -> torch.Tensor:
    """The bf16 bits, as int16, that these fields stand for. Outliers are left to the caller."""
    top = (nibbles & 7) + bases.repeat_interleave(GROUP, 1)[:, : low.shape[1]] | (nibbles & 8) << 4
    return top.short() << 8 | low


def merge(stored: SharedExponents, rows: slice, cols: slice) -> torch.Tensor:
    """The bf16 bits, as int16, of whole rows or of a part of one row that starts a group."""
    low, high, bases, positions, values = stored
    groups = slice(cols.start // GROUP, cdiv(cols.stop, GROUP))
    nibbles = unpack(high[rows], 4, cols)
    bits = merge_fields(low[rows, cols], nibbles, bases[rows, groups]).contiguous()
    first = rows.start * low.shape[1] + cols.start
    edges = positions.new_tensor([first, first + bits.numel()])
    listed = slice(*torch.searchsorted(positions, edges).tolist())
    bits.view(-1)[positions[listed] - first] = values[listed].view(torch.int16)
    return bits
