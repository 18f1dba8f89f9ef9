"""xformers' Sputnik CSR matrices, as they were in 0.0.33, over the `csr` format."""

from collections.abc import Sequence
from typing import Self

import torch

from weightpress.bits import nonzero
from weightpress.compat import _pattern
from weightpress.compat._pattern import Pattern
from weightpress.errors import InputError
from weightpress.formats.base import Spec, dtype_name
from weightpress.ops import encode
from weightpress.packed import from_tensors, require_tensor

__all__ = [
    "AttentionMask",
    "SparseCS",
    "_create_random_sparsity",
    "_dense_to_sparse",
    "maybe_sparsify",
]

_Device = torch.device | str | int
_Arrays = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_DENSITY = 0.30


class SparseCS:
    """Matrices [B, M, N] with their nonzeros in the same places. A 2-D `matrix` has B = 1.

    Conversion runs where `matrix` is. The result lies on `device`, by default the CPU.
    """

    def __init__(self, matrix: torch.Tensor, device: _Device | None = None) -> None:
        _require_rank(matrix, "SparseCS", 2, 3)
        pattern, values = _convert(matrix if matrix.ndim == 3 else matrix[None])
        device = "cpu" if device is None else _require_device(device)
        self._pattern, self._values = pattern.to(device), values.to(device)

    @classmethod
    def _of(cls, pattern: Pattern, values: torch.Tensor) -> Self:
        matrix = cls.__new__(cls)
        matrix._pattern, matrix._values = pattern, values
        return matrix

    @classmethod
    def wrap(
        cls,
        shape: Sequence[int],
        values: torch.Tensor,
        row_indices: torch.Tensor,
        row_offsets: torch.Tensor,
        column_indices: torch.Tensor,
        _transp_info: _Arrays | None = None,
    ) -> Self:
        """Check and wrap the arrays of matrices of `shape` (M, N). `_transp_info` is not used."""
        _require_rank(values, "SparseCS.wrap", 2)
        arrays = {
            "values": values[0] if len(values) else values.new_empty(values.shape[1]),
            "row_indices": row_indices,
            "row_offsets": row_offsets,
            "column_indices": column_indices,
        }
        packed = from_tensors("csr", arrays, shape=shape, dtype=values.dtype)
        indices = {name: array for name, array in packed.tensors.items() if name != "values"}
        return cls._of(Pattern(packed.shape, **indices), values)

    @property
    def values(self) -> torch.Tensor:
        """[B, nonzeros]."""
        return self._values

    @property
    def row_indices(self) -> torch.Tensor:
        return self._pattern.row_indices

    @property
    def row_offsets(self) -> torch.Tensor:
        return self._pattern.row_offsets

    @property
    def column_indices(self) -> torch.Tensor:
        return self._pattern.column_indices

    @property
    def _transp_info(self) -> _Arrays:
        """The transpose's three index arrays, and the order in which it holds `values`."""
        pattern, order = self._pattern.transposed
        return pattern.row_indices, pattern.row_offsets, pattern.column_indices, order

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def shape(self) -> torch.Size:
        """(M, N), although `ndim` counts the batch."""
        return self._pattern.shape

    @property
    def ndim(self) -> int:
        return 3

    @property
    def is_sparse(self) -> bool:
        return True

    def to(self, device: _Device) -> Self:
        return self._of(self._pattern.to(_require_device(device)), self._values.to(device))

    def to_dense(self) -> torch.Tensor:
        """[B, M, N]."""
        return _pattern.to_dense(self._pattern, self._values)

    def transpose(self) -> Self:
        pattern, order = self._pattern.transposed
        return self._of(pattern, self._values[:, order])

    def logical_and(self, other: torch.Tensor) -> Self:
        """The bool matrices that are true where both these and the dense `other` are nonzero."""
        other = self._require_here(other, "logical_and's operand").detach().resolve_conj()
        ours = (len(self._values), *self.shape)
        theirs = (1,) * (3 - other.ndim) + tuple(other.shape)
        needed = (theirs[0] if ours[0] == 1 else ours[0], *self.shape)
        if other.ndim > 3 or any(n not in (1, m) for n, m in zip(theirs, needed, strict=True)):
            raise InputError(
                f"logical_and needs an operand that broadcasts to {list(ours)}, "
                f"got {Spec.of(other)}"
            )
        kept = nonzero(self._values.detach()) & nonzero(self._pattern.pick(other.expand(needed)))
        _require_shared(kept)
        pattern = self._pattern.keep(kept.any(0))
        return self._of(pattern, kept.new_ones((len(kept), len(pattern.column_indices))))

    def __and__(self, other: torch.Tensor) -> Self:
        return self.logical_and(other)

    def __mul__(self, other: float) -> Self:
        if not isinstance(other, int | float):
            raise InputError(f"SparseCS multiplies only by a number, got {type(other).__name__}")
        return self._of(self._pattern, self._values * other)

    def __add__(self, other: "SparseCS") -> Self:
        if not isinstance(other, SparseCS):
            raise InputError(f"SparseCS adds only to a SparseCS, got {type(other).__name__}")
        self._require_here(other.values, "the other SparseCS")
        if not self._pattern.same_as(other._pattern):
            raise NotImplementedError("SparseCS adds only matrices that store the same positions")
        if len({len(self._values), len(other.values)} - {1}) > 1:
            raise InputError(
                f"SparseCS cannot add batches of {len(self._values)} and {len(other.values)}"
            )
        return self._of(self._pattern, self._values + other.values)

    def spmm(self, b: torch.Tensor) -> torch.Tensor:
        """These matrices times `b` [B, N, P], as dense [B, M, P]."""
        _require_floats("spmm", self._values, self._require_here(b, "spmm's b"))
        B, N = len(self._values), self.shape[1]
        if b.ndim != 3 or b.shape[:2] != (B, N):
            raise InputError(f"spmm needs b to be [{B}, {N}, P], got {Spec.of(b)}")
        return _pattern.spmm(self._pattern, self._values, b)

    def matmul_with_mask(self, a: torch.Tensor, b: torch.Tensor) -> Self:
        """`a` [B, M, D] times `b` [B, D, N] at the stored positions only, for any B."""
        operands = (self._require_here(x, "matmul_with_mask's operands") for x in (a, b))
        _require_floats("matmul_with_mask", *operands)
        M, N = self.shape
        if a.ndim != 3 or a.shape[1] != M or b.shape != (len(a), a.shape[2], N):
            raise InputError(
                f"matmul_with_mask needs [B, {M}, D] and [B, D, {N}], "
                f"got {Spec.of(a)} and {Spec.of(b)}"
            )
        return self._of(self._pattern, _pattern.sampled_dots(self._pattern, a, b.mT))

    def softmax(self) -> Self:
        """Over the stored entries of each row."""
        _require_floats("softmax", self._values)
        return self._of(self._pattern, _pattern.softmax(self._pattern, self._values))

    def _require_here(self, tensor: torch.Tensor, role: str) -> torch.Tensor:
        if require_tensor(tensor, role).device != self.device:
            raise InputError(f"{role} must be on {self.device}, got {tensor.device}")
        return tensor

    def __repr__(self) -> str:
        B, stored = self._values.shape
        return f"SparseCS({Spec((B, *self.shape), self.dtype)}, {stored} entries on {self.device})"


