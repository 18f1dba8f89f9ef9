"""Scales and zero points in a compute layout, and the order of columns that they call for.

A kernel gives one scale to each aligned *slot* of 8 to 128 columns. Groups that do not fall on
such slots either repeat their scales in smaller ones, or have their columns moved and padded.
"""

from typing import NamedTuple

import torch

from weightpress.bits import cdiv

_SIZES = (128, 64, 32, 16, 8)
_WORTH_MOVING = 1.25  # moved columns cost a launch on each call, so they must save this factor


class Columns(NamedTuple):
    group: int  # the size of a slot, or 0 for one to a row
    steps: int
    slots: torch.Tensor  # the group of each
    order: torch.Tensor | None  # see layout.PARTS


def plan_columns(groups: torch.Tensor, code_bits: int, table_bits: int, paired: bool) -> Columns:
    """The cheapest arrangement for columns that belong to `groups`, a tensor on the CPU.

    `paired` asks for at least two slots to a step.
    """
    K, steps = len(groups), cdiv(len(groups), 128)
    borders = groups.diff().nonzero()[:, 0] + 1
    sizes = _SIZES[paired:]
    if paired and not K:
        return Columns(sizes[0], 0, groups, None)
    if not (len(borders) or paired):
        return Columns(0, steps, groups[:1] if K else groups.new_zeros(1), None)
    counts = groups.bincount()

    def cost(size: int, steps: int) -> float:
        return steps * (code_bits + table_bits / size)

    def slots_of(size: int) -> torch.Tensor:
        return (counts + size - 1) // size

    widths = {size: cdiv(int(slots_of(size).sum()) * size, 128) for size in sizes}
    best = min(widths, key=lambda size: cost(size, widths[size]))
    aligned = next((size for size in sizes if not (borders % size).any()), None)
    if aligned and cost(aligned, steps) <= _WORTH_MOVING * cost(best, widths[best]):
        return Columns(aligned, steps, _padded(groups[::aligned], aligned, steps), None)

    padding = slots_of(best) * best - counts
    ids, columns = groups.sort(stable=True)
    order = groups.new_full((128 * widths[best],), K, dtype=torch.int32)
    order[torch.arange(K, device="cpu") + (padding.cumsum(0) - padding)[ids]] = columns.int()
    slots = _padded(torch.repeat_interleave(slots_of(best)), best, widths[best])
    return Columns(best, widths[best], slots, order)


def _padded(slots: torch.Tensor, size: int, steps: int) -> torch.Tensor:
    return torch.cat([slots, slots[-1:].expand(steps * 128 // size - len(slots))])


def pack_table(entries: torch.Tensor, group: int) -> torch.Tensor:
    """[rows, slots] as int32 [fragments, steps, lines, slots of a step].

    A word holds as many rows as fit: its field i is row `i * lines + line` of the fragment.
    """
    size, per_step = entries.element_size(), 128 // group if group else 1
    fragments, steps = cdiv(len(entries), 16), entries.shape[1] // per_step
    words = entries.new_empty((fragments, steps, 4 * size, per_step), dtype=torch.int32)
    if words.numel():
        padded = torch.nn.functional.pad(entries, (0, 0, 0, -len(entries) % 16))
        _rows(words, entries.dtype).copy_(padded.reshape(_rows(words, entries.dtype).shape))
    return words


def unpack_table(words: torch.Tensor, dtype: torch.dtype, rows: int) -> torch.Tensor:
    fragments, steps, _, per_step = words.shape
    if not words.numel():
        return words.new_empty((rows, steps * per_step), dtype=dtype)
    return _rows(words, dtype).reshape(16 * fragments, -1)[:rows]


def _rows(words: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return words.view(-1).view(dtype).view(*words.shape, -1).permute(0, 4, 2, 1, 3)
