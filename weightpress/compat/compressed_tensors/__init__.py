"""compressed-tensors' sparse compressors, as they were in 0.14, over `bitmask` and `sparse24`."""

from weightpress.compat.compressed_tensors._compressors import (
    BitmaskCompressor,
    Sparse24BitMaskCompressor,
)
from weightpress.compat.compressed_tensors._configs import BitmaskConfig, Sparse24BitMaskConfig
from weightpress.compat.compressed_tensors._functions import (
    bitmask_compress,
    bitmask_decompress,
    get_24_bytemasks,
    pack_bitmasks,
    sparse24_bitmask_compress,
    sparse24_bitmask_decompress,
    unpack_bitmasks,
)
from weightpress.compat.compressed_tensors._tensors import BitmaskTensor, Sparse24BitMaskTensor

__all__ = [
    "BitmaskCompressor",
    "BitmaskConfig",
    "BitmaskTensor",
    "Sparse24BitMaskCompressor",
    "Sparse24BitMaskConfig",
    "Sparse24BitMaskTensor",
    "bitmask_compress",
    "bitmask_decompress",
    "get_24_bytemasks",
    "pack_bitmasks",
    "sparse24_bitmask_compress",
    "sparse24_bitmask_decompress",
    "unpack_bitmasks",
]
