"""bf16 in 12 bits, in torch: the arithmetic of the format `lossless`, and its compute layout.

A weight keeps its low byte. Of the high one it keeps the sign, and three bits that count up from a
*base*, which 128 weights share. A weight below that window is an *exception*: its fields are 0,
and it is listed apart. The storage "lossless" has these tensors:

codes       the low bytes, woven as 8-bit codes are
masks       the nibbles
starts      the bases, as a table
exceptions  int64. For each band of 128 rows and each step, where its entries begin, and where the
            last end; then the entries, each `bits | base << 16 | row in band << 24 | column << 32`
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from weightpress.bits import cdiv, pack, unpack
from weightpress.layouts.tensor_core.interleave import Interleave, interleaves
from weightpress.layouts.tensor_core.scales import unpack_table

GROUP = BAND = 128
EXCEPTION_BYTES = 10
WEAVES = (*interleaves("plain", "int8", 8), Interleave(4, "jqath", (4, 2, 2, 4, 2), "rtjahq"))


class SharedExponents(NamedTuple):
    """The tensors of the format."""

    low: torch.Tensor
    high: torch.Tensor
    bases: torch.Tensor
    positions: torch.Tensor
    values: torch.Tensor


def max_outliers(N: int, K: int) -> int:
    """The most with which the weight still gets smaller; negative if it never does."""
    return (N * (K - cdiv(K, 2) - cdiv(K, GROUP)) - 1) // EXCEPTION_BYTES


def split(
    tiles: Iterable[tuple[slice, slice, torch.Tensor]], N: int, K: int, device: torch.device
) -> SharedExponents | None:
    """From rows, columns and bf16 in row-major order. None if that would save nothing."""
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
        missed = step < 0
        n, k = missed.nonzero().unbind(1)
        if (room := room - len(n)) < 0:
            return None
        positions.append((n + rows.start) * K + k + cols.start)
        values.append(bits[n, k])
        nibbles = (step | (top >> 4) & 8).masked_fill(missed, 0).view(torch.uint8)
        low[rows, cols] = bits.to(torch.uint8).masked_fill(missed, 0)
        high[rows, cols.start // 2 : cdiv(cols.stop, 2)] = pack(nibbles, 4)
        bases[rows, cols.start // GROUP : cdiv(cols.stop, GROUP)] = base
    return SharedExponents(
        low, high, bases, torch.cat(positions), torch.cat(values).view(torch.bfloat16)
    )


def _merge(low: torch.Tensor, nibbles: torch.Tensor, bases: torch.Tensor) -> torch.Tensor:
    top = (nibbles & 7) + bases.repeat_interleave(GROUP, 1)[:, : low.shape[1]] | (nibbles & 8) << 4
    return top.short() << 8 | low


def merge(window: SharedExponents, rows: slice, cols: slice) -> torch.Tensor:
    """The bits of whole rows, or of a part of one that starts with a group, as int16."""
    low, high, bases, positions, values = window
    groups = slice(cols.start // GROUP, cdiv(cols.stop, GROUP))
    bits = _merge(low[rows, cols], unpack(high[rows], 4, cols), bases[rows, groups]).contiguous()
    first = rows.start * low.shape[1] + cols.start
    edges = positions.new_tensor([first, first + bits.numel()])
    listed = slice(*torch.searchsorted(positions, edges).tolist())
    bits.view(-1)[positions[listed] - first] = values[listed].view(torch.int16)
    return bits


def list_outliers(window: SharedExponents) -> torch.Tensor:
    (N, K), steps = window.low.shape, window.bases.shape[1]
    n, k = window.positions // K, window.positions % K
    entries = window.values.view(torch.int16).long() & 0xFFFF
    entries |= window.bases[n, k // GROUP].long() << 16 | n % BAND << 24 | k << 32
    cells, order = (n // BAND * steps + k // GROUP).sort(stable=True)
    numbers = torch.arange(cdiv(N, BAND) * steps + 1, device=cells.device)
    return torch.cat([torch.searchsorted(cells, numbers) + len(numbers), entries[order]])


def expand(parts: dict[str, torch.Tensor], fragments: slice, steps: int) -> torch.Tensor:
    """These fragments of a layout as a padded matrix of int16."""
    low, nibbles = (
        weave.unpack(parts[name][fragments])
        for weave, name in zip(WEAVES, ("codes", "masks"), strict=True)
    )
    bits = _merge(low, nibbles, unpack_table(parts["starts"][fragments], torch.uint8, len(low)))
    top, listed = 16 * fragments.start, parts["outliers"]
    for band in range(top // BAND, cdiv(top + len(bits), BAND)):
        entries = listed[int(listed[band * steps]) : int(listed[(band + 1) * steps])]
        n = (entries >> 24 & BAND - 1) + band * BAND - top
        ours = (n >= 0) & (n < len(bits))
        bits[n[ours], entries[ours] >> 32] = entries[ours].short()
    return bits
