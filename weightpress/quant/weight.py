"""A weight apart from any arrangement of its bytes: what solvers, formats and layouts exchange.

Codes are read on demand, a bounded slab of rows at a time.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from weightpress.bits import as_integers, cdiv, pack, same_bits, tile_size, unpack
from weightpress.errors import InputError
from weightpress.quant.elements import ELEMENTS, NF4, scale_values
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.shared_exponents import SharedExponents
from weightpress.specs import FLOATS, Spec, require_range


class StoredCodes(NamedTuple):
    """Where a format keeps its fields, for the kernel that repacks them."""

    data: torch.Tensor  # uint8
    bits: int  # of a stored field, which is no wider than the repacked field
    add: int  # makes a field two's complement
    pitch: int  # the bits of a row, or what `position` takes in their place
    position: Any = None  # a jit function (n, k, N, pitch, layout, bits) -> the index of a field
    layout: str = ""


class QData(NamedTuple):
    """A matrix of fields, as `ElementType` defines them."""

    read: Callable[[slice], torch.Tensor]  # some rows, at least one, as uint8
    source: Callable[[], Any] | None = None  # the whole matrix, as `StoredCodes`


def stored_qdata(matrix: torch.Tensor, bits: int, width: int) -> QData:
    """The first `width` fields of `bits` in each row of a contiguous tensor."""

    def source() -> StoredCodes:
        data = matrix.view(torch.uint8)
        return StoredCodes(data, bits, 0, 8 * data.shape[1])

    return QData(lambda rows: unpack(matrix[rows].view(torch.uint8), bits, slice(0, width)), source)


# The fields of a `QuantizedWeight` that are [stored rows, groups].
TABLES = ("scales", "zeros", "offsets", "scale_factors", "offset_factors")


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight [N, K], as `(code - zero) * scale / global_scale`. Without scales, as its codes.

    With float offsets it is `(code - the least code) * scale + offset`. Scales and offsets in two
    levels are each an fp16 that several groups repeat, times the group's own small factor.
    """

    storage: str  # "plain", "2:4", "bitmask" or "lossless": the kind of compute layout that suits
    element: str  # a key of `ELEMENTS`
    N: int
    K: int
    device: torch.device
    qdata: tuple[QData, ...]  # the codes' fields. For 2:4, those of the kept codes, then the mask
    scales: torch.Tensor | None = None  # [stored rows, groups]
    zeros: torch.Tensor | None = None  # int8 [stored rows, groups]
    groups: torch.Tensor | None = None  # int64 [K] on the CPU: each column's group. None if one
    kept: torch.Tensor | None = None  # int64: the stored rows, if the others are left out as zeros
    byte_scales: str = ""  # "e8m0" or "e4m3", if the scales are uint8
    global_scale: torch.Tensor | None = None  # float32 [stored rows, 1]
    dtype: torch.dtype = torch.float32  # of the dense weight, for a format that records it
    shared_exponents: SharedExponents | None = None  # the weight in 12 bits, if that is at hand
    narrow_bits: int = 0  # those of integer codes that are narrower than their element
    offsets: torch.Tensor | None = None  # float16
    scale_factors: torch.Tensor | None = None  # int8
    offset_factors: torch.Tensor | None = None

    @classmethod
    def from_codes(
        cls, scheme: Scheme, codes: torch.Tensor, qparams: QParams, mask: torch.Tensor | None = None
    ) -> "QuantizedWeight":
        """From codes [N, K] in `scheme.element.dtype`, and their scales and zero points.

        A bool `mask` [N, K] that marks two of every four columns keeps only those codes, as 2:4.
        """
        _check_codes(scheme, codes, qparams)
        (N, K), element = codes.shape, scheme.element.container
        fields, masks = element.to_fields(codes), []
        if mask is not None:
            right = Spec.of(mask) == Spec((N, K), torch.bool) and K % 4 == 0
            if not right or (mask.reshape(-1, 4).sum(1) != 2).any():
                raise InputError(f"mask must be bool {[N, K]}, and mark two of every four columns")
            if qparams.zeros is not None or element == NF4:
                raise InputError("a mask needs code 0 to stand for 0: no zero points, and not nf4")
            fields = fields.masked_select(mask).view(N, K // 2)
            masks = [stored_qdata(pack(mask.view(torch.uint8), 1).contiguous(), 1, K)]
        qdata = stored_qdata(pack(fields, element.bits), element.bits, fields.shape[1])
        bare = cls("2:4" if masks else "plain", element.name, N, K, codes.device, (qdata, *masks))
        return bare.with_qparams(scheme, qparams)

    def with_qparams(self, scheme: Scheme, qparams: QParams) -> "QuantizedWeight":
        """These codes under the scheme's parameters."""

        def per_row(table: torch.Tensor) -> torch.Tensor:
            table = scheme.granularity.per_row(table, (self.N, self.K))
            return table if table.shape[1] else table.new_ones(self.N, 1)

        weight, scales, zeros, global_scale, groups, _ = qparams
        if zeros is not None and scheme.symmetric and not zeros.any():  # GPTQ stores them anyway
            zeros = None
        size, narrow = scheme.granularity.group_size(self.K), scheme.element.name != self.element
        in_order = torch.arange(self.K, device="cpu") // size if size and size < self.K else None
        return replace(
            self,
            scales=per_row(scales),
            zeros=None if zeros is None else per_row(zeros),
            groups=in_order if groups is None or in_order is None else groups.cpu().long(),
            byte_scales=scheme.byte_scales,
            global_scale=None if global_scale is None else global_scale.expand(self.N, 1),
            dtype=weight.dtype,
            narrow_bits=scheme.element.bits if narrow and self.storage == "plain" else 0,
        )

    def to_qparams(self, granularity: Granularity) -> QParams | None:
        """The parameters at a granularity, or None if weights that must share there do not."""
        assert self.scales is not None
        shape, tables = (self.N, self.K), []
        for table in [self.scales] if self.zeros is None else [self.scales, self.zeros]:
            per_row = self.regular(table, granularity.group_size(self.K))
            if per_row is None:
                return None
            if not per_row.numel():
                tables.append(table.new_zeros(granularity.table_shape(shape)))
                continue
            tables.append(granularity.shared(per_row, shape))
            if not same_bits(granularity.per_row(tables[-1], shape), per_row):
                return None
        if (global_scale := self.global_scale) is not None:
            if not same_bits(global_scale[1:], global_scale[:-1]):
                return None
            global_scale = global_scale[0] if self.N else global_scale.new_ones(1)
        zeros = None if self.zeros is None else tables[1]
        return QParams(self.spec, tables[0], zeros, global_scale)

    @property
    def spec(self) -> Spec:
        return Spec((self.N, self.K), self.dtype)

    @property
    def bits(self) -> int:
        """Those that a code needs."""
        return self.narrow_bits or ELEMENTS[self.element].bits

    @property
    def tables(self) -> dict[str, torch.Tensor]:
        return {name: table for name in TABLES if (table := getattr(self, name)) is not None}

    @property
    def stored(self) -> int:
        """The number of rows that `qdata` and the tables hold."""
        return self.N if self.kept is None else len(self.kept)

    @property
    def column_groups(self) -> torch.Tensor:
        if self.groups is None:
            return torch.zeros(self.K, dtype=torch.int64, device="cpu")
        return self.groups

    def fields(self, index: int, columns: int) -> int:
        """How many fields in a row of `qdata[index]` stand for so many columns."""
        codes = columns // 2 if self.storage == "2:4" else columns
        return columns if index else codes * ELEMENTS[self.element].dtype.itemsize

    def slabs(self) -> Iterator[slice]:
        """The stored rows, in multiples of 16. Only a tiny weight fits in a single slab."""
        most = tile_size(self.device)
        height = 16 * max(min(most // (16 * max(self.K, 1)), cdiv(self.stored, 64)), 1)
        for top in range(0, self.stored if self.K else 0, height):
            yield slice(top, min(top + height, self.stored))

    def pieces(self) -> Iterator[tuple[slice, slice, torch.Tensor]]:
        """The rows, the columns and the codes of each slab."""
        return ((rows, slice(0, self.K), self.codes(rows)) for rows in self.slabs())

    def whole(self) -> torch.Tensor:
        """All of `qdata[0]`, as a matrix of codes. They must have 8 bits or more."""
        dtype = ELEMENTS[self.element].dtype
        shape = (self.stored, self.fields(0, self.K) // dtype.itemsize)
        matrix = torch.empty(shape, dtype=dtype, device=self.device)
        for rows in self.slabs():
            matrix.view(torch.uint8)[rows] = self.qdata[0].read(rows)
        return matrix

    def codes(self, rows: slice) -> torch.Tensor:
        """All K codes of these stored rows, with 0 for those that 2:4 leaves out."""
        codes = ELEMENTS[self.element].from_fields(self.qdata[0].read(rows))
        if self.storage != "2:4":
            return codes
        mask, kept = self.qdata[1].read(rows).bool(), as_integers(codes)
        return kept.new_zeros(mask.shape).masked_scatter_(mask, kept).view(codes.dtype)

    def dense(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        """These stored rows as `decode` gives them, but for the bits of a NaN."""
        if self.scales is None:
            return self.codes(rows).to(dtype)
        values = ELEMENTS[self.element].to_values(self.codes(rows))
        if self.zeros is not None:
            values -= self._spread(self.zeros[rows])
        scales = scale_values(self.scales[rows], self.byte_scales)
        if self.global_scale is not None:
            scales = scales / self.global_scale[rows]
        if self.scale_factors is not None:
            scales = scales * self.scale_factors[rows]
        if self.offsets is None:
            return values.mul_(self._spread(scales)).to(dtype)
        offsets = self.offsets[rows].float()
        if self.offset_factors is not None:
            offsets = offsets * self.offset_factors[rows]
        values = values.add_(1 << self.bits - 1).mul_(self._spread(scales))
        return values.add_(self._spread(offsets)).to(dtype)

    @functools.cached_property
    def _group_size(self) -> int:
        """The size of the groups, if they are alike and in order; else 0."""
        size = int((self.column_groups == 0).sum())
        in_order = torch.arange(self.K, device="cpu") // max(size, 1)
        return size if torch.equal(self.column_groups, in_order) else 0

    def _spread(self, table: torch.Tensor) -> torch.Tensor:
        """Each weight's entry in some rows of a table, in fp32."""
        if self.groups is None:
            return table.float()
        if self._group_size:
            return table.float().repeat_interleave(self._group_size, 1)[:, : self.K]
        return table.float().gather(1, self.groups.to(self.device).expand(len(table), -1))

    def regular(self, table: torch.Tensor, size: int | None) -> torch.Tensor | None:
        """A table with a column for every `size` weights, or None if such a run spans groups."""
        if self.groups is None:
            return table.expand(-1, cdiv(self.K, size) if size else 1)
        size = min(size or self.K, self.K)
        firsts = self.groups[::size]
        if not torch.equal(firsts.repeat_interleave(size)[: self.K], self.groups):
            return None
        return table[:, firsts]


def _check_codes(scheme: Scheme, codes: torch.Tensor, qparams: QParams) -> None:
    """Raise unless the tensors suit the scheme and each other."""
    shape, element = qparams.weight.shape, scheme.element
    scheme.check_groups(qparams.groups)
    table = scheme.granularity.table_shape(shape)
    floats = qparams.scales.dtype if qparams.scales.dtype in FLOATS else torch.float32
    scale_dtype = torch.uint8 if scheme.byte_scales else floats
    for name, tensor, spec, valid in [
        ("codes", codes, Spec(shape, element.dtype), element.code_range),
        ("scales", qparams.scales, Spec(table, scale_dtype), None),
        ("zeros", qparams.zeros, Spec(table, torch.int8), element.code_range),
        ("global_scale", qparams.global_scale, Spec((1,), torch.float32), None),
        ("groups", qparams.groups, Spec(shape[1:], torch.int64), range(table[1])),
    ]:
        if tensor is not None and Spec.of(tensor) != spec:
            raise InputError(f"{name} must be {spec}, got {Spec.of(tensor)}")
        if tensor is not None and valid is not None:
            require_range(name, tensor, valid)
