"""`int2` to `int8`: compressed-tensors' `pack-quantized`.

weight_packed      int32 [N, ceil(K * bits / 32)]       code + 2**(bits - 1), lowest bits first
weight_scale       the weight's dtype [N, groups]
weight_shape       int64 [2]
weight_zero_point  int32 [ceil(N * bits / 32), groups]  if asymmetric; packed likewise, down N
weight_g_idx       int32 [K]                            older files only: each column's group

Each row is one stream of bits. Up to release 0.17.1, no field crossed a word; we read that too.
"""

import math
from dataclasses import replace
from typing import ClassVar

import torch

from weightpress.bits import cdiv, to_words
from weightpress.errors import InputError
from weightpress.formats.base import Format, Variants
from weightpress.formats.common.packer import WordPacker
from weightpress.formats.common.scaled import ScaledFormat
from weightpress.formats.common.validation import require_options, require_shape, require_specs
from weightpress.quant.elements import INT
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.weight import QuantizedWeight, StoredCodes
from weightpress.specs import Spec, Tensors, require_range


class IntPacker(WordPacker):
    def specs(self) -> dict[str, Spec]:
        (N, K), groups = self.weight.shape, self.table_shape[1]
        specs = {
            "weight_packed": Spec((N, cdiv(K * self.bits, 32)), torch.int32),
            "weight_scale": Spec((N, groups), self.weight.dtype),
            "weight_shape": Spec((2,), torch.int64),
        }
        if self.stores_zeros:
            specs["weight_zero_point"] = Spec((cdiv(N * self.bits, 32), groups), torch.int32)
        return specs

    def write_qparams(self, tensors: Tensors, qparams: QParams) -> None:
        tensors["weight_scale"].copy_(qparams.scales)
        tensors["weight_shape"] = tensors["weight_shape"].new_tensor(self.weight.shape)
        if qparams.zeros is not None:
            tensors["weight_zero_point"].copy_(self.to_words(qparams.zeros.T).T)
        if qparams.groups is not None:
            tensors["weight_g_idx"] = qparams.groups.to(qparams.scales.device, torch.int32)

    def read_qparams(self, tensors: Tensors) -> QParams:
        scales, words = tensors["weight_scale"], tensors.get("weight_zero_point")
        zeros = None if words is None else self.from_words(words.T, len(scales)).T
        return QParams(self.weight, scales, zeros, groups=tensors.get("weight_g_idx"))

    def stored_codes(self, tensors: Tensors) -> StoredCodes:
        return super().stored_codes(tensors)._replace(add=-self.offset)


class PackedInt(ScaledFormat):
    group_size: int | None = 128
    symmetric: bool = True

    variants: ClassVar[Variants] = ({}, {"group_size": None, "symmetric": False})

    def __post_init__(self) -> None:
        size = self.group_size
        if size is not None and (type(size) is not int or size < 1):
            raise InputError(
                f"{self.name}: option group_size must be a positive integer, or None for one "
                f"scale per row, got {size!r}"
            )
        require_options(self, symmetric=(True, False))

    @property
    def scheme(self) -> Scheme:
        return Scheme(INT[self.bits], Granularity(1, self.group_size), self.symmetric)

    def packer(self, weight: Spec) -> IntPacker:
        return IntPacker(self.scheme, weight)

    def _allocate(self, weight: torch.Tensor) -> Tensors:
        tensors = super()._allocate(weight)
        if not self.symmetric:  # the kernel ORs zero points into place
            tensors["weight_zero_point"].zero_()
        if self.bits not in (4, 8) and weight.shape[1] % 32:  # the kernel skips the padding
            tensors["weight_packed"].zero_()
        return tensors

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        packer = self.packer(weight)
        specs = packer.specs_with(tensors.get("weight_scale"))
        tensors = self._without_gaps(dict(tensors), specs, weight)
        zeros, groups = tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
        unpacked = zeros is not None and zeros.dtype == torch.int8 and not self.symmetric
        if unpacked:  # as compressed-tensors wrote zero points up to 0.9.3
            specs["weight_zero_point"] = Spec(packer.table_shape, torch.int8)
        if groups is not None:
            specs["weight_g_idx"] = Spec(weight.shape[1:], torch.int32)
        require_specs(self, tensors, specs, weight)
        require_shape(self, tensors, "weight_shape", weight)

        if zeros is not None and unpacked:
            require_range(f"{self}: weight_zero_point", zeros, INT[self.bits].code_range)
            words = packer.to_words(zeros.T).T
            tensors["weight_zero_point"] = words.clone(memory_format=torch.contiguous_format)
        if groups is not None and (groups == -1).any():  # the mark of "not reordered"
            del tensors["weight_g_idx"]
        elif groups is not None:
            require_range(f"{self}: weight_g_idx", groups, range(packer.table_shape[1]))
        return tensors

    def _without_gaps(self, tensors: Tensors, specs: dict[str, Spec], weight: Spec) -> Tensors:
        """Repack the tensors of old files, which leave bits unused at the top of each word."""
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
                fields = (fields & ((1 << self.bits) - 1)).to(torch.uint8)
                closed[top : top + 64] = to_words(fields, self.bits)
            return closed

        tensors["weight_packed"] = close(codes, K)
        zero = tensors.get("weight_zero_point")
        if zero is not None and zero.dtype == torch.int32 and zero.ndim == 2:
            if len(zero) != cdiv(N, per_word):
                raise InputError(f"{self}: weight_zero_point is not packed as weight_packed is")
            tensors["weight_zero_point"] = close(zero.T, N).T.contiguous()
        return tensors

    def _fall_back(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        """Use smaller groups, or list each column's group if they would be under 8."""
        assert weight.scales is not None
        groups, K = weight.column_groups, weight.K
        borders = groups.diff().nonzero()[:, 0] + 1
        if (size := math.gcd(*borders.tolist())) >= 8:
            return replace(self, group_size=size).from_quantized(weight)
        # The group size now only sets the width of the tables, which must hold every group.
        last = int(groups.max())
        size = min(self.group_size or K, (K - 1) // last)
        listed = torch.arange(cdiv(K, size), device="cpu").clamp(max=last)
        zeros = None if weight.zeros is None else weight.zeros[:, listed]
        qparams = QParams(weight.spec, weight.scales[:, listed], zeros, groups=groups)
        format = replace(self, group_size=size)
        return format, format.packer(weight.spec).pack(qparams, weight.pieces())


# Widths 4 and 8 have kernels of their own, which take more variants to reach.
_MORE_VARIANTS: Variants = (
    {},
    {"group_size": 32},
    {"symmetric": False},
    {"group_size": None},
    {"group_size": None, "symmetric": False},
)


class Int2(PackedInt):
    name = "int2"
    bits = 2


class Int3(PackedInt):
    name = "int3"
    bits = 3


class Int4(PackedInt):
    name = "int4"
    bits = 4
    variants = _MORE_VARIANTS


class Int5(PackedInt):
    name = "int5"
    bits = 5


class Int6(PackedInt):
    name = "int6"
    bits = 6


class Int7(PackedInt):
    name = "int7"
    bits = 7


class Int8(PackedInt):
    name = "int8"
    bits = 8
    variants = _MORE_VARIANTS


WIDTHS: dict[int, type[PackedInt]] = {c.bits: c for c in (Int2, Int3, Int4, Int5, Int6, Int7, Int8)}
