"""The order of narrow integers within a block. `kernels/gemm/bit_planes.py` draws it."""

from typing import NamedTuple

import torch

from weightpress.layouts.tensor_core.interleave import Interleave

# By the bits of the element that holds the codes, and those of the plane.
_PLANES = {
    (4, 2): Interleave(2, "Jjpth", (2, 2, 4, 4, 2), "gtfJhpj"),
    (4, 1): Interleave(1, "jpth", (4, 4, 4, 2), "gtfhpj"),
    (8, 4): Interleave(4, "jqath", (4, 2, 2, 4, 2), "rtjahq"),
    (8, 2): Interleave(2, "Jjqath", (2, 2, 2, 2, 4, 2), "gtfJahjq"),
    (8, 1): Interleave(1, "jqath", (4, 2, 2, 4, 2), "gtfahjq"),
}


class BitPlanes(NamedTuple):
    """Does for the fields of int4 or int8 what `Interleave` does, and keeps their low `bits`."""

    bits: int
    width: int = 128

    @property
    def words(self) -> int:
        return 64 * self.bits

    @property
    def _cell(self) -> int:
        return 4 if self.bits < 4 else 8

    @property
    def planes(self) -> list[tuple[int, Interleave]]:
        """Each plane's lowest bit, and its order."""
        widths = (width for width in (4, 2, 1) if self.bits & width)
        return [(self.bits & (8 - 2 * width), _PLANES[self._cell, width]) for width in widths]

    def pack(self, fields: torch.Tensor, k_tiles: int) -> torch.Tensor:
        planes = (p.pack(fields >> low & (1 << p.bits) - 1, k_tiles) for low, p in self.planes)
        return torch.cat(list(planes), 2)

    def unpack(self, words: torch.Tensor) -> torch.Tensor:
        spare = 8 - self.bits
        fields, *others = (
            plane.unpack(words[:, :, 64 * low :][:, :, : plane.words].contiguous()) << low + spare
            for low, plane in self.planes
        )
        extended = sum(others, fields).view(torch.int8) >> spare
        return extended.view(torch.uint8) & (1 << self._cell) - 1
