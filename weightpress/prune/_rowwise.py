"""`rowwise_prune`: a drop-in for `torch._rowwise_prune`, over the `rowwise` format."""

import torch

from weightpress.backends import Backend
from weightpress.errors import InputError
from weightpress.formats.rowwise import DTYPES, Rowwise
from weightpress.ops import encode_as
from weightpress.packed import require_dtype, require_tensor
from weightpress.prune._errors import InputRuntimeError, UnsupportedDtypeError
from weightpress.specs import Spec


def rowwise_prune(
    weight: torch.Tensor,
    mask: torch.Tensor,
    index_dtype: torch.dtype | None = None,
    *,
    compressed_indices_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows of `weight` where `mask` is true, and each row's index among them or -1.

    `compressed_indices_dtype` is torch's name for `index_dtype`, which is int32 by default.
    """
    weight, mask = require_tensor(weight, "weight"), require_tensor(mask, "mask")
    try:
        if index_dtype and compressed_indices_dtype:
            raise InputError("give index_dtype or compressed_indices_dtype, not both")
        dtype = require_dtype(index_dtype or compressed_indices_dtype or torch.int32)
        format = Rowwise(mask=mask, index_dtype=dtype)
        format.check(Spec.of(weight))
    except InputError as error:
        kind = InputRuntimeError if weight.dtype in DTYPES else UnsupportedDtypeError
        raise kind(*error.args) from None
    tensors = encode_as(format, weight, backend).tensors
    return tensors["weight"], tensors["mapping"]
