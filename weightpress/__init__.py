"""Triton kernels that compress model weights. What this module exports is the public API."""

from weightpress._version import __version__
from weightpress.calibration.settings import Calibration
from weightpress.checkpoint.compress import compress
from weightpress.checkpoint.convert import convert
from weightpress.checkpoint.decompress import decompress
from weightpress.checkpoint.inspect import inspect
from weightpress.checkpoint.verify import verify
from weightpress.encoding import encode
from weightpress.engines.evaluate import evaluate
from weightpress.engines.keep_packed import keep_packed
from weightpress.engines.load_model import load_model
from weightpress.engines.pack_model import pack_model
from weightpress.errors import WeightpressError
from weightpress.formats.registry import list_formats
from weightpress.matmul import grouped_linear, linear
from weightpress.nn.embedding import Embedding, EmbeddingBag
from weightpress.nn.linear import Linear
from weightpress.ops import decode
from weightpress.packed import Packed, from_tensors
from weightpress.prepared import Prepared, cat, prepare
from weightpress.stacks import stack
from weightpress.sweep.api import tune

__all__ = [
    "Calibration",
    "Embedding",
    "EmbeddingBag",
    "Linear",
    "Packed",
    "Prepared",
    "WeightpressError",
    "__version__",
    "cat",
    "compress",
    "convert",
    "decode",
    "decompress",
    "encode",
    "evaluate",
    "from_tensors",
    "grouped_linear",
    "inspect",
    "keep_packed",
    "linear",
    "list_formats",
    "load_model",
    "pack_model",
    "prepare",
    "stack",
    "tune",
    "verify",
]
