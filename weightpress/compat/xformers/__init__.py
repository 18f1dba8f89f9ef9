"""xformers' Sputnik CSR matrices, as they were in 0.0.33, over the `csr` format."""

from weightpress.compat.xformers._masks import (
    AttentionMask,
    _create_random_sparsity,
    maybe_sparsify,
)
from weightpress.compat.xformers._sparse import SparseCS, _dense_to_sparse

__all__ = [
    "AttentionMask",
    "SparseCS",
    "_create_random_sparsity",
    "_dense_to_sparse",
    "maybe_sparsify",
]
