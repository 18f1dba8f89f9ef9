"""What `int2` to `int8`, `int8-plain` and `fp8` share: kernels, and a packer for the last two."""

from typing import TYPE_CHECKING

import torch

from weightpress.formats.common.packer import Packer
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.quant.scheme import QParams
from weightpress.specs import Spec, Tensors

if TYPE_CHECKING:
    from weightpress.kernels.codecs.scaled.codec import Codec, ScaledParams


class BytePacker(Packer):
    """One code to a byte. A scale for the whole tensor is stored in 1-D."""

    def specs(self) -> dict[str, Spec]:
        table = self.table_shape if self.scheme.granularity.rows else (1,)
        specs = {
            "weight": Spec(self.weight.shape, self.scheme.element.dtype),
            "weight_scale": Spec(table, self.weight.dtype),
        }
        return (
            specs | {"weight_zero_point": Spec(table, torch.int8)} if self.stores_zeros else specs
        )

    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        tensors["weight"][rows, cols] = codes

    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        return tensors["weight"][rows, cols]

    def write_qparams(self, tensors: Tensors, qparams: QParams) -> None:
        tensors["weight_scale"].view(self.table_shape).copy_(qparams.scales)
        if qparams.zeros is not None:
            tensors["weight_zero_point"].view(self.table_shape).copy_(qparams.zeros)

    def read_qparams(self, tensors: Tensors) -> QParams:
        zeros = tensors["weight_zero_point"].view(self.table_shape) if self.stores_zeros else None
        return QParams(self.weight, tensors["weight_scale"].view(self.table_shape), zeros)


def scaled_params(format: QuantizedFormat, codec: "Codec") -> "ScaledParams":
    """The format as the kernels in `kernels/codecs/scaled` see it."""
    from weightpress.kernels.codecs.scaled.codec import ScaledParams

    scheme = format.scheme
    rows, columns = scheme.granularity.rows, scheme.granularity.columns
    return ScaledParams(format.name, codec, rows, columns, scheme.symmetric)