class AttentionMask:
    """A dense additive mask [B, M, N]: 0 where attention goes, and -inf where it does not."""

    is_sparse = False

    def __init__(self, additive_mask: torch.Tensor, is_causal: bool = False) -> None:
        _require_floats("AttentionMask", require_tensor(additive_mask, "additive_mask"))
        self.values = additive_mask[None] if additive_mask.ndim == 2 else additive_mask
        self.is_causal = is_causal

    @classmethod
    def from_bool(cls, x: torch.Tensor) -> Self:
        if require_tensor(x, "the mask").dtype != torch.bool:
            raise InputError(f"a dense attention mask must be bool, got {Spec.of(x)}")
        return cls(torch.zeros_like(x, dtype=torch.float32).masked_fill_(~x, -torch.inf))

    def to_bool(self) -> torch.Tensor:
        return ~self.values.isneginf()

    def to(self, device: _Device | None = None, dtype: torch.dtype | None = None) -> Self:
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


def _dense_to_sparse(matrix: torch.Tensor, device: _Device | None) -> _Arrays:
    """`values` in fp32, `row_indices`, `row_offsets` and `column_indices` of a 2-D matrix."""
    _require_rank(matrix, "_dense_to_sparse", 2)
    sparse = SparseCS(matrix, matrix.device if device is None else device)
    return sparse.values[0].float(), sparse.row_indices, sparse.row_offsets, sparse.column_indices


