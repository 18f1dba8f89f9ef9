"""`SparseCS`, and conversion to it."""

from collections.abc import Sequence
from typing import Self

import torch

from weightpress.bits import nonzero
from weightpress.compat.xformers._checks import Device, require_device, require_floats, require_rank
from weightpress.compat.xformers._pattern import Pattern, sddmm, softmax, spmm, to_dense
from weightpress.encoding import encode
from weightpress.errors import InputError
from weightpress.packed import from_tensors, require_tensor
from weightpress.specs import Spec

Arrays = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


class SparseCS:
    """Matrices [B, M, N] with their nonzeros in the same places. A 2-D `matrix` has B = 1.

    Conversion runs where `matrix` is. The result lies on `device`, by default the CPU.
    """

    ndim = 3
    is_sparse = True

    def __init__(self, matrix: torch.Tensor, device: Device | None = None) -> None:
        require_rank(matrix, "SparseCS", 2, 3)
        pattern, values = _convert(matrix if matrix.ndim == 3 else matrix[None])
        device = "cpu" if device is None else require_device(device)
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
        _transp_info: Arrays | None = None,
    ) -> Self:
        """Check and wrap the arrays of matrices of `shape` (M, N). `_transp_info` is not used."""
        require_rank(values, "SparseCS.wrap", 2)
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
        """The stored entries, [B, nonzeros]."""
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
    def _transp_info(self) -> Arrays:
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
        """(M, N), without the batch, although `ndim` counts it."""
        return self._pattern.shape

    def to(self, device: Device) -> Self:
        return self._of(self._pattern.to(require_device(device)), self._values.to(device))

    def to_dense(self) -> torch.Tensor:
        """The dense matrices, [B, M, N]."""
        return to_dense(self._pattern, self._values)

    def transpose(self) -> Self:
        pattern, order = self._pattern.transposed
        return self._of(pattern, self._values[:, order])

    def logical_and(self, other: torch.Tensor) -> Self:
        """The bool matrices that are true where both these and the dense `other` are nonzero."""
        other = self._require_same_device(other, "logical_and's operand").detach().resolve_conj()
        ours = (len(self._values), *self.shape)
        theirs = (1,) * (3 - other.ndim) + tuple(other.shape)
        needed = (theirs[0] if ours[0] == 1 else ours[0], *self.shape)
        if other.ndim > 3 or any(n not in (1, m) for n, m in zip(theirs, needed, strict=True)):
            raise InputError(
                f"logical_and needs an operand that broadcasts to {list(ours)}, "
                f"got {Spec.of(other)}"
            )
        kept = nonzero(self._values.detach()) & nonzero(self._pattern.pick(other.expand(needed)))
        _require_same_pattern(kept)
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
        self._require_same_device(other.values, "the other SparseCS")
        if not self._pattern.same_as(other._pattern):
            raise NotImplementedError("SparseCS adds only matrices that store the same positions")
        if len({len(self._values), len(other.values)} - {1}) > 1:
            raise InputError(
                f"SparseCS cannot add batches of {len(self._values)} and {len(other.values)}"
            )
        return self._of(self._pattern, self._values + other.values)

    def spmm(self, b: torch.Tensor) -> torch.Tensor:
        """These matrices times `b` [B, N, P], as dense [B, M, P]."""
        require_floats("spmm", self._values, self._require_same_device(b, "spmm's b"))
        B, N = len(self._values), self.shape[1]
        if b.ndim != 3 or b.shape[:2] != (B, N):
            raise InputError(f"spmm needs b to be [{B}, {N}, P], got {Spec.of(b)}")
        return spmm(self._pattern, self._values, b)

    def matmul_with_mask(self, a: torch.Tensor, b: torch.Tensor) -> Self:
        """`a` [B, M, D] times `b` [B, D, N] at the stored positions only, for any B."""
        operands = (self._require_same_device(x, "matmul_with_mask's operands") for x in (a, b))
        require_floats("matmul_with_mask", *operands)
        M, N = self.shape
        if a.ndim != 3 or a.shape[1] != M or b.shape != (len(a), a.shape[2], N):
            raise InputError(
                f"matmul_with_mask needs [B, {M}, D] and [B, D, {N}], "
                f"got {Spec.of(a)} and {Spec.of(b)}"
            )
        return self._of(self._pattern, sddmm(self._pattern, a, b.mT))

    def softmax(self) -> Self:
        """The softmax over the stored entries of each row."""
        require_floats("softmax", self._values)
        return self._of(self._pattern, softmax(self._pattern, self._values))

    def _require_same_device(self, tensor: torch.Tensor, role: str) -> torch.Tensor:
        if require_tensor(tensor, role).device != self.device:
            raise InputError(f"{role} must be on {self.device}, got {tensor.device}")
        return tensor

    def __repr__(self) -> str:
        B, stored = self._values.shape
        return f"SparseCS({Spec((B, *self.shape), self.dtype)}, {stored} entries on {self.device})"


def _dense_to_sparse(matrix: torch.Tensor, device: Device | None) -> Arrays:
    """`values` in fp32, `row_indices`, `row_offsets` and `column_indices` of a 2-D matrix."""
    require_rank(matrix, "_dense_to_sparse", 2)
    sparse = SparseCS(matrix, matrix.device if device is None else device)
    return sparse.values[0].float(), sparse.row_indices, sparse.row_offsets, sparse.column_indices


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
        _require_same_pattern(arrays["row_offsets"].diff().view(B, M))
        columns = arrays["column_indices"].view(B, len(values) // B)
        _require_same_pattern(columns)
        pattern = Pattern.of((M, N), arrays["row_offsets"][: M + 1].clone(), columns[0].clone())
    if batch.requires_grad and torch.is_grad_enabled():
        return pattern, pattern.pick(batch)
    return pattern, values.view(B, len(values) // B)


def _require_same_pattern(by_matrix: torch.Tensor) -> None:
    for (index,) in (by_matrix != by_matrix[:1]).any(1).nonzero()[:1].tolist():
        raise InputError(
            f"SparseCS needs one sparsity pattern for the whole batch, but matrix {index} "
            "has its nonzeros in other places than matrix 0"
        )
