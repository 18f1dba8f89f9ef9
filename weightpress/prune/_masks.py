"""`block_norm_mask`: check the arguments, then run the reference or the tuned kernels."""

import math
import operator
from collections.abc import Sequence
from numbers import Real

import torch

from weightpress.backends import resolve_backend, without_autocast
from weightpress.bits import cdiv
from weightpress.errors import InputError
from weightpress.ops import run_exact
from weightpress.packed import require_tensor
from weightpress.prune._reference import Block, block_mask
from weightpress.specs import Spec

NORMS = ("L1", "L2")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@without_autocast
def block_norm_mask(
    data: torch.Tensor,
    level: float,
    block_shape: Sequence[int],
    zeros_per_block: int,
    norm: str = "L1",
    backend: str = "auto",
) -> torch.Tensor:
    """An int8 mask shaped like `data`, in which 1 keeps an element.

    Blocks are ranked by their mean `abs(x)` ("L1") or `x * x` ("L2"). In the lowest fraction
    `level` of them, the `zeros_per_block` smallest elements are dropped. Among equals the lower
    index is dropped first, and NaN ranks highest.
    """
    matrix = _as_matrix(require_tensor(data, "data"))
    h, w = require_block(block_shape)
    zeros = _require_zeros(zeros_per_block, h * w)
    level = _require_level(level)
    if norm not in NORMS:
        raise InputError(f"norm must be 'L1' or 'L2', got {norm!r}")
    backend = resolve_backend(backend, data.device)

    N, K = matrix.shape
    count = round(level * (cdiv(N, h) * cdiv(K, w)))
    if count == 0 or zeros == 0:
        return data.new_ones(data.shape, dtype=torch.int8)
    # Shrink a block that overhangs the matrix, where that only removes padding at the block's end.
    h = min(h, N)
    w = min(w, K) if h == 1 else w
    task = (matrix, (h, w), count, min(zeros, h * w), norm == "L2")
    if backend == "torch":
        return block_mask(*task).view(data.shape)
    from weightpress.kernels.pruning.block_norm import masker

    return run_exact(masker(*task), lambda: block_mask(*task)).view(data.shape)


def require_block(shape: Sequence[int]) -> Block:
    try:
        h, w = map(operator.index, shape)
    except (TypeError, ValueError):
        h = w = 0
    if h < 1 or w < 1:
        raise InputError(f"sparse_block_shape must be two positive integers, got {shape!r}")
    return h, w


def _require_zeros(zeros: int, elements: int) -> int:
    if not (hasattr(zeros, "__index__") and 0 <= zeros <= elements and zeros == int(zeros)):
        raise InputError(
            f"zeros_per_block must be an integer from 0 to the block's {elements} elements, "
            f"got {zeros!r}"
        )
    return int(zeros)


def _require_level(level: object) -> float:
    if isinstance(level, torch.Tensor) and level.numel() == 1:
        level = level.item()
    if not isinstance(level, Real) or math.isnan(level) or level < 0:
        raise InputError(f"sparsity_level must be a number of at least 0, got {level!r}")
    return min(float(level), 1.0)


def _as_matrix(data: torch.Tensor) -> torch.Tensor:
    spec, matrix = Spec.of(data), data.squeeze()
    if data.dtype not in _DTYPES:
        raise InputError(f"pruning needs bfloat16, float16, float32 or float64, got {spec}")
    if matrix.ndim > 2:
        raise InputError(f"pruning needs at most two axes longer than 1, got {spec}")
    return matrix if matrix.ndim == 2 else matrix.view(1, matrix.numel())