def _create_random_sparsity(
    matrix: torch.Tensor, sparsity: float, divisible_by: int = 4
) -> torch.Tensor:
    """Zero the same random positions of each matrix, keeping a multiple of `divisible_by`."""
    _require_rank(matrix, "_create_random_sparsity", 3)
    if not isinstance(divisible_by, int) or divisible_by < 1:
        raise InputError(f"divisible_by must be a positive integer, got {divisible_by!r}")
    if not len(matrix):
        return matrix.clone()
    kept = torch.rand_like(matrix[0], dtype=torch.float32) > sparsity
    ordinal = kept.flatten().cumsum(0).view(kept.shape)
    kept &= ordinal <= kept.sum() // divisible_by * divisible_by
    return torch.where(kept, matrix, matrix.new_zeros(()))


def _convert(batch: torch.Tensor) -> tuple[Pattern, torch.Tensor]:
    """Encode [B, M, N] in one call, as B * M rows."""
    B, M, N = batch.shape
    if not B:
        raise InputError(f"SparseCS needs at least one matrix, got {Spec.of(batch)}")
    arrays = encode(batch.flatten(0, 1), "csr").tensors
    values = arrays.pop("values")
    if B == 1:
        pattern = Pattern(batch.shape[1:], **arrays)
    else:
        _require_shared(arrays["row_offsets"].diff().view(B, M))
        columns = arrays["column_indices"].view(B, len(values) // B)
        _require_shared(columns)
        pattern = Pattern.of((M, N), arrays["row_offsets"][: M + 1].clone(), columns[0].clone())
    if batch.requires_grad and torch.is_grad_enabled():
        return pattern, pattern.pick(batch)
    return pattern, values.view(B, len(values) // B)


def _require_shared(by_matrix: torch.Tensor) -> None:
    for (index,) in (by_matrix != by_matrix[:1]).any(1).nonzero()[:1].tolist():
        raise InputError(
            f"SparseCS needs one sparsity pattern for the whole batch, but matrix {index} "
            "has its nonzeros in other places than matrix 0"
        )


def _require_rank(tensor: torch.Tensor, caller: str, *ranks: int) -> None:
    if require_tensor(tensor, f"the input of {caller}").ndim not in ranks:
        needed = " or ".join(f"{rank}-D" for rank in ranks)
        raise InputError(f"{caller} needs a {needed} tensor, got {Spec.of(tensor)}")


def _require_floats(caller: str, *tensors: torch.Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1 or tensors[0].dtype not in _FLOATS:
        known = ", ".join(map(dtype_name, _FLOATS))
        found = " and ".join(dtype_name(tensor.dtype) for tensor in tensors)
        raise InputError(f"{caller} needs a single dtype out of {known}, got {found}")


def _require_device(device: _Device) -> _Device:
    if not isinstance(device, _Device):
        raise InputError(f"SparseCS needs a device, got {device!r}")
    return device
