"""What `int2` to `int8`, `int8-plain` and `fp8` share: kernels, and a packer for the last two."""

from typing import TYPE_CHECKING, ClassVar

import torch

from weightpress.autotune.space import Job
from weightpress.formats.common.packer import Packer
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.quant.granularity import Granularity
from weightpress.specs import Spec, Tensors

if TYPE_CHECKING:
    from weightpress.kernels.codecs.scaled.codec import ScaledParams

STRATEGIES = {"channel": Granularity(1, None), "tensor": Granularity(None, None)}


class BytePacker(Packer):
    """One code to a byte. A scale for the whole tensor is stored in 1-D."""

    def specs(self) -> dict[str, Spec]:
        table = self.table_shape if self.scheme.granularity.rows else (1,)
        specs = {
            "weight": Spec(self.weight.shape, self.scheme.element.dtype),
            "weight_scale": Spec(table, self.weight.dtype),
        }
        if self.stores_zeros:
            specs["weight_zero_point"] = Spec(table, torch.int8)
        return specs

    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        tensors["weight"][rows, cols] = codes

    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        return tensors["weight"][rows, cols]


class ScaledFormat(QuantizedFormat):
    """A format that the kernels of `kernels/codecs/scaled` encode and decode."""

    bits: ClassVar[int]

    def packer(self, weight: Spec) -> Packer:
        return BytePacker(self.scheme, weight)

    def _kernel_params(self) -> "ScaledParams":
        from weightpress.kernels.codecs.scaled import fp8, int8_plain, int_packed
        from weightpress.kernels.codecs.scaled.codec import ScaledParams

        byte_codecs = {"fp8": fp8.CODEC, "int8-plain": int8_plain.CODEC}
        codec, scheme = byte_codecs.get(self.name, int_packed.CODECS[self.bits]), self.scheme
        rows, columns = scheme.granularity.rows, scheme.granularity.columns
        return ScaledParams(self.name, codec, rows, columns, scheme.symmetric)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.scaled.dispatch import encoder

        return encoder(self._kernel_params(), weight, lambda: self._allocate(weight))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.scaled.dispatch import decoder

        return decoder(self._kernel_params(), tensors, out)
