"""Which weights share a scale.

Scales and zero points are kept in 2-D *tables*, with one entry for each set of weights that share.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from weightpress.bits import TILE, as_integers, cdiv, magnitude_bits, tile_size, tiles
from weightpress.specs import Shape


@dataclass(frozen=True)
class Granularity:
    """Blocks of `rows` by `columns` weights, where None means all. Edge blocks may be short.

    (1, 128) is per group, (1, None) per channel, (None, None) per tensor, (128, 128) per block.
    """

    rows: int | None
    columns: int | None

    def table_shape(self, shape: Shape) -> Shape:
        N, K = shape
        return cdiv(N, self.rows) if self.rows else 1, cdiv(K, self.columns) if self.columns else 1

    def group_size(self, K: int) -> int | None:
        """Each aligned run of this many weights in a row shares a scale. None for whole rows."""
        return self.columns

    def min_max(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Tables of the least and the greatest weight. A block with no weights gives 0."""
        if not weight.numel():
            shape = self.table_shape(weight.shape)
            return weight.new_zeros(shape), weight.new_zeros(shape)
        parts = (weight[t].float() for t in tiles(weight)) if _by_tiles(weight) else [weight]
        pairs = [[_fold(part, self.columns, op) for op in ("amin", "amax")] for part in parts]
        lo, hi = (torch.cat(side).to(weight.dtype) for side in zip(*pairs, strict=True))
        return self._fold_rows(lo, "amin"), self._fold_rows(hi, "amax")

    def abs_max(self, weight: torch.Tensor) -> torch.Tensor:
        """The table of the largest magnitudes."""
        if not (weight.numel() and _by_tiles(weight)):
            lo, hi = self.min_max(weight)
            return torch.maximum(lo.abs(), hi.abs())
        # As integers, magnitudes keep their order, with NaN last.
        parts = (as_integers(weight[t]) & magnitude_bits(weight.dtype) for t in tiles(weight))
        largest = torch.cat([_fold(part, self.columns, "amax") for part in parts])
        return self._fold_rows(largest.view(weight.dtype), "amax")

    def _fold_rows(self, table: torch.Tensor, op: str) -> torch.Tensor:
        return table if self.rows == 1 else _fold(table.T, self.rows, op).T

    def look_up(self, table: torch.Tensor, rows: slice, cols: slice, K: int) -> torch.Tensor:
        """The entries for `weight[rows, cols]`, broadcastable to its shape.

        The step of `cols` divides its start, its stop and `group_size`.
        """
        if self.rows == 1:
            table = table[rows]
        elif self.rows is not None:
            table = table[_indices(rows, table) // self.rows]
        if self.columns is None or table.shape[1] == 1:
            return table
        return _repeat(table, self.columns, cols)

    def per_row(self, table: torch.Tensor, shape: Shape) -> torch.Tensor:
        """A table with its entries repeated: [N, runs of `group_size`]."""
        return table.repeat_interleave(self.rows or shape[0], 0)[: shape[0]]

    def shared(self, per_row: torch.Tensor, shape: Shape) -> torch.Tensor:
        """The inverse of `per_row`: the first entry of each block."""
        return per_row[:: self.rows or shape[0]]

    def total(self, per_row: torch.Tensor, shape: Shape) -> torch.Tensor:
        """A table of the sum of each block's entries in `per_row`."""
        return self._fold_rows(per_row.contiguous(), "sum")


@dataclass(frozen=True)
class FlatBlocks(Granularity):
    """Runs of `columns` weights of the flattened matrix, which cross rows. Tables have one row."""

    columns: int

    def table_shape(self, shape: Shape) -> Shape:
        return 1, cdiv(math.prod(shape), self.columns)

    def group_size(self, K: int) -> int:
        return math.gcd(K, self.columns)

    def min_max(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pairs = map(Granularity(1, self.columns).min_max, self._stretches(weight))
        lo, hi = (torch.cat(side, 1) for side in zip(*pairs, strict=True))
        return lo, hi

    def abs_max(self, weight: torch.Tensor) -> torch.Tensor:
        tables = map(Granularity(1, self.columns).abs_max, self._stretches(weight))
        return torch.cat(list(tables), 1)

    def _stretches(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        """The flattened weight as rows of bounded length that hold whole blocks; at least one."""
        K = weight.shape[1] or 1
        length = cdiv(tile_size(weight.device), self.columns) * self.columns
        for start in range(0, weight.numel() or 1, length):
            rows = weight[start // K : cdiv(start + length, K)]
            yield rows.flatten()[None, start % K : start % K + length]

    def look_up(self, table: torch.Tensor, rows: slice, cols: slice, K: int) -> torch.Tensor:
        height, start = rows.stop - rows.start, rows.start * K
        if cols.stop - cols.start == K:  # whole rows are consecutive, and need no index
            runs = slice(start, start + height * K, cols.step)
            return _repeat(table, self.columns, runs).reshape(height, K // cols.step)
        flat = _indices(rows, table)[:, None] * K + _indices(cols, table)
        return table.take(flat // self.columns)

    def per_row(self, table: torch.Tensor, shape: Shape) -> torch.Tensor:
        N, K = shape
        return self.look_up(table, slice(0, N), slice(0, K, self.group_size(K)), K)

    def shared(self, per_row: torch.Tensor, shape: Shape) -> torch.Tensor:
        return per_row.reshape(1, -1)[:, :: self.columns // self.group_size(shape[1])]

    def total(self, per_row: torch.Tensor, shape: Shape) -> torch.Tensor:
        return _fold(per_row.reshape(1, -1), self.columns // self.group_size(shape[1]), "sum")


def _by_tiles(weight: torch.Tensor) -> bool:
    """Whether to convert tiles of whole rows first: a CPU is slow to reduce 16-bit floats."""
    return weight.is_cpu and weight.shape[1] <= TILE["cpu"]


def _fold(values: torch.Tensor, size: int | None, op: str) -> torch.Tensor:
    """Reduce each run of `size` columns. A reduction over a view copies nothing."""
    size = min(size or values.shape[1], values.shape[1])
    whole = values.shape[1] // size * size
    runs = [values[:, :whole].view(len(values), -1, size), values[:, None, whole:]]
    return torch.cat([getattr(run, op)(2) for run in runs if run.numel()], 1)


def _repeat(table: torch.Tensor, size: int, cols: slice) -> torch.Tensor:
    """The entries for `cols` of a table with one for every `size`, which their step divides."""
    entries = table[:, cols.start // size : cdiv(cols.stop, size)]
    if cols.step < size:
        entries = entries.repeat_interleave(size // cols.step, 1)
    return entries[:, cols.start % size // cols.step :][:, : (cols.stop - cols.start) // cols.step]


def _indices(span: slice, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(span.start, span.stop, span.step or 1, device=like.device)
