"""The orders in which a compute layout keeps the fields of a block of 16 rows by 128 columns.

Blocks follow each other along a row of blocks. `kernels/gemm/tile_loads.py` says why these orders.
"""

import functools
import math
from typing import NamedTuple

import torch

from weightpress.bits import cdiv, pack


class Interleave(NamedTuple):
    """A permutation of the axes of a block."""

    bits: int  # of a field
    axes: str  # a letter for each axis of a row, outermost first
    sizes: tuple[int, ...]
    order: str  # the axes in memory, with r for the row

    @property
    def width(self) -> int:
        """The fields in one row of a block."""
        return math.prod(self.sizes)

    @property
    def words(self) -> int:
        return self.width * self.bits // 2

    def _shuffle(self, fields: torch.Tensor) -> torch.Tensor:
        blocks = fields.view(len(fields) // 16, 16, -1, *self.sizes)
        return blocks.permute([f"FrS{self.axes}".index(axis) for axis in f"FS{self.order}"])

    def pack(self, fields: torch.Tensor, steps: int) -> torch.Tensor:
        """uint8 [rows, fields] as int32 [fragments, steps, words], padded with zeros."""
        padded = fields.new_zeros(cdiv(len(fields), 16) * 16, steps * self.width)
        padded[: len(fields), : fields.shape[1]] = fields
        packed = pack(self._shuffle(padded).reshape(-1, 16 * self.width), self.bits)
        return packed.view(torch.int32).view(-1, steps, self.words)

    def unpack(self, words: torch.Tensor) -> torch.Tensor:
        """The inverse of `pack`, padding included."""
        fragments, steps, _ = words.shape
        stream = words.view(torch.uint8).flatten(0, 1)
        planes = [stream >> shift & ((1 << self.bits) - 1) for shift in range(0, 8, self.bits)]
        # On a CPU, this gather is several times faster than a copy through the permuted view.
        fields = torch.cat(planes, 1).gather(1, _homes(self, words.device).expand(len(stream), -1))
        return fields.view(fragments, steps, 16, -1).transpose(1, 2).reshape(16 * fragments, -1)


@functools.cache
def table(weave: Interleave, device: torch.device) -> torch.Tensor:
    """int32 [fields of a word, words]: the row-major number that each field has in its block."""
    numbers = torch.arange(16 * weave.width, dtype=torch.int32, device="cpu").view(16, -1)
    return weave._shuffle(numbers).reshape(weave.words, -1).T.contiguous().to(device)


@functools.cache
def _homes(weave: Interleave, device: torch.device) -> torch.Tensor:
    """Where `unpack` has each field of a block, once it has split the bytes into planes."""
    return table(weave, device).T.reshape(-1, 8 // weave.bits).T.flatten().argsort()


def interleaves(storage: str, element: str, bits: int) -> tuple[Interleave, ...]:
    """One for the codes, split into bytes `b` if they are wider; for 2:4, one for the masks."""
    if storage == "2:4":  # u numbers the two fours that a lane's neighbours share, and v the values
        if bits == 4:
            return Interleave(4, "jpuv", (4, 4, 2, 2), "rujvp"), Interleave(
                1, "jpth", (4, 4, 4, 2), "rthpj"
            )
        values = Interleave(8, "jqauvb", (4, 2, 2, 2, 2, bits // 8), "bqrujav")
        return values, Interleave(1, "Jjpth", (2, 2, 4, 4, 2), "rtJpjh")
    if bits == 4:
        return (Interleave(4, "jpth", (4, 4, 4, 2), "rtjph" if element == "nf4" else "rtjhp"),)
    sizes = (4, 2, 2, 4, 2, bits // 8)
    return (Interleave(8, "jqathb", sizes, "bqrtjah"),)
