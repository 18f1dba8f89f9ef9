"""What `gptq` and `awq` share: unsigned codes and zero points, stored for the transposed weight.

qweight  int32                             the codes, packed as each format says
qzeros   int32 [groups, ceil(N b / 32)]    the zero points, packed along N
scales   float [groups, N]

A weight decodes as `(code - zero) * scale`. Fields beyond N or K are 0.
"""

from typing import TYPE_CHECKING, ClassVar

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.packer import WordPacker
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.int_packed import WIDTHS
from weightpress.quant.scheme import QParams
from weightpress.quant.weight import QuantizedWeight, StoredCodes
from weightpress.specs import Spec, Tensors

if TYPE_CHECKING:
    from weightpress.kernels.codecs.gptq_awq.layout import GptqAwqParams


class GptqAwqPacker(WordPacker):
    scale_name = "scales"
    stores_zeros = True  # also for a symmetric scheme
    layout: ClassVar[str]  # as the kernels' `position` names it

    def _pack_zeros(self, zeros: torch.Tensor) -> torch.Tensor:
        """Zero points [groups, N] as qzeros."""
        return self.to_words(zeros)

    def _unpack_zeros(self, words: torch.Tensor) -> torch.Tensor:
        return self.from_words(words, self.weight.shape[0])

    def _table_specs(self, scale_dtype: torch.dtype) -> dict[str, Spec]:
        N, K = self.weight.shape
        groups = self.table_shape[1] if K else 0
        return {
            "qzeros": Spec((groups, cdiv(N * self.bits, 32)), torch.int32),
            "scales": Spec((groups, N), scale_dtype),
        }

    def write_qparams(self, tensors: Tensors, qparams: QParams) -> None:
        assert qparams.zeros is not None
        tensors["scales"].copy_(qparams.scales.T)
        tensors["qzeros"].copy_(self._pack_zeros(qparams.zeros.T))

    def read_qparams(self, tensors: Tensors) -> QParams:
        zeros = self._unpack_zeros(tensors["qzeros"]).T
        return QParams(self.weight, tensors["scales"].T, zeros, groups=tensors.get("g_idx"))

    def stored_codes(self, tensors: Tensors) -> StoredCodes:
        from weightpress.kernels.codecs.gptq_awq.layout import position

        data, width = tensors["qweight"].view(torch.uint8), tensors["qweight"].shape[1]
        return StoredCodes(data, self.bits, -self.offset, width, position, self.layout)


class GptqAwqFormat(QuantizedFormat):
    bits: int = 4
    group_size: int | None = 128

    def __post_init__(self) -> None:
        size = self.group_size
        if size is not None and (type(size) is not int or size < 1 or (size % 32 and size != 16)):
            raise InputError(
                f"{self.name}: option group_size must be 16, a multiple of 32, or None for one "
                f"scale per row, got {size!r}"
            )

    def _kernel_params(self) -> "GptqAwqParams":
        from weightpress.kernels.codecs.gptq_awq.layout import GptqAwqParams

        symmetric, lowered = self.scheme.symmetric, self.options.get("version") == 1
        return GptqAwqParams(self.name, self.bits, self.group_size or 0, symmetric, lowered)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.gptq_awq.encode import encoder

        return encoder(self._kernel_params(), weight, lambda: self._allocate(weight))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.gptq_awq.decode import decoder

        return decoder(self._kernel_params(), tensors, out)

    def _qparams(self, weight: QuantizedWeight) -> QParams | None:
        assert weight.scales is not None
        spec, table = weight.spec, self.packer(weight.spec).table_shape
        if not weight.N:  # without rows, any groups fit
            return QParams(spec, weight.scales.new_empty(table))
        if "g_idx" in self.specs(spec) and weight.scales.shape == table:  # it can list any groups
            return QParams(spec, weight.scales, weight.zeros, groups=weight.column_groups)
        return super()._qparams(weight)

    def _fall_back(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        format = WIDTHS[self.bits](group_size=self.group_size, symmetric=weight.zeros is None)
        return format.from_quantized(weight)
