"""Paddle's orders of codes in memory, in torch. docs/paddle.md has them as formulas.

The shape of the stored tensor is only a label on a flat buffer. Each order is a permutation of the
axes of a tile, whose bytes form a rectangle in some 2-D view of that buffer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from weightpress.bits import cdiv, pack, tile_size, unpack

ROWS = 16  # N is a multiple of this
BLOCK = 64  # and in most layouts K is a multiple of this


def tiles(N: int, K: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Tiles of bounded size that cut through no block of any layout, and through no group."""
    limit = 1 << 62 if torch.compiler.is_compiling() else tile_size(device)
    width = max(limit // (ROWS * 128), 1) * 128
    height = max(limit // (ROWS * max(K, 1)), 1) * ROWS
    for n in range(0, N, height):
        for k in range(0, K, width):
            yield slice(n, min(n + height, N)), slice(k, min(k + width, K))


class PaddleLayout(NamedTuple):
    """Where a code lies, and how it is stored: as `(code + bias) mod 2**bits`."""

    name: str  # "sm70", "sm75", "w4a8", "w4afp8" or "plain"
    bits: int
    bias: int

    @property
    def block(self) -> int:
        """K must be a multiple of this."""
        return 1 if self.name in ("sm70", "plain") else BLOCK

    def write(
        self, weight: torch.Tensor, K: int, rows: slice, cols: slice, codes: torch.Tensor
    ) -> None:
        """Store the int8 codes of one of `tiles` in a weight of K columns."""
        fields = (codes.view(torch.uint8) + self.bias) & ((1 << self.bits) - 1)
        sizes, order = self._axes(*codes.shape)
        fields = fields.reshape(sizes).permute(order)
        if self.name == "w4afp8":
            fields = fields.flip(-1)
        window = self._window(weight, K, rows, cols)
        window.copy_(pack(fields.reshape(len(window), -1), self.bits))

    def read(self, weight: torch.Tensor, K: int, rows: slice, cols: slice) -> torch.Tensor:
        """The int8 codes of any tile that is not empty, in a weight of K columns."""
        top, left = rows.start // ROWS * ROWS, cols.start // self.block * self.block
        bottom, right = cdiv(rows.stop, ROWS) * ROWS, cdiv(cols.stop, self.block) * self.block
        window = self._window(weight, K, slice(top, bottom), slice(left, right))
        fields = unpack(window, self.bits, slice(0, window.shape[1] * 8 // self.bits))
        sizes, order = self._axes(bottom - top, right - left)
        fields = fields.reshape([sizes[axis] for axis in order])
        if self.name == "w4afp8":
            fields = fields.flip(-1)
        fields = fields.permute([order.index(axis) for axis in range(len(order))])
        spare = 8 - self.bits
        codes = ((fields - self.bias) << spare).view(torch.int8) >> spare
        codes = codes.reshape(bottom - top, right - left)
        return codes[rows.start - top : rows.stop - top, cols.start - left : cols.stop - left]

    @property
    def _sharing(self) -> int:
        """The rows that take turns in memory, a block each."""
        return 16 // self.bits if self.name in ("sm75", "w4a8") else 1

    def _axes(self, height: int, width: int) -> tuple[list[int], list[int]]:
        """A tile cut into axes, and their order in memory."""
        if self.name == "plain":
            return [height, width], [0, 1]
        if self.name == "sm70":
            return [height * self.bits // 32, 16 // self.bits, 2, width], [3, 0, 2, 1]
        # Runs of consecutive columns are zipped together, `ways` at a time.
        ways, run = {"sm75": (16 // self.bits, 8), "w4a8": (2, 16), "w4afp8": (2, 32)}[self.name]
        down = [height // self._sharing, self._sharing]
        return [*down, width // BLOCK, BLOCK // (ways * run), ways, run], [0, 2, 1, 3, 5, 4]

    def _window(self, weight: torch.Tensor, K: int, rows: slice, cols: slice) -> torch.Tensor:
        """The bytes of a tile, as a 2-D view."""
        data, sharing = weight.view(torch.uint8), self._sharing
        if self.name == "sm70":
            return data.view(K, -1)[cols, rows.start * self.bits // 8 : rows.stop * self.bits // 8]
        start, stop, length = (k * sharing * self.bits // 8 for k in (cols.start, cols.stop, K))
        return data.view(-1, length)[rows.start // sharing : rows.stop // sharing, start:stop]
