"""The order of the codes and 2:4 masks within a block of 16 rows by 128 columns.

An order is a permutation of axes, each named by a letter. `kernels/gemm/__init__.py` draws why.

    r           the row in the block, which is also 8 f + g
    j, p, t, h  column = 32 j + 8 p + 2 t + h
    q, a        p = 2 q + a: the quad, and the pair within it
    b           the byte plane of a code wider than a byte
    u, v        for the kept values of 2:4: u = t // 2 picks the 2:4 group, and v one of its values
    J           the high bit of j. The letter j is then its low bit

A *field* is a code of 4 bits, a byte of a wider code, or a bit of a mask.
"""

import functools
import math
from typing import NamedTuple

import torch

from weightpress.bits import cdiv, pack
from weightpress.quant.elements import IQ4, NF4, ElementType


class Interleave(NamedTuple):
    """A permutation of the axes of a block."""

    bits: int  # of a field
    axes: str  # a letter for each axis of a row, outermost first
    sizes: tuple[int, ...]
    order: str  # the axes of the block in memory, outermost first

    @property
    def width(self) -> int:
        """The fields in one row of a block."""
        return math.prod(self.sizes)

    @property
    def words(self) -> int:
        """The int32 words of one block."""
        return self.width * self.bits // 2

    @property
    def planes(self) -> list[tuple[int, "Interleave"]]:
        """As for `BitPlanes`."""
        return [(0, self)]

    def _permute(self, fields: torch.Tensor) -> torch.Tensor:
        blocks = fields.view(len(fields) // 16, 2, 8, -1, *self.sizes)
        order = self.order.replace("r", "fg")
        return blocks.permute([f"NfgK{self.axes}".index(axis) for axis in f"NK{order}"])

    def pack(self, fields: torch.Tensor, k_tiles: int) -> torch.Tensor:
        """Pack uint8 [rows, fields] as int32 [row blocks, K tiles, words], padded with zeros."""
        padded = fields.new_zeros(cdiv(len(fields), 16) * 16, k_tiles * self.width)
        padded[: len(fields), : fields.shape[1]] = fields
        packed = pack(self._permute(padded).reshape(-1, 16 * self.width), self.bits)
        return packed.view(torch.int32).view(-1, k_tiles, self.words)

    def unpack(self, words: torch.Tensor) -> torch.Tensor:
        """The inverse of `pack`, padding included."""
        row_blocks, k_tiles, _ = words.shape
        stream = words.view(torch.uint8).flatten(0, 1)
        planes = [stream >> shift & ((1 << self.bits) - 1) for shift in range(0, 8, self.bits)]
        # On a CPU, this gather is several times faster than a copy through the permuted view.
        sources = _inverse_table(self, words.device).expand(len(stream), -1)
        fields = torch.cat(planes, 1).gather(1, sources)
        return fields.view(row_blocks, k_tiles, 16, -1).transpose(1, 2).reshape(16 * row_blocks, -1)


@functools.cache
def table(interleave: Interleave, device: torch.device) -> torch.Tensor:
    """int32 [fields of a word, words]: the row-major index in its block of each packed field."""
    numbers = torch.arange(16 * interleave.width, dtype=torch.int32, device="cpu").view(16, -1)
    return interleave._permute(numbers).reshape(interleave.words, -1).T.contiguous().to(device)


@functools.cache
def _inverse_table(interleave: Interleave, device: torch.device) -> torch.Tensor:
    """For each field of a block in row-major order, its index in `unpack`'s planes."""
    return table(interleave, device).T.reshape(-1, 8 // interleave.bits).T.flatten().argsort()


def interleaves(storage: str, element: ElementType) -> tuple[Interleave, ...]:
    """The order of the codes, and for 2:4 also the order of the masks."""
    bits = element.bits
    if storage == "2:4" and bits == 4:
        values = Interleave(4, "jpuv", (4, 4, 2, 2), "rujvp")
        return values, Interleave(1, "jpth", (4, 4, 4, 2), "rthpj")
    if storage == "2:4":
        values = Interleave(8, "jqauvb", (4, 2, 2, 2, 2, bits // 8), "bqrujav")
        return values, Interleave(1, "Jjpth", (2, 2, 4, 4, 2), "rtJpjh")
    if bits == 4:  # a table is read a nibble at a time, so its pairs need not be 16 bits apart
        return (Interleave(4, "jpth", (4, 4, 4, 2), "rtjph" if element in (NF4, IQ4) else "rtjhp"),)
    return (Interleave(8, "jqathb", (4, 2, 2, 4, 2, bits // 8), "bqrtjah"),)
