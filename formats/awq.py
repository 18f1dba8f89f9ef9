"""`awq`: AutoAWQ's GEMM layout, filled by rounding to nearest. See `transposed` for the rest.

qweight  int32 [K, ceil(N / 8)]  nibbles 0 to 7 of a word hold its rows 0, 2, 4, 6, 1, 3, 5 and 7
qzeros                           packed likewise
scales   float16                 all arithmetic is in float16, whatever the weight's dtype
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from weightpress.bits import cdiv, tiles
from weightpress.formats.base import Spec, Tensors
from weightpress.formats.common.gptq_awq import Transposed, from_words, to_words

if TYPE_CHECKING:
    from weightpress.kernels.codecs.gptq_awq.layout import GptqAwqParams


@dataclass(frozen=True, kw_only=True)
class Awq(Transposed):
    name = "awq"
    _remedy = "Use int4 or gptq"
    variants = ({}, {"group_size": None})

    def __post_init__(self) -> None:
        self._require_choice("bits", (4,))
        super().__post_init__()

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        codes = Spec((K, cdiv(N, 8)), torch.int32)
        return {"qweight": codes, **self._table_specs(weight, torch.float16)}

    def _tiles(self, matrix: torch.Tensor) -> Iterator[tuple[slice, slice]]:
        return ((rows, cols) for cols, rows in tiles(matrix.T))

    def _pack_zeros(self, zeros: torch.Tensor) -> torch.Tensor:
        eights = torch.nn.functional.pad(zeros, (0, -zeros.shape[1] % 8))
        return to_words(eights.reshape(len(zeros), -1, 4, 2).mT.flatten(1), 4)

    def _unpack_zeros(self, words: torch.Tensor, N: int) -> torch.Tensor:
        eights = from_words(words, 4, 8 * words.shape[1])
        return eights.view(len(words), -1, 2, 4).mT.flatten(1)[:, :N]

    def _load_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        words = tensors["qweight"][cols, rows.start // 8 : cdiv(rows.stop, 8)]
        return self._unpack_zeros(words, rows.stop - rows.start // 8 * 8).T[rows.start % 8 :]

    def _store_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        tensors["qweight"][cols, rows.start // 8 : cdiv(rows.stop, 8)] = self._pack_zeros(codes.T)

    def _calibrate(self, lo: torch.Tensor, hi: torch.Tensor, K: int) -> tuple[torch.Tensor, ...]:
        lo, hi = lo.half(), hi.half()
        if K % (self.group_size or K):  # a short group is padded with zeros
            lo[:, -1].clamp_(max=0)
            hi[:, -1].clamp_(min=0)
        scale = (hi - lo).clamp(min=1e-5) / hi.new_full((1,), 15)
        return scale, (-(lo / scale).round()).clamp(0, 15)

    def _quantize(self, w: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        return (w.half() / scale).round() + zero

    def _scheme(self) -> "GptqAwqParams":
        from weightpress.kernels.codecs.gptq_awq.layout import GptqAwqParams

        return GptqAwqParams(self.name, 4, self.group_size or 0, False, False)
