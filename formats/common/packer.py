"""Packers: where a format keeps codes, scales and zero points. A packer never rounds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch

from weightpress.bits import cdiv, from_words, tiles, to_words
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.weight import StoredCodes
from weightpress.specs import FLOATS, Spec, Tensors, allocate


@dataclass(frozen=True)
class Packer(ABC):
    """The stored tensors of one weight. The defaults are those of compressed-tensors."""

    scheme: Scheme
    weight: Spec

    scale_name: ClassVar[str] = "weight_scale"
    # The dtypes that the scales may be stored in, besides the one in `specs`.
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOATS

    @property
    def bits(self) -> int:
        return self.scheme.element.bits

    @property
    def table_shape(self) -> tuple[int, ...]:
        return self.scheme.granularity.table_shape(self.weight.shape)

    @property
    def stores_zeros(self) -> bool:
        return not self.scheme.symmetric

    @abstractmethod
    def specs(self) -> dict[str, Spec]:
        """The tensors that `encode` gives, the codes first."""

    @abstractmethod
    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        """Store one of `tiles`, or a slab that starts at a multiple of 16 rows, in their order."""

    @abstractmethod
    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        """The codes of one of `tiles`, or of any whole rows."""

    def write_qparams(self, tensors: Tensors, qparams: QParams) -> None:
        """Fill every tensor but the codes."""
        tensors["weight_scale"].view(self.table_shape).copy_(qparams.scales)
        if qparams.zeros is not None:
            tensors["weight_zero_point"].view(self.table_shape).copy_(qparams.zeros)

    def read_qparams(self, tensors: Tensors) -> QParams:
        zeros = tensors["weight_zero_point"].view(self.table_shape) if self.stores_zeros else None
        return QParams(self.weight, tensors["weight_scale"].view(self.table_shape), zeros)

    def stored_codes(self, tensors: Tensors) -> StoredCodes:
        """The codes as the repacking kernel reads them. By default, each row is a bit stream."""
        data = tensors[next(iter(self.specs()))].view(torch.uint8)
        return StoredCodes(data, self.bits, 0, 8 * data.shape[1])

    def tiles(self, matrix: torch.Tensor) -> Iterator[tuple[slice, slice]]:
        """The rows and columns of bounded tiles that cover the weight."""
        return tiles(matrix)

    def specs_with(self, scales: torch.Tensor | None) -> dict[str, Spec]:
        """`specs`, with the dtype of these scales if it is one of `scale_dtypes`."""
        specs = self.specs()
        if scales is not None and scales.dtype in self.scale_dtypes:
            specs[self.scale_name] = specs[self.scale_name]._replace(dtype=scales.dtype)
        return specs

    def pack(
        self, qparams: QParams, pieces: Iterable[tuple[slice, slice, torch.Tensor]]
    ) -> Tensors:
        """New tensors that hold the parameters, and the codes of each (rows, columns, codes)."""
        tensors = allocate(self.specs_with(qparams.scales), qparams.scales.device)
        if self.stores_zeros and qparams.zeros is None:
            qparams = qparams._replace(zeros=torch.zeros_like(qparams.scales, dtype=torch.int8))
        self.write_qparams(tensors, qparams)
        for rows, cols, codes in pieces:
            self.write_codes(tensors, rows, cols, codes)
        return tensors


class WordPacker(Packer):
    """Signed integers, made unsigned by `offset`. Each row is one bit stream in int32 words."""

    @property
    def offset(self) -> int:
        return 1 << (self.bits - 1)

    def to_words(self, codes: torch.Tensor) -> torch.Tensor:
        return to_words(codes.view(torch.uint8) + self.offset, self.bits)

    def from_words(self, words: torch.Tensor, count: int) -> torch.Tensor:
        return (from_words(words, self.bits, count) - self.offset).view(torch.int8)

    def _streams(self, tensors: Tensors) -> torch.Tensor:
        """The codes' words, as a view [N, words of a row]."""
        return tensors["weight_packed"]

    def _words(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        words = slice(cols.start * self.bits // 32, cdiv(cols.stop * self.bits, 32))
        return self._streams(tensors)[rows, words]

    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        self._words(tensors, rows, cols).copy_(self.to_words(codes))

    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        return self.from_words(self._words(tensors, rows, cols), cols.stop - cols.start)
