"""`gptq`: AutoGPTQ's layout, filled by rounding to nearest. See `transposed` for the rest.

qweight  int32 [ceil(K b / 32), N]  each column is one stream of bits, lowest first
scales   in the weight's dtype
g_idx    int32 [K]                  each column's group, which `desc_act` shuffles

Version 1 takes 1 from each zero point. As in GPTQModel, that is one subtraction for the whole word,
so a zero point of 0 borrows from the next and nothing is lost; with 3 bits, each field wraps alone.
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
class Gptq(Transposed):
    symmetric: bool = True
    version: int = 1

    name = "gptq"
    _remedy = "Scale the weight down"
    variants = (
        {},
        {"bits": 2, "group_size": 16, "symmetric": False},
        {"bits": 3, "group_size": 32, "symmetric": False},
        {"bits": 8, "group_size": None, "symmetric": False, "version": 2},
    )

    def __post_init__(self) -> None:
        self._require_choice("bits", (2, 3, 4, 8))
        self._require_choice("symmetric", (True, False))
        self._require_choice("version", (1, 2))
        super().__post_init__()

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        return {
            "qweight": Spec((cdiv(K * self.bits, 32), N), torch.int32),
            **self._table_specs(weight, weight.dtype),
            "g_idx": Spec((K,), torch.int32),
        }

    def _tiles(self, matrix: torch.Tensor) -> Iterator[tuple[slice, slice]]:
        return tiles(matrix)

    def _words(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        words = slice(cols.start * self.bits // 32, cdiv(cols.stop * self.bits, 32))
        return tensors["qweight"].T[rows, words]

    def _load_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        return from_words(self._words(tensors, rows, cols), self.bits, cols.stop - cols.start)

    def _store_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        self._words(tensors, rows, cols).copy_(to_words(codes, self.bits))

    @property
    def _ones(self) -> int:
        """What a word of zero points lacks."""
        return 0xFFFFFFFF // ((1 << self.bits) - 1) * (self.version == 1)

    def _pack_zeros(self, zeros: torch.Tensor) -> torch.Tensor:
        if self.bits == 3:
            return to_words((zeros - int(self.version == 1)) & 7, 3)
        return to_words(zeros, self.bits) - self._ones

    def _unpack_zeros(self, words: torch.Tensor, N: int) -> torch.Tensor:
        if self.bits == 3:
            return (from_words(words, 3, N) + int(self.version == 1)) & 7
        return from_words(words + self._ones, self.bits, N)

    def _calibrate(self, lo: torch.Tensor, hi: torch.Tensor, K: int) -> tuple[torch.Tensor, ...]:
        dtype, lo, hi = lo.dtype, lo.float().clamp(max=0), hi.float().clamp(min=0)
        if self.symmetric:
            hi = torch.maximum(-lo, hi)
            lo = -hi
        steps = hi.new_full((1,), (1 << self.bits) - 1)
        empty = ((hi - lo) / steps).to(dtype) == 0
        lo, hi = lo.masked_fill(empty, -1), hi.masked_fill(empty, 1)
        scale = (hi - lo) / steps
        if self.symmetric:
            return scale, torch.full_like(scale, 1 << (self.bits - 1))
        return scale, (-lo / scale).round().minimum(steps)

    def _quantize(self, w: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        """The peer's quantizer rounds the weight, and its packer finds the code once more."""
        code = ((w / scale).round() + zero).clamp(0, (1 << self.bits) - 1)
        total = (scale * (code - zero)).to(w.dtype) + zero * scale
        return torch.where(total.isfinite(), (total / scale.to(w.dtype)).round(), code)

    def _scheme(self) -> "GptqAwqParams":
        from weightpress.kernels.codecs.gptq_awq.layout import GptqAwqParams

        return GptqAwqParams(
            self.name, self.bits, self.group_size or 0, self.symmetric, self.version == 1
        )
