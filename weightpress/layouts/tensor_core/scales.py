"""Scales and zero points (*params*) in a compute layout, and the order of columns they call for.

The kernel gives one scale to each aligned *slot* of 8 to 128 columns. Where a weight's groups are
not such slots, either each scale is repeated for several smaller slots, or the columns are permuted
and padded until every group fills whole slots.
"""

from typing import NamedTuple

import torch

from weightpress.bits import cdiv

_SIZES = (128, 64, 32, 16, 8)
_WORTH_PERMUTING = 1.25  # permuting costs a launch on each call, so it must save this factor


class ColumnPlan(NamedTuple):
    group_size: int  # the columns of a slot, or 0 for one slot in each row
    k_tiles: int
    slots: torch.Tensor  # for each slot, the weight's group that it belongs to
    perm: torch.Tensor | None  # as in `layout.TENSOR_NAMES`; None if no column moves


def plan_columns(groups: torch.Tensor, code_bits: int, param_bits: int, paired: bool) -> ColumnPlan:
    """Choose the slots that take the fewest bits. `groups`, on the CPU, has each column's group.

    `param_bits` are those of a scale and a zero point together. `paired` asks for at least two
    slots in a K tile, as scales of one byte need.
    """
    K, k_tiles = len(groups), cdiv(len(groups), 128)
    borders = groups.diff().nonzero()[:, 0] + 1
    sizes = _SIZES[paired:]
    if paired and not K:
        return ColumnPlan(sizes[0], 0, groups, None)
    if not (len(borders) or paired):
        return ColumnPlan(0, k_tiles, groups[:1] if K else groups.new_zeros(1), None)
    counts = groups.bincount()

    def cost(size: int, k_tiles: int) -> float:
        return k_tiles * (code_bits + param_bits / size)

    def slots_of(size: int) -> torch.Tensor:
        return (counts + size - 1) // size

    widths = {size: cdiv(int(slots_of(size).sum()) * size, 128) for size in sizes}
    best = min(widths, key=lambda size: cost(size, widths[size]))
    aligned = next((size for size in sizes if not (borders % size).any()), None)
    if aligned and cost(aligned, k_tiles) <= _WORTH_PERMUTING * cost(best, widths[best]):
        return ColumnPlan(aligned, k_tiles, _padded(groups[::aligned], aligned, k_tiles), None)

    padding = slots_of(best) * best - counts
    ids, columns = groups.sort(stable=True)
    perm = groups.new_full((128 * widths[best],), K, dtype=torch.int32)
    perm[torch.arange(K, device="cpu") + (padding.cumsum(0) - padding)[ids]] = columns.int()
    slots = _padded(torch.repeat_interleave(slots_of(best)), best, widths[best])
    return ColumnPlan(best, widths[best], slots, perm)


def groups_of_slots(
    slots: torch.Tensor, groups: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | slice]:
    """From each column's slot, its group, and a slot for each group to read its params from.

    `groups` are those of the weight that a layout was made from. Without them, each slot becomes a
    group of its own.
    """
    if groups is None:
        return slots, slice(0, int(slots.max()) + 1)  # the rest are padding
    return groups, slots.new_zeros(int(groups.max()) + 1).scatter_(0, groups, slots)


def _padded(slots: torch.Tensor, size: int, k_tiles: int) -> torch.Tensor:
    return torch.cat([slots, slots[-1:].expand(k_tiles * 128 // size - len(slots))])


def pack_params(params: torch.Tensor, group_size: int) -> torch.Tensor:
    """Pack [rows, slots] as int32 [row blocks, K tiles, lines, slots of a K tile].

    A word holds the params of as many rows as fit: its field i is row `i * lines + line` of the row
    block. With 16-bit scales there are 8 lines, so line g has both rows of the lanes 4 g + t.
    """
    size, per_tile = params.element_size(), 128 // group_size if group_size else 1
    row_blocks, k_tiles = cdiv(len(params), 16), params.shape[1] // per_tile
    words = params.new_empty((row_blocks, k_tiles, 4 * size, per_tile), dtype=torch.int32)
    if words.numel():
        padded = torch.nn.functional.pad(params, (0, 0, 0, -len(params) % 16))
        _rows(words, params.dtype).copy_(padded.reshape(_rows(words, params.dtype).shape))
    return words


def pack_nibbles(params: torch.Tensor, group_size: int) -> torch.Tensor:
    """As `pack_params`, for int8 params that 4 bits hold. There are 2 lines."""
    lines = pack_params(params & 15, group_size)
    return lines[:, :, :2] | lines[:, :, 2:] << 4


def unpack_nibbles(words: torch.Tensor, rows: int) -> torch.Tensor:
    """The inverse of `pack_nibbles`."""
    return unpack_params(torch.cat([words << 4, words], 2), torch.int8, rows) >> 4


def unpack_params(words: torch.Tensor, dtype: torch.dtype, rows: int) -> torch.Tensor:
    """The inverse of `pack_params`."""
    row_blocks, k_tiles, _, per_tile = words.shape
    if not words.numel():
        return words.new_empty((rows, k_tiles * per_tile), dtype=dtype)
    return _rows(words, dtype).reshape(16 * row_blocks, -1)[:rows]


def _rows(words: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """View packed params as [row block, field, line, K tile, slot]."""
    return words.view(-1).view(dtype).view(*words.shape, -1).permute(0, 4, 2, 1, 3)
