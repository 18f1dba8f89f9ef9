"""What the sparse formats share on the way to a `QuantizedWeight` and back."""

from abc import abstractmethod
from typing import ClassVar

import torch

from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.quant.elements import ELEMENTS
from weightpress.quant.weight import QData, QuantizedWeight
from weightpress.specs import Spec, Tensors, dtype_name


def element_of(dtype: torch.dtype) -> str:
    """The name of the element type for values of this dtype."""
    for element in ELEMENTS.values():
        if element.dtype == dtype and element.bits > 4:
            return element.name
    raise InputError(
        f"a matmul needs weights in bfloat16, float16, float32 or e4m3, got {dtype_name(dtype)}"
    )


class UnstructuredFormat(Format):
    """A format whose nonzeros may lie anywhere. It is unpacked and packed by slabs of rows."""

    example_sparsity: ClassVar[float]

    sparse = True
    variable_size = True

    @abstractmethod
    def _stored_rows(self, tensors: Tensors, rows: slice) -> Tensors:
        """What the decoders need to decode these rows of a matrix."""

    def check_output(self, dtype: torch.dtype) -> None:
        """Every dtype will do."""

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        (N, K), device = weight.shape, tensors["row_offsets"].device

        def read(rows: slice) -> torch.Tensor:
            slab = torch.empty((rows.stop - rows.start, K), dtype=weight.dtype, device=device)
            if use_kernels:
                job = self.decoder(self._stored_rows(tensors, rows), slab)
                job.run(job.default_config)
            else:
                self.decode(self._stored_rows(tensors, rows), slab)
            return slab.view(torch.uint8)

        return QuantizedWeight("bitmask", element_of(weight.dtype), N, K, device, (QData(read),))

    def _encode_slabs(self, weight: QuantizedWeight) -> list[Tensors]:
        """Each slab of rows, encoded apart. An empty weight is one slab."""
        self._require_unscaled(weight)
        if slabs := [self.encode(weight.codes(rows)) for rows in weight.slabs()]:
            return slabs
        dtype = ELEMENTS[weight.element].dtype
        return [self.encode(torch.empty(weight.N, weight.K, dtype=dtype, device=weight.device))]

    def example(self, weight: Spec, generator: torch.Generator) -> torch.Tensor:
        shape, device = weight.shape, generator.device
        dropped = torch.rand(shape, generator=generator, device=device) < self.example_sparsity
        return super().example(weight, generator).masked_fill_(dropped, 0)
