"""What the sparse formats share when they meet a compute layout."""

from collections.abc import Callable

import torch

from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec, Tensors, dtype_name
from weightpress.layouts.tensor_core.layout import ELEMENTS, bits_of
from weightpress.quant.weight import QData, QuantizedWeight


def element_of(dtype: torch.dtype) -> str:
    """The compute layouts' name for values of this dtype."""
    for element, held in ELEMENTS.items():
        if held == dtype and bits_of(element) > 4:
            return element
    raise InputError(
        f"a matmul needs weights in bfloat16, float16, float32 or e4m3, got {dtype_name(dtype)}"
    )


def scattered_contents(
    format: Format,
    rows_of: Callable[[slice], Tensors],
    weight: Spec,
    device: torch.device,
    kernels: bool,
) -> QuantizedWeight:
    """The contents of a weight whose nonzeros lie anywhere. `rows_of` stores some of its rows."""
    N, K = weight.shape

    def read(rows: slice) -> torch.Tensor:
        slab = torch.empty((rows.stop - rows.start, K), dtype=weight.dtype, device=device)
        if kernels:
            job = format.decoder(rows_of(rows), slab)
            job.run(job.default_config)
        else:
            format.decode(rows_of(rows), slab)
        return slab.view(torch.uint8)

    return QuantizedWeight("bitmask", element_of(weight.dtype), N, K, device, (QData(read),))


def encoded_slabs(format: Format, contents: QuantizedWeight) -> list[Tensors]:
    """Each slab of rows in the format; at least one."""
    if slabs := [format.encode(contents.codes(rows)) for rows in contents.slabs()]:
        return slabs
    dtype = ELEMENTS[contents.element]
    return [format.encode(torch.empty(contents.N, contents.K, dtype=dtype, device=contents.device))]
