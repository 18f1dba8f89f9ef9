"""Attention masks: dense ones, the choice between dense and sparse, and random patterns."""

from typing import Self

import torch

from weightpress.bits import nonzero
from weightpress.compat.xformers._checks import Device, require_floats, require_rank
from weightpress.compat.xformers._sparse import SparseCS
from weightpress.errors import InputError
from weightpress.packed import require_tensor
from weightpress.specs import Spec

_MAX_DENSITY = 0.30


class AttentionMask:
    """A dense additive mask [B, M, N]: 0 where attention goes, and -inf where it does not."""

    is_sparse = False

    def __init__(self, additive_mask: torch.Tensor, is_causal: bool = False) -> None:
        require_floats("AttentionMask", require_tensor(additive_mask, "additive_mask"))
        self.values = additive_mask[None] if additive_mask.ndim == 2 else additive_mask
        self.is_causal = is_causal

    @classmethod
    def from_bool(cls, x: torch.Tensor) -> Self:
        if require_tensor(x, "the mask").dtype != torch.bool:
            raise InputError(f"a dense attention mask must be bool, got {Spec.of(x)}")
        return cls(torch.zeros_like(x, dtype=torch.float32).masked_fill_(~x, -torch.inf))

    def to_bool(self) -> torch.Tensor:
        return ~self.values.isneginf()

    def to(self, device: Device | None = None, dtype: torch.dtype | None = None) -> Self:
        return type(self)(self.values.to(device=device, dtype=dtype), self.is_causal)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim


def maybe_sparsify(matrix: torch.Tensor) -> SparseCS | AttentionMask:
    """A `SparseCS` on the CPU if at most 30% of `matrix` is nonzero, else an additive mask."""
    nonzeros = int(nonzero(require_tensor(matrix, "matrix")).count_nonzero())
    if nonzeros / max(matrix.numel(), 1) > _MAX_DENSITY:
        return AttentionMask.from_bool(matrix)
    return SparseCS(matrix)


def _create_random_sparsity(
    matrix: torch.Tensor, sparsity: float, divisible_by: int = 4
) -> torch.Tensor:
    """Zero the same random positions of each matrix, keeping a multiple of `divisible_by`."""
    require_rank(matrix, "_create_random_sparsity", 3)
    if not isinstance(divisible_by, int) or divisible_by < 1:
        raise InputError(f"divisible_by must be a positive integer, got {divisible_by!r}")
    if not len(matrix):
        return matrix.clone()
    kept = torch.rand_like(matrix[0], dtype=torch.float32) > sparsity
    ordinal = kept.flatten().cumsum(0).view(kept.shape)
    kept &= ordinal <= kept.sum() // divisible_by * divisible_by
    return torch.where(kept, matrix, matrix.new_zeros(()))
