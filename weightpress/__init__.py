"""Triton kernels that compress model weights. What this module exports is the public API."""

from weightpress._version import __version__
from weightpress.checkpoint.compress import compress
from weightpress.checkpoint.decompress import decompress
from weightpress.checkpoint.inspect import inspect
from weightpress.checkpoint.verify import verify
from weightpress.errors import WeightpressError
from weightpress.formats.registry import list_formats
from weightpress.nn.embedding import Embedding, EmbeddingBag
from weightpress.ops import decode, encode
from weightpress.packed import Packed, from_tensors

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "Packed",
    "WeightpressError",
    "__version__",
    "compress",
    "decode",
    "decompress",
    "encode",
    "from_tensors",
    "inspect",
    "list_formats",
    "verify",
]
