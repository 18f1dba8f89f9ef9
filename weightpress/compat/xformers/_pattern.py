"""The sparsity pattern that a batch of CSR matrices shares, and differentiable operations on it.

Values are [B, nonzeros]. Only `to_dense` builds a tensor the size of the dense matrix.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from weightpress.bits import tile_size
from weightpress.formats.csr import Csr, longest_first, rows_of
from weightpress.ops import decode
from weightpress.packed import Packed
from weightpress.specs import Spec, Tensors


@dataclass(frozen=True, eq=False)
class Pattern:
    """Index arrays that are known to be valid for `shape`."""

    shape: torch.Size
    row_indices: torch.Tensor
    row_offsets: torch.Tensor
    column_indices: torch.Tensor

    @classmethod
    def of(cls, shape: tuple[int, ...], offsets: torch.Tensor, columns: torch.Tensor) -> "Pattern":
        return cls(torch.Size(shape), longest_first(offsets), offsets, columns)

    @property
    def arrays(self) -> Tensors:
        names = "row_indices", "row_offsets", "column_indices"
        return {name: getattr(self, name) for name in names}

    @functools.cached_property
    def rows(self) -> torch.Tensor:
        """The row of each entry."""
        with torch.inference_mode(False):  # a later backward pass may need what is cached
            return rows_of(self.row_offsets, slice(0, len(self.column_indices))).long()

    @functools.cached_property
    def transposed(self) -> tuple["Pattern", torch.Tensor]:
        """The transpose's pattern, and for each of its entries the index in this pattern."""
        with torch.inference_mode(False):
            columns, order = self.column_indices.sort(stable=True)
            edges = torch.arange(self.shape[1] + 1, dtype=torch.int32, device=columns.device)
            offsets = torch.searchsorted(columns, edges, out_int32=True)
            return Pattern.of(self.shape[::-1], offsets, self.rows[order].int()), order

    def same_as(self, other: "Pattern") -> bool:
        return self is other or (
            self.shape == other.shape
            and torch.equal(self.row_offsets, other.row_offsets)
            and torch.equal(self.column_indices, other.column_indices)
        )

    def to(self, device: torch.device | str | int) -> "Pattern":
        moved = {name: array.to(device) for name, array in self.arrays.items()}
        return self if moved["row_offsets"] is self.row_offsets else Pattern(self.shape, **moved)

    def keep(self, kept: torch.Tensor) -> "Pattern":
        """The pattern of only those entries where `kept` is true."""
        before = torch.nn.functional.pad(kept.cumsum(0, dtype=torch.int32), (1, 0))
        return Pattern.of(self.shape, before[self.row_offsets], self.column_indices[kept])

    def pick(self, dense: torch.Tensor) -> torch.Tensor:
        """The elements of [B, M, N] at these positions."""
        return dense[:, self.rows, self.column_indices]


class _ToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: torch.Tensor) -> torch.Tensor:
        ctx.pattern = pattern
        dense = values.new_empty((len(values), *pattern.shape))
        stored = values.detach().resolve_conj().resolve_neg().contiguous()
        for row, out in zip(stored, dense, strict=True):
            decode(Packed(Csr(), {"values": row, **pattern.arrays}, Spec.of(out)), out=out)
        return dense

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, ctx.pattern.pick(grad)


class _Spmm(torch.autograd.Function):
    """SpMM: the sparse matrices [B, M, N] times the dense `b` [B, N, P]."""

    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(values, b)
        (B, N, P), M = b.shape, pattern.shape[0]
        if not values.numel() or not P:
            return b.new_zeros((B, M, P))
        # An output row is a weighted sum of b's rows. embedding_bag adds them in a fixed order,
        # which index_add does not.
        batch = torch.arange(B, device=b.device)[:, None]
        sums = torch.nn.functional.embedding_bag(
            (pattern.column_indices + batch * N).flatten(),
            _wide(b).reshape(B * N, P),
            (pattern.row_offsets[:-1] + batch * values.shape[1]).flatten(),
            mode="sum",
            per_sample_weights=_wide(values).flatten(),
        )
        return sums.view(B, M, P).to(b.dtype, copy=True)  # autograd forbids writing to a view

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (values, b), (_, for_values, for_b) = ctx.saved_tensors, ctx.needs_input_grad
        grad_values = sddmm(ctx.pattern, grad, b) if for_values else None
        grad_b = _transposed_spmm(ctx.pattern, values, grad) if for_b else None
        return None, grad_values, grad_b


class _Sddmm(torch.autograd.Function):
    """SDDMM: for each entry (m, n), row m of `a` [B, M, D] dot row n of `b` [B, N, D]."""

    @staticmethod
    def forward(ctx: Any, pattern: Pattern, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(a, b)
        B, _, D = a.shape
        values = a.new_empty((B, len(pattern.rows)))
        left, right = _wide(a).contiguous(), _wide(b).contiguous()
        step = max(tile_size(a.device) // max(B * D, 1), 1)
        for start in range(0, values.shape[1], step):
            part = slice(start, start + step)
            products = left[:, pattern.rows[part]].mul_(right[:, pattern.column_indices[part]])
            values[:, part] = products.sum(2)
        return values

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (a, b), (_, for_a, for_b) = ctx.saved_tensors, ctx.needs_input_grad
        grad_a = spmm(ctx.pattern, grad, b) if for_a else None
        grad_b = _transposed_spmm(ctx.pattern, grad, a) if for_b else None
        return None, grad_a, grad_b


to_dense: Callable[[Pattern, torch.Tensor], torch.Tensor] = _ToDense.apply
spmm: Callable[[Pattern, torch.Tensor, torch.Tensor], torch.Tensor] = _Spmm.apply
sddmm: Callable[[Pattern, torch.Tensor, torch.Tensor], torch.Tensor] = _Sddmm.apply


def softmax(pattern: Pattern, values: torch.Tensor) -> torch.Tensor:
    """The softmax over the stored entries of each row."""
    B, (M, N), wide, rows = len(values), pattern.shape, _wide(values), pattern.rows
    maxima = wide.new_full((B, M), -torch.inf)
    maxima.scatter_reduce_(1, rows.expand(B, -1), wide.detach(), "amax")
    powers = (wide - maxima[:, rows]).exp()
    sums = spmm(pattern, powers, wide.new_ones((B, N, 1)))
    return (powers / sums[:, rows, 0]).to(values.dtype)


def _transposed_spmm(pattern: Pattern, values: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    transposed, order = pattern.transposed
    return spmm(transposed, values[:, order], b)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
