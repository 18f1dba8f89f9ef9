"""`int2` to `int8`: compressed-tensors' `pack-quantized`.

weight_packed      int32 [N, ceil(K * bits / 32)]       code + 2**(bits - 1), lowest bits first
weight_scale       the weight's dtype [N, groups]
weight_shape       int64 [2]
weight_zero_point  int32 [ceil(N * bits / 32), groups]  if asymmetric; packed likewise, down N
weight_g_idx       int32 [K]                            older files only: each column's group

Each row is one stream of bits. Up to release 0.17.1, no field crossed a word; we read that too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from weightpress.bits import cdiv, pack, unpack
from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec, Tensors
from weightpress.formats.common.compressed_tensors import Granularity
from weightpress.formats.common.scaled import ScaledFormat, nearest_code
from weightpress.quant.weight import QData, QuantizedWeight, regular_groups, stored_qdata

if TYPE_CHECKING:
    from weightpress.kernels.codecs.scaled.codec import Codec


@dataclass(frozen=True, kw_only=True)
class PackedInt(ScaledFormat):
    group_size: int | None = 128
    symmetric: bool = True

    ct_format = "pack-quantized"
    variants: ClassVar[tuple[Mapping[str, Any], ...]] = (
        {},
        {"group_size": 32},
        {"symmetric": False},
        {"group_size": None},
        {"group_size": None, "symmetric": False},
    )

    def __post_init__(self) -> None:
        size = self.group_size
        if size is not None and (type(size) is not int or size < 1):
            raise InputError(
                f"{self.name}: option group_size must be a positive integer, or None for one "
                f"scale per row, got {size!r}"
            )
        self._require_choice("symmetric", (True, False))

    @property
    def granularity(self) -> Granularity:
        return Granularity(1, self.group_size)

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        groups = self.granularity.scale_shape(weight.shape)[1]
        specs = {
            "weight_packed": Spec((N, cdiv(K * self.bits, 32)), torch.int32),
            "weight_scale": Spec((N, groups), weight.dtype),
            "weight_shape": Spec((2,), torch.int64),
        }
        if not self.symmetric:
            specs["weight_zero_point"] = Spec((cdiv(N * self.bits, 32), groups), torch.int32)
        return specs

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        specs = self._stored_specs(tensors, weight)
        tensors = self._closed_up(tensors, specs, weight)
        zero, shuffle = tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
        plain_zero = zero is not None and zero.dtype == torch.int8 and not self.symmetric
        if plain_zero:  # as compressed-tensors wrote them up to 0.9.3
            specs["weight_zero_point"] = Spec(specs["weight_scale"].shape, torch.int8)
        if shuffle is not None:
            specs["weight_g_idx"] = Spec(weight.shape[1:], torch.int32)
        self._require_specs(tensors, specs, weight)
        self._require_stored_shape(tensors, "weight_shape", weight)

        tensors = dict(tensors)
        if zero is not None and plain_zero:
            self._require_range("weight_zero_point", zero, -self._offset, self._offset)
            shape, dtype = self.specs(weight)["weight_zero_point"]
            tensors["weight_zero_point"] = zero.new_zeros(shape, dtype=dtype)
            self._store_zeros(tensors, zero)
        if shuffle is not None and (shuffle == -1).any():  # the mark of "not reordered"
            del tensors["weight_g_idx"]
        elif shuffle is not None:
            self._require_range("weight_g_idx", shuffle, 0, specs["weight_scale"].shape[1])
        return tensors

    def _closed_up(self, tensors: Tensors, specs: dict[str, Spec], weight: Spec) -> Tensors:
        """The tensors without the gaps that old files leave at the top of each word."""
        N, K = weight.shape
        per_word, codes = 32 // self.bits, tensors.get("weight_packed")
        gapped = Spec((N, cdiv(K, per_word)), torch.int32)
        if codes is None or Spec.of(codes) != gapped or gapped == specs["weight_packed"]:
            return tensors
        shifts = self.bits * torch.arange(per_word, dtype=torch.int32, device=codes.device)

        def close(words: torch.Tensor, count: int) -> torch.Tensor:
            closed = words.new_zeros(len(words), cdiv(count * self.bits, 32))
            for top in range(0, len(words), 64):
                fields = (words[top : top + 64, :, None] >> shifts).flatten(1)[:, :count]
                stream = pack((fields & ((1 << self.bits) - 1)).to(torch.uint8), self.bits)
                closed.view(torch.uint8)[top : top + 64, : stream.shape[1]] = stream
            return closed

        tensors = {**tensors, "weight_packed": close(codes, K)}
        zero = tensors.get("weight_zero_point")
        if zero is not None and zero.dtype == torch.int32 and zero.ndim == 2:
            if len(zero) != cdiv(N, per_word):
                raise InputError(f"{self}: weight_zero_point is not packed as weight_packed is")
            tensors["weight_zero_point"] = close(zero.T, N).T.contiguous()
        return tensors

    def encode(self, weight: torch.Tensor) -> Tensors:
        shape = torch.tensor(weight.shape, device=weight.device)
        return {**super().encode(weight), "weight_shape": shape}

    @property
    def _offset(self) -> int:
        return 1 << (self.bits - 1)

    def _pack(self, codes: torch.Tensor, words: torch.Tensor) -> None:
        """Write int8 codes to the start of each row of words."""
        packed = pack(codes.view(torch.uint8) + self._offset, self.bits)
        words.view(torch.uint8)[:, : packed.shape[1]] = packed

    def _unpack(self, words: torch.Tensor, cols: slice) -> torch.Tensor:
        fields = unpack(words.view(torch.uint8), self.bits, cols)
        return (fields - self._offset).view(torch.int8).float()

    def _store_codes(
        self, tensors: Tensors, rows: slice, cols: slice, scaled: torch.Tensor
    ) -> None:
        words = tensors["weight_packed"][rows, cols.start * self.bits // 32 :]
        self._pack(nearest_code(scaled, self.bits), words)

    def _load_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        return self._unpack(tensors["weight_packed"][rows], cols)

    def _store_zeros(self, tensors: Tensors, zero: torch.Tensor) -> None:
        if zero.numel():
            words = zero.new_zeros(tensors["weight_zero_point"].T.shape, dtype=torch.int32)
            self._pack(zero.T, words)
            tensors["weight_zero_point"].copy_(words.T)

    def _load_zeros(self, tensors: Tensors) -> torch.Tensor:
        words = tensors["weight_zero_point"].T.clone(memory_format=torch.contiguous_format)
        if not words.numel():
            return words.T
        return self._unpack(words, slice(0, len(tensors["weight_scale"]))).T

    def _sheet(self, tensors: Tensors, K: int) -> QData:
        return stored_qdata(tensors["weight_packed"], self.bits, K, -self._offset)

    def from_quantized(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        format, tensors = self._restore_tables(contents)
        N, K = contents.N, contents.K
        words = tensors["weight_scale"].new_zeros((N, cdiv(K * self.bits, 32)), dtype=torch.int32)
        for rows in contents.slabs():
            self._pack(contents.codes(rows), words[rows])
        shape = torch.tensor([N, K], device=contents.device)
        return format, {"weight_packed": words, **tensors, "weight_shape": shape}

    def _restore_tables(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        """In its own groups; else in smaller ones; else with each column's group listed."""
        if tables := self.tables(contents):
            return self, tables
        groups, K = contents.column_groups, contents.K
        borders = groups.diff().nonzero()[:, 0] + 1
        size, count = math.gcd(*borders.tolist()), int(groups.max()) + 1
        extra = {}
        if size < 8:
            size = min(self.group_size or K, (K - 1) // (count - 1))
            extra = {"weight_g_idx": groups.to(contents.device, torch.int32)}
            listed = torch.arange(cdiv(K, size), device="cpu").clamp(max=count - 1)
            scales, zeros = (
                t if t is None else t[:, listed] for t in (contents.scales, contents.zeros)
            )
            contents = replace(contents, scales=scales, zeros=zeros, groups=regular_groups(K, size))
        format = replace(self, group_size=size)
        tables = format.tables(contents)
        assert tables is not None
        return format, tables | extra

    def _codec(self) -> "Codec":
        from weightpress.kernels.codecs.scaled.int_packed import CODECS

        return CODECS[self.bits]


class _Odd(PackedInt):
    """The widths other than 4 and 8, for which fewer variants reach every kernel."""

    variants = ({}, {"group_size": None, "symmetric": False})


class Int2(_Odd):
    name = "int2"
    bits = 2


class Int3(_Odd):
    name = "int3"
    bits = 3


class Int4(PackedInt):
    name = "int4"
    bits = 4


class Int5(_Odd):
    name = "int5"
    bits = 5


class Int6(_Odd):
    name = "int6"
    bits = 6


class Int7(_Odd):
    name = "int7"
    bits = 7


class Int8(PackedInt):
    name = "int8"
    bits = 8


WIDTHS: dict[int, type[PackedInt]] = {c.bits: c for c in (Int2, Int3, Int4, Int5, Int6, Int7, Int8)}
