"""What the sparse formats share on the way to a `QuantizedWeight` and back."""

from collections.abc import Callable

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


def scattered_weight(
    format: Format,
    rows_of: Callable[[slice], Tensors],
    weight: Spec,
    device: torch.device,
    use_kernels: bool,
) -> QuantizedWeight:
    """A weight whose nonzeros lie anywhere. `rows_of` gives the stored tensors of some rows."""
    N, K = weight.shape

    def read(rows: slice) -> torch.Tensor:
        slab = torch.empty((rows.stop - rows.start, K), dtype=weight.dtype, device=device)
        if use_kernels:
            job = format.decoder(rows_of(rows), slab)
            job.run(job.default_config)
        else:
            format.decode(rows_of(rows), slab)
        return slab.view(torch.uint8)

    return QuantizedWeight("bitmask", element_of(weight.dtype), N, K, device, (QData(read),))


def encoded_slabs(format: Format, weight: QuantizedWeight) -> list[Tensors]:
    """Each slab of rows, encoded in the format. An empty weight is one slab."""
    if slabs := [format.encode(weight.codes(rows)) for rows in weight.slabs()]:
        return slabs
    dtype = ELEMENTS[weight.element].dtype
    return [format.encode(torch.empty(weight.N, weight.K, dtype=dtype, device=weight.device))]
