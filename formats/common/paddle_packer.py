"""Paddle's orders of codes in memory, in torch. docs/paddle.md has them as formulas.

The shape of the stored tensor is only a label on a flat buffer. Each order is a permutation of the
axes of a tile, whose bytes form a rectangle in some 2-D view of that buffer.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from weightpress.bits import cdiv, pack, tile_size, unpack
from weightpress.formats.common.packer import Packer
from weightpress.quant.scheme import QParams
from weightpress.quant.weight import StoredCodes
from weightpress.specs import Spec, Tensors

HALVES = (torch.bfloat16, torch.float16)
ROWS = 16  # N is a multiple of this
BLOCK = 64  # and in most layouts K is a multiple of this


def k_multiple(layout: str) -> int:
    return 1 if layout in ("sm70", "plain") else BLOCK


@dataclass(frozen=True)
class PaddlePacker(Packer):
    """A code is stored as `(code + bias) mod 2**bits`."""

    layout: str  # "sm70", "sm75", "w4a8", "w4afp8" or "plain"
    bias: int

    scale_name = "scale"
    scale_dtypes = HALVES

    def specs(self) -> dict[str, Spec]:
        N, K = self.weight.shape
        label = (K // 2, N) if self.layout.startswith("w4") else (N * self.bits // 8, K)
        scales = self.table_shape[::-1] if self.scheme.granularity.columns else (N,)
        dtype = torch.float32 if self.layout == "plain" else self.weight.dtype
        return {"weight": Spec(label, torch.int8), "scale": Spec(scales, dtype)}

    def tiles(self, matrix: torch.Tensor) -> Iterator[tuple[slice, slice]]:
        """Tiles that cut through no block of any layout. `matrix` gives only the device."""
        N, K = self.weight.shape
        limit = 1 << 62 if torch.compiler.is_compiling() else tile_size(matrix.device)
        width = max(limit // (ROWS * 128), 1) * 128
        height = max(limit // (ROWS * max(K, 1)), 1) * ROWS
        for n in range(0, N, height):
            for k in range(0, K, width):
                yield slice(n, min(n + height, N)), slice(k, min(k + width, K))

    def write_qparams(self, tensors: Tensors, qparams: QParams) -> None:
        tensors["scale"].view(self.table_shape[::-1]).copy_(qparams.scales.T)

    def read_qparams(self, tensors: Tensors) -> QParams:
        return QParams(self.weight, tensors["scale"].view(self.table_shape[::-1]).T)

    def stored_codes(self, tensors: Tensors) -> StoredCodes:
        from weightpress.kernels.codecs.paddle.layout import position

        data, K = tensors["weight"].view(torch.uint8), self.weight.shape[1]
        return StoredCodes(data, self.bits, -self.bias, K, position, self.layout)

    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        fields = (codes.view(torch.uint8) + self.bias) & ((1 << self.bits) - 1)
        sizes, order = self._axes(*codes.shape)
        fields = fields.reshape(sizes).permute(order)
        if self.layout == "w4afp8":
            fields = fields.flip(-1)
        window = self._window(tensors, rows, cols)
        window.copy_(pack(fields.reshape(len(window), -1), self.bits))

    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        """The codes of any tile that is not empty."""
        block = k_multiple(self.layout)
        top, left = rows.start // ROWS * ROWS, cols.start // block * block
        bottom, right = cdiv(rows.stop, ROWS) * ROWS, cdiv(cols.stop, block) * block
        window = self._window(tensors, slice(top, bottom), slice(left, right))
        fields = unpack(window, self.bits, slice(0, window.shape[1] * 8 // self.bits))
        sizes, order = self._axes(bottom - top, right - left)
        fields = fields.reshape([sizes[axis] for axis in order])
        if self.layout == "w4afp8":
            fields = fields.flip(-1)
        fields = fields.permute([order.index(axis) for axis in range(len(order))])
        spare = 8 - self.bits
        codes = ((fields - self.bias) << spare).view(torch.int8) >> spare
        codes = codes.reshape(bottom - top, right - left)
        return codes[rows.start - top : rows.stop - top, cols.start - left : cols.stop - left]

    @property
    def _sharing(self) -> int:
        """How many rows are interleaved in memory, a block of each in turn."""
        return 16 // self.bits if self.layout in ("sm75", "w4a8") else 1

    def _axes(self, height: int, width: int) -> tuple[list[int], list[int]]:
        """The sizes of the axes that a tile is cut into, and their order in memory."""
        if self.layout == "plain":
            return [height, width], [0, 1]
        if self.layout == "sm70":
            return [height * self.bits // 32, 16 // self.bits, 2, width], [3, 0, 2, 1]
        # Runs of consecutive columns are zipped together, `ways` at a time.
        ways, run = {"sm75": (16 // self.bits, 8), "w4a8": (2, 16), "w4afp8": (2, 32)}[self.layout]
        down = [height // self._sharing, self._sharing]
        return [*down, width // BLOCK, BLOCK // (ways * run), ways, run], [0, 2, 1, 3, 5, 4]

    def _window(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        """The bytes of a tile, as a 2-D view."""
        data, K, sharing = tensors["weight"].view(torch.uint8), self.weight.shape[1], self._sharing
        if self.layout == "sm70":
            return data.view(K, -1)[cols, rows.start * self.bits // 8 : rows.stop * self.bits // 8]
        start, stop, length = (k * sharing * self.bits // 8 for k in (cols.start, cols.stop, K))
        return data.view(-1, length)[rows.start // sharing : rows.stop // sharing, start:stop]
