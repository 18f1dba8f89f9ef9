"""A weight apart from any arrangement of its bytes: what formats and layouts exchange.

Codes are read on demand, a bounded slab of rows at a time.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from weightpress.bits import INTEGERS, cdiv, tile_size, unpack
from weightpress.layouts.tensor_core.interleave import interleaves
from weightpress.layouts.tensor_core.layout import ELEMENTS, bits_of
from weightpress.layouts.tensor_core.lossless import SharedExponents
from weightpress.quant.elements import e2m1_values, nf4_values, scale_values

if TYPE_CHECKING:
    from weightpress.kernels.gemm.repack import StoredCodes


class QData(NamedTuple):
    """A matrix of fields of at most a byte. Integers are in two's complement."""

    read: Callable[[slice], torch.Tensor]  # some rows, at least one, as uint8
    source: Callable[[], "StoredCodes"] | None = None  # all of it, for a kernel


def stored_qdata(matrix: torch.Tensor, bits: int, width: int, add: int = 0) -> QData:
    """The first `width` fields in each row of a contiguous tensor, plus `add`. Odd widths grow."""

    def read(rows: slice) -> torch.Tensor:
        fields = unpack(matrix[rows].view(torch.uint8), bits, slice(0, width))
        return (fields + add % 256) & (0xF if bits <= 4 else 0xFF) if add else fields

    def source() -> "StoredCodes":
        from weightpress.kernels.gemm.repack import StoredCodes

        data = matrix.view(torch.uint8)
        return StoredCodes(data, bits, add, 8 * data.shape[1])

    return QData(read, source)


@dataclasses.dataclass(frozen=True)
class QuantizedWeight:
    storage: str
    element: str
    N: int
    K: int
    device: torch.device
    # The bytes of the codes, or their nibbles. For 2:4 those of the kept ones, then the mask.
    qdata: tuple[QData, ...]
    scales: torch.Tensor | None = None  # [rows, groups]
    zeros: torch.Tensor | None = None  # int8, likewise
    groups: torch.Tensor | None = None  # int64 [K] on the CPU: each column's. None for one group
    kept: torch.Tensor | None = None  # int64: the rows that the sheets hold. The others are zeros
    byte_scales: str = ""  # "e8m0" or "e4m3", if the scales are uint8
    global_scale: torch.Tensor | None = None  # float32 [rows, 1], by which the scales are divided
    dtype: torch.dtype = torch.float32  # that was encoded, for a format whose tensors name it
    shared_exponents: SharedExponents | None = (
        None  # for "lossless": the same weights in 12 bits, if they are at hand
    )

    @property
    def stored(self) -> int:
        return self.N if self.kept is None else len(self.kept)

    @property
    def column_groups(self) -> torch.Tensor:
        if self.groups is None:
            return torch.zeros(self.K, dtype=torch.int64, device="cpu")
        return self.groups

    def fields(self, sheet: int, columns: int) -> int:
        """How many fields of a sheet stand for so many columns."""
        weave = interleaves(self.storage, self.element, bits_of(self.element))[sheet]
        return columns * weave.width // 128

    def slabs(self) -> Iterator[slice]:
        """Stored rows in whole fragments. Unless the weight is tiny, no slab is all of it."""
        most = tile_size(self.device)
        height = 16 * max(min(most // (16 * max(self.K, 1)), cdiv(self.stored, 64)), 1)
        for top in range(0, self.stored if self.K else 0, height):
            yield slice(top, min(top + height, self.stored))

    def pieces(self) -> Iterator[tuple[slice, slice, torch.Tensor]]:
        """The rows, the columns and the codes of each slab."""
        return ((rows, slice(0, self.K), self.codes(rows)) for rows in self.slabs())

    def whole(self, dtype: torch.dtype) -> torch.Tensor:
        """All of the first sheet, as a matrix of `dtype`."""
        shape = (self.stored, self.fields(0, self.K) // dtype.itemsize)
        matrix = torch.empty(shape, dtype=dtype, device=self.device)
        for rows in self.slabs():
            matrix.view(torch.uint8)[rows] = self.qdata[0].read(rows)
        return matrix

    def codes(self, rows: slice) -> torch.Tensor:
        """These stored rows in the element's dtype, zeros included."""
        fields, dtype = self.qdata[0].read(rows), ELEMENTS[self.element]
        if self.element in ("e2m1", "nf4"):
            return (e2m1_values if self.element == "e2m1" else nf4_values)(fields)
        if self.element == "int4":
            codes = (fields << 4).view(torch.int8) >> 4
        else:
            codes = fields.reshape(-1).clone().view(INTEGERS[dtype.itemsize]).view(len(fields), -1)
        if self.storage == "2:4":
            kept = self.qdata[1].read(rows).bool()
            codes = codes.new_zeros(kept.shape).masked_scatter_(kept, codes)
        return codes.view(dtype)

    def dense(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        """These stored rows as `decode` gives them, but for the bits of a NaN."""
        if self.scales is None:
            return self.codes(rows).to(dtype)
        values = self.codes(rows).float()
        if self.zeros is not None:
            values -= self._spread(self.zeros[rows])
        scales = scale_values(self.scales[rows], self.byte_scales)
        if self.global_scale is not None:
            scales = scales / self.global_scale[rows]
        return values.mul_(self._spread(scales)).to(dtype)

    @functools.cached_property
    def _run(self) -> int:
        """The size of the groups, if they are alike and in order; else 0."""
        size = int((self.column_groups == 0).sum())
        return size if size and torch.equal(self.column_groups, _numbers(self.K) // size) else 0

    def _spread(self, table: torch.Tensor) -> torch.Tensor:
        if self.groups is None:
            return table.float()
        if self._run:
            return table.float().repeat_interleave(self._run, 1)[:, : self.K]
        return table.float().gather(1, self.groups.to(self.device).expand(len(table), -1))

    def regular(self, table: torch.Tensor, size: int | None) -> torch.Tensor | None:
        """A table with a column for every `size` weights, or None if groups cut across those."""
        if self.groups is None:
            return table.expand(-1, cdiv(self.K, size) if size else 1)
        size = min(size or self.K, self.K)
        firsts = self.groups[::size]
        if not torch.equal(firsts.repeat_interleave(size)[: self.K], self.groups):
            return None
        return table[:, firsts]


def _numbers(K: int) -> torch.Tensor:
    return torch.arange(K, device="cpu")


def regular_groups(K: int, size: int | None) -> torch.Tensor | None:
    return _numbers(K) // size if size and size < K else None
