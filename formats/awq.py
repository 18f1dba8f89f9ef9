"""`awq`: AutoAWQ's GEMM layout, filled by rounding to nearest. `common/gptq_awq.py` has the rest.

qweight  int32 [K, ceil(N / 8)]  nibbles 0 to 7 of a word hold its rows 0, 2, 4, 6, 1, 3, 5 and 7
qzeros                           packed likewise
scales   float16                 all arithmetic is in float16, whatever the weight's dtype
"""

from collections.abc import Iterator

import torch

from weightpress.bits import cdiv, tiles
from weightpress.formats.common.gptq_awq import GptqAwqFormat, GptqAwqPacker
from weightpress.formats.common.validation import require_options
from weightpress.quant.elements import INT
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.subnormal_scales import FP16_ULP
from weightpress.specs import Spec, Tensors


class AwqScheme(Scheme):
    """AutoAWQ's rounding, except for the groups that it would clip or wipe.

    AutoAWQ does not widen a group's range to hold 0, but clamps the zero point as if it did. So we
    widen a range that ends over half a step from 0. It also takes a range to be at least 1e-5,
    which we do not for one under half of that.
    """

    def choose_qparams(self, weight: torch.Tensor) -> QParams:
        lo, hi = (table.float() for table in self.granularity.min_max(weight))
        if weight.shape[1] % (self.granularity.columns or 1):  # a short group is padded with zeros
            lo[:, -1].clamp_(max=0)
            hi[:, -1].clamp_(min=0)
        lo, hi = lo.masked_fill(31 * lo > hi, 0), hi.masked_fill(31 * hi < lo, 0)
        lo, hi = lo.half(), hi.half()
        extents = hi - lo
        tiny = (extents > 0) & (extents < 84 * FP16_ULP)  # 7 more ulps round their scales up
        extents = torch.where(tiny, extents + 7 * FP16_ULP, extents.clamp(min=1e-5))
        scales = extents / hi.new_full((1,), self.element.max - self.element.min)
        zeros = self.element.to_codes(self.element.min - (lo / scales).round())
        return QParams(Spec.of(weight), scales, zeros)

    def _quantize(self, w: torch.Tensor, qparams: QParams) -> torch.Tensor:
        zeros = 0 if qparams.zeros is None else qparams.zeros.half()
        return self.element.to_codes((w.half() / qparams.scales).round_().add_(zeros))


class AwqPacker(GptqAwqPacker):
    layout = "awq"

    def specs(self) -> dict[str, Spec]:
        N, K = self.weight.shape
        return {"qweight": Spec((K, cdiv(N, 8)), torch.int32), **self._table_specs(torch.float16)}

    def tiles(self, matrix: torch.Tensor) -> Iterator[tuple[slice, slice]]:
        return ((rows, cols) for cols, rows in tiles(matrix.T))

    def to_words(self, codes: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 8), value=-self.offset)
        words = padded.reshape(len(codes), padded.shape[1] // 8, 4, 2)
        return super().to_words(words.mT.flatten(1))

    def from_words(self, words: torch.Tensor, count: int) -> torch.Tensor:
        padded = super().from_words(words, 8 * words.shape[1])
        return padded.reshape(*words.shape, 2, 4).mT.flatten(1)[:, :count]

    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        tensors["qweight"][cols, rows.start // 8 : cdiv(rows.stop, 8)] = self.to_words(codes.T)

    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        words = tensors["qweight"][cols, rows.start // 8 : cdiv(rows.stop, 8)]
        return self.from_words(words, rows.stop - rows.start // 8 * 8).T[rows.start % 8 :]


class Awq(GptqAwqFormat):
    name = "awq"
    _remedy = "Use int4 or gptq"
    variants = ({}, {"group_size": None})

    def __post_init__(self) -> None:
        require_options(self, bits=(4,))
        super().__post_init__()

    @property
    def scheme(self) -> Scheme:
        return AwqScheme(INT[4], Granularity(1, self.group_size), symmetric=False)

    def packer(self, weight: Spec) -> AwqPacker:
        return AwqPacker(self.scheme, weight)
