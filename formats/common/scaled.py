"""What compressed-tensors' scaled formats share: scales, zero points, and the reference's loops.

Arithmetic runs in the weight's dtype, as in compressed-tensors' eager encoder: torch computes each
step in fp32 and rounds it, and every one of those roundings changes bytes. Divisors are tensors,
because on a GPU torch turns division by a Python number into a multiplication.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from weightpress.autotune.space import Job
from weightpress.bits import TILE, as_integers, cdiv, magnitude_bits, round_into, same_bits, tiles
from weightpress.formats.base import Format, Spec, Tensors
from weightpress.formats.common.compressed_tensors import StockFormat
from weightpress.formats.common.quantized import fold
from weightpress.layouts.tensor_core.layout import ELEMENTS
from weightpress.quant.weight import QData, QuantizedWeight, regular_groups, stored_qdata

if TYPE_CHECKING:
    from weightpress.kernels.codecs.scaled.codec import Codec, ScaledParams


@dataclass(frozen=True, kw_only=True)
class ScaledFormat(StockFormat):
    """A format that stores a small code for each weight, and decodes `(code - zero) * scale`."""

    @abstractmethod
    def _codec(self) -> "Codec": ...

    @abstractmethod
    def _store_codes(
        self, tensors: Tensors, rows: slice, cols: slice, scaled: torch.Tensor
    ) -> None:
        """Round a tile of `weight / scale + zero` and store it."""

    @abstractmethod
    def _load_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        """A tile of codes, as fp32."""

    def _store_zeros(self, tensors: Tensors, zero: torch.Tensor) -> None:
        tensors["weight_zero_point"].copy_(zero.view_as(tensors["weight_zero_point"]))

    def _load_zeros(self, tensors: Tensors) -> torch.Tensor:
        return tensors["weight_zero_point"]

    @property
    def _span(self) -> float:
        """A symmetric scale is the largest magnitude over this."""
        return ((1 << self.bits) - 1) / 2

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        self._require_specs(tensors, self._stored_specs(tensors, weight), weight)
        return tensors

    def encode(self, weight: torch.Tensor) -> Tensors:
        tensors = self._allocate(Spec.of(weight), weight.device)
        for tensor in tensors.values():
            tensor.zero_()
        scale, zero = self._calibrate(*self._extremes(weight))
        tensors["weight_scale"].copy_(scale.view_as(tensors["weight_scale"]))
        if zero is not None:
            self._store_zeros(tensors, zero.to(torch.int8))
        for rows, cols in tiles(weight):
            scaled = self._runs(weight[rows, cols], cols) / self._spread(scale, rows, cols)
            if zero is not None:
                scaled += self._spread(zero, rows, cols)
            self._store_codes(tensors, rows, cols, scaled.flatten(1))
        return tensors

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        scale, shuffle = _table(tensors["weight_scale"]), tensors.get("weight_g_idx")
        zero = _table(self._load_zeros(tensors)) if self.has_zero_point else None
        for rows, cols in tiles(out):
            values = self._runs(self._load_codes(tensors, rows, cols), cols, shuffle)
            if zero is not None:
                values -= self._spread(zero, rows, cols, shuffle)
            values *= self._spread(scale, rows, cols, shuffle).float()
            round_into(out[rows, cols], values.flatten(1))

    def _extremes(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`min(0, min w)` and `max(0, max w)` of the weights under each scale, in 2-D."""
        height, width = self.granularity
        if not weight.numel():
            zeros = _table(weight.new_zeros(self.granularity.scale_shape(weight.shape)))
            return zeros, zeros

        if not weight.is_cpu or weight.shape[1] > TILE["cpu"]:
            lo, hi = fold(weight, width, "amin"), fold(weight, width, "amax")
        elif self.has_zero_point:  # a CPU is slow to reduce 16-bit floats
            wide = (weight[tile].float() for tile in tiles(weight))
            pairs = [(fold(tile, width, "amin"), fold(tile, width, "amax")) for tile in wide]
            lo, hi = (torch.cat(side).to(weight.dtype) for side in zip(*pairs, strict=True))
        else:  # the bits of magnitudes are in their order, with NaN last
            sizes = (as_integers(weight[t]) & magnitude_bits(weight.dtype) for t in tiles(weight))
            hi = torch.cat([fold(tile, width, "amax") for tile in sizes]).view(weight.dtype)
            lo = -hi
        if height != 1:
            lo, hi = fold(lo.T, height, "amin").T, fold(hi.T, height, "amax").T
        return lo.clamp(max=0), hi.clamp(min=0)

    def _calibrate(
        self, lo: torch.Tensor, hi: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        zero = None
        if self.has_zero_point:
            half = 1 << (self.bits - 1)
            scale = (hi - lo) / hi.new_full((1,), 2 * half - 1)
            zero = (-half - lo / scale).clamp(-half, half - 1).round().nan_to_num(0)
        else:
            scale = torch.maximum(-lo, hi) / hi.new_full((1,), self._span)
        return scale.masked_fill(scale == 0, torch.finfo(scale.dtype).eps), zero

    def _run(self, cols: slice, shuffle: torch.Tensor | None) -> int:
        """How many of a tile's columns in a row are sure to share a scale."""
        if shuffle is not None:
            return 1
        return math.gcd(self.granularity.columns or 0, cols.start, cols.stop)

    def _runs(
        self, tile: torch.Tensor, cols: slice, shuffle: torch.Tensor | None = None
    ) -> torch.Tensor:
        return tile.view(len(tile), -1, self._run(cols, shuffle))

    def _spread(
        self, table: torch.Tensor, rows: slice, cols: slice, shuffle: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Each run's entry of a table of scales or zero points, broadcastable to `_runs`."""
        (height, width), run = self.granularity, self._run(cols, shuffle)
        if height == 1:
            table = table[rows]
        elif height is not None:
            table = table[torch.arange(rows.start, rows.stop, device=table.device) // height]
        if shuffle is not None:
            table = table[:, shuffle[cols]]
        elif width is not None and table.shape[1] > 1:
            table = table[:, cols.start // width : cdiv(cols.stop, width)]
            if run < width:
                table = table.repeat_interleave(width // run, 1)[:, cols.start % width // run :]
                table = table[:, : (cols.stop - cols.start) // run]
        return table[:, :, None]

    def _sheet(self, tensors: Tensors, K: int) -> QData:
        return stored_qdata(tensors["weight"], 8, K)

    def to_quantized(self, tensors: Tensors, weight: Spec, kernels: bool) -> QuantizedWeight:
        N, K = weight.shape
        element = "fp8" if self.ct_type == "float" else "int4" if self.bits <= 4 else "int8"
        qdata = (self._sheet(tensors, K),)
        codes = QuantizedWeight("plain", element, N, K, tensors["weight_scale"].device, qdata)
        return self.with_tables(codes, tensors)

    def with_tables(self, codes: QuantizedWeight, tensors: Tensors) -> QuantizedWeight:
        """Bare codes, with the stored scales and zero points."""
        height, width = self.granularity

        def by_row(table: torch.Tensor) -> torch.Tensor:
            table = _table(table) if table.numel() else table.new_ones(codes.N, 1)
            return table.repeat_interleave(height or codes.N, 0)[: codes.N]

        zeros = by_row(self._load_zeros(tensors)).to(torch.int8) if self.has_zero_point else None
        shuffle = tensors.get("weight_g_idx")
        groups = regular_groups(codes.K, width) if shuffle is None else shuffle.cpu().long()
        return replace(codes, scales=by_row(tensors["weight_scale"]), zeros=zeros, groups=groups)

    def tables(self, contents: QuantizedWeight) -> Tensors | None:
        """The stored scales and zero points, or None if this format cannot share them so."""
        assert contents.scales is not None
        height, width = self.granularity.rows or contents.N, self.granularity.columns
        specs = self.specs(Spec((contents.N, contents.K), contents.scales.dtype))
        tensors = {
            name: contents.scales.new_zeros(spec.shape, dtype=spec.dtype)
            for name, spec in specs.items()
            if name in ("weight_scale", "weight_zero_point")
        }
        for name, whole in zip(tensors, (contents.scales, contents.zeros), strict=False):
            assert whole is not None
            if (table := contents.regular(whole, width)) is None:
                return None
            if not table.numel():
                continue
            shared = table[::height]
            if not same_bits(shared.repeat_interleave(height, 0)[: contents.N], table):
                return None
            if name == "weight_scale":
                tensors[name].copy_(shared.reshape(tensors[name].shape))
            else:
                self._store_zeros(tensors, shared.contiguous())
        return tensors

    def from_quantized(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        for format in self.fallback_formats():
            if tables := format.tables(contents):
                return format, {"weight": contents.whole(ELEMENTS[contents.element]), **tables}
        return self._restore_otherwise(contents)

    def _restore_otherwise(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        raise self._unstorable()

    def _scheme(self) -> "ScaledParams":
        from weightpress.kernels.codecs.scaled.codec import ScaledParams

        return ScaledParams(self.name, self._codec(), *self.granularity, not self.has_zero_point)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.scaled import dispatch

        def allocate() -> Tensors:
            tensors = self._allocate(Spec.of(weight), weight.device)
            zero = tensors.get("weight_zero_point")
            if zero is not None and zero.dtype == torch.int32:  # packed ones are ORed into place
                zero.zero_()
            if self.bits not in (4, 8) and weight.shape[1] % 32:  # the kernel skips the padding
                tensors["weight_packed"].zero_()
            return tensors

        return dispatch.encoder(self._scheme(), weight, allocate)

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.scaled import dispatch

        return dispatch.decoder(self._scheme(), tensors, out)


def _table(entries: torch.Tensor) -> torch.Tensor:
    """Scales or zero points in 2-D, also when there is one for the whole tensor."""
    return entries if entries.ndim == 2 else entries[None]


def nearest_code(scaled: torch.Tensor, bits: int) -> torch.Tensor:
    """The nearest signed integer of this many bits, ties to even, as int8. Overwrites `scaled`."""
    half = 1 << (bits - 1)
    return scaled.clamp_(-half, half - 1).round_().to(torch.int8)
