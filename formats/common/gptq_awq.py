"""What `gptq` and `awq` share: unsigned codes and zero points, stored for the transposed weight.

qweight  int32                             the codes, packed as each format says
qzeros   int32 [groups, ceil(N b / 32)]    the zero points, packed along N
scales   float [groups, N]

A weight decodes as `(code - zero) * scale`. Fields beyond N or K are 0.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, pack, round_into, unpack
from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec, Tensors
from weightpress.formats.common.quantized import Quantized, fold
from weightpress.formats.int_packed import WIDTHS
from weightpress.quant.weight import QData, QuantizedWeight, regular_groups

if TYPE_CHECKING:
    from weightpress.kernels.codecs.gptq_awq.layout import GptqAwqParams
    from weightpress.kernels.gemm.repack import StoredCodes


def to_words(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row of uint8 fields as one stream of bits, in int32."""
    words = fields.new_zeros((len(fields), cdiv(fields.shape[1] * bits, 32)), dtype=torch.int32)
    stream = pack(fields, bits)
    words.view(torch.uint8)[:, : stream.shape[1]] = stream
    return words


def from_words(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    stream = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    return unpack(stream, bits, slice(0, count))


@dataclass(frozen=True, kw_only=True)
class Transposed(Quantized):
    bits: int = 4
    group_size: int | None = 128

    scale_name = "scales"

    def __post_init__(self) -> None:
        size = self.group_size
        if size is not None and (type(size) is not int or size < 1 or (size % 32 and size != 16)):
            raise InputError(
                f"{self.name}: option group_size must be 16, a multiple of 32, or None for one "
                f"scale per row, got {size!r}"
            )

    @abstractmethod
    def _tiles(self, matrix: torch.Tensor) -> Iterator[tuple[slice, slice]]:
        """Rows and columns of tiles that start on a word."""

    @abstractmethod
    def _load_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor: ...

    @abstractmethod
    def _store_codes(
        self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor
    ) -> None: ...

    @abstractmethod
    def _pack_zeros(self, zeros: torch.Tensor) -> torch.Tensor:
        """uint8 [groups, N] as qzeros."""

    @abstractmethod
    def _unpack_zeros(self, words: torch.Tensor, N: int) -> torch.Tensor: ...

    @abstractmethod
    def _calibrate(self, lo: torch.Tensor, hi: torch.Tensor, K: int) -> tuple[torch.Tensor, ...]:
        """Scales and zero points [N, groups], from each group's least and greatest weight."""

    @abstractmethod
    def _quantize(self, w: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        """Rounded, but not yet clamped."""

    @abstractmethod
    def _scheme(self) -> "GptqAwqParams": ...

    def _table_specs(self, weight: Spec, scales: torch.dtype) -> dict[str, Spec]:
        N, K = weight.shape
        groups = cdiv(K, self.group_size or K or 1)
        return {
            "qzeros": Spec((groups, cdiv(N * self.bits, 32)), torch.int32),
            "scales": Spec((groups, N), scales),
        }

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        self._require_specs(tensors, self._stored_specs(tensors, weight), weight)
        if "g_idx" in tensors:
            self._require_range("g_idx", tensors["g_idx"], 0, len(tensors["scales"]))
        return tensors

    def _start(self, weight: Spec, device: torch.device) -> Tensors:
        tensors, K = self._allocate(weight, device), weight.shape[1]
        if "g_idx" in tensors:
            torch.arange(K, out=tensors["g_idx"]).floor_divide_(self.group_size or K or 1)
        return tensors

    def _groups(self, tensors: Tensors, cols: slice) -> torch.Tensor:
        if "g_idx" in tensors:
            return tensors["g_idx"][cols]
        k = torch.arange(cols.start, cols.stop, device=tensors["scales"].device)
        return k // (self.group_size or cols.stop)

    def _zeros(self, tensors: Tensors) -> torch.Tensor:
        return self._unpack_zeros(tensors["qzeros"], tensors["scales"].shape[1]).T

    def encode(self, weight: torch.Tensor) -> Tensors:
        tensors = self._start(Spec.of(weight), weight.device)
        if not weight.numel():
            return tensors
        lo, hi = (fold(weight, self.group_size, op) for op in ("amin", "amax"))
        scale, zero = self._calibrate(lo, hi, weight.shape[1])
        tensors["scales"].copy_(scale.T)
        tensors["qzeros"].copy_(self._pack_zeros(zero.T.to(torch.uint8)))
        for rows, cols in self._tiles(weight):
            at = self._groups(tensors, cols)
            codes = self._quantize(weight[rows, cols], scale[rows][:, at], zero[rows][:, at])
            codes = codes.clamp(0, (1 << self.bits) - 1).to(torch.uint8)
            self._store_codes(tensors, rows, cols, codes)
        return tensors

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        scale, zero = tensors["scales"].T, self._zeros(tensors)
        for rows, cols in self._tiles(out):
            at = self._groups(tensors, cols)
            values = self._load_codes(tensors, rows, cols).float() - zero[rows][:, at]
            round_into(out[rows, cols], values * scale[rows][:, at])

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.gptq_awq.encode import encoder

        return encoder(
            self._scheme(), weight, lambda: self._allocate(Spec.of(weight), weight.device)
        )

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.gptq_awq.decode import decoder

        return decoder(self._scheme(), tensors, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, kernels: bool) -> QuantizedWeight:
        N, K = weight.shape
        half, scales = 1 << (self.bits - 1), tensors["scales"].T

        def read(rows: slice) -> torch.Tensor:
            fields = self._load_codes(tensors, rows, slice(0, K)) - half
            return (fields if self.bits == 8 else fields & 15).contiguous()

        def source() -> "StoredCodes":
            from weightpress.kernels.codecs.gptq_awq.layout import position
            from weightpress.kernels.gemm.repack import StoredCodes

            data, width = tensors["qweight"].view(torch.uint8), tensors["qweight"].shape[1]
            return StoredCodes(data, self.bits, -half, width, position, self.name)

        if N * K:
            zeros = (self._zeros(tensors) - half).view(torch.int8)
        else:
            scales = scales.new_ones(N, max(scales.shape[1], 1))
            zeros = torch.zeros_like(scales, dtype=torch.int8)
        # The tensors decide, whatever the options say.
        plain = self.options.get("symmetric") and not zeros.any()
        groups = regular_groups(K, self.group_size)
        if groups is not None and "g_idx" in tensors:
            groups = tensors["g_idx"].cpu().long()
        element, qdata = "int8" if self.bits == 8 else "int4", (QData(read, source),)
        return QuantizedWeight(
            "plain", element, N, K, scales.device, qdata, scales, None if plain else zeros, groups
        )

    def from_quantized(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        scales, half = contents.scales, 1 << (self.bits - 1)
        assert scales is not None
        tensors = self._start(Spec((contents.N, contents.K), scales.dtype), contents.device)
        if not contents.N * contents.K:
            return self, tensors
        symmetric, zeros = contents.zeros is None, contents.zeros
        if zeros is None:
            zeros = torch.zeros_like(scales, dtype=torch.int8)
        tables = [contents.regular(table, self.group_size) for table in (scales, zeros)]
        if "g_idx" in tensors and scales.shape[1] == len(tensors["scales"]):
            tables = [scales, zeros]
            tensors["g_idx"].copy_(contents.column_groups)
        if tables[0] is None or tables[1] is None:
            kindred = WIDTHS[self.bits](group_size=self.group_size, symmetric=symmetric)
            return kindred.from_quantized(contents)
        tensors["scales"] = tables[0].T.clone(memory_format=torch.contiguous_format)
        tensors["qzeros"].copy_(self._pack_zeros(tables[1].T.view(torch.uint8) + half))
        for rows, cols, codes in contents.pieces():
            self._store_codes(tensors, rows, cols, codes.view(torch.uint8) + half)
        return self, tensors
