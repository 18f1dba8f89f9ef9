"""What the formats in `microscaled` share: their codes and the reference. Scales are theirs."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, pack, round_into, same_bits, tiles, unpack
from weightpress.formats.base import Format, Spec, Tensors
from weightpress.formats.common.compressed_tensors import Granularity, StockFormat
from weightpress.formats.common.quantized import require_finite
from weightpress.quant.elements import e2m1_values, scale_values
from weightpress.quant.weight import QuantizedWeight, regular_groups, stored_qdata

if TYPE_CHECKING:
    from weightpress.kernels.codecs.microscaled import MicroscaledParams


def _to_e2m1(y: torch.Tensor) -> torch.Tensor:
    """Ties go to the even code. Only what is below zero has the sign, so -0.0 has none."""
    size, code = y.abs(), (y < 0).view(torch.uint8) << 3
    for i, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        code += size >= tie if i % 2 else size > tie
    return code


def to_e4m3(y: torch.Tensor) -> torch.Tensor:
    return y.masked_fill(y == 0, 0).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


@dataclass(frozen=True, kw_only=True)
class Microscaled(StockFormat):
    group: ClassVar[int]
    scale_kind: ClassVar[str]
    _not_finite: ClassVar[int]  # the scale of a group that holds NaN or infinity

    ct_type = "float"

    @property
    def granularity(self) -> Granularity:
        return Granularity(1, self.group)

    @abstractmethod
    def _scales(self, largest: torch.Tensor, tensors: Tensors) -> torch.Tensor:
        """The bytes for groups of these largest magnitudes."""

    @abstractmethod
    def _scaled(self, tile: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The weights over their scales, in fp32."""

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        if self.bits == 4:
            codes = Spec((N, cdiv(K, 2)), torch.uint8)
        else:
            codes = Spec((N, K), torch.float8_e4m3fn)
        return {self.codes_name: codes, "weight_scale": Spec((N, cdiv(K, self.group)), torch.uint8)}

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        self._require_specs(tensors, self.specs(weight), weight)
        return tensors

    def check_finite(self, weight: torch.Tensor, tensors: Tensors) -> None:
        scales = tensors["weight_scale"].view(torch.uint8)
        if scales.numel() and int(scales.max()) >= self._not_finite:
            require_finite(self.name, weight)

    def _start(self, weight: torch.Tensor) -> Tensors:
        """The tensors that `encode` fills, with what it must know beforehand."""
        return self._allocate(Spec.of(weight), weight.device)

    def _spread(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        """Each weight's scale in fp32. A tile starts with a group."""
        stored = tensors["weight_scale"].view(torch.uint8)[rows, self._groups(cols)]
        scales = scale_values(stored, self.scale_kind)
        if "weight_global_scale" in tensors:
            scales = scales / tensors["weight_global_scale"]
        return scales.repeat_interleave(self.group, 1)[:, : cols.stop - cols.start]

    def _groups(self, cols: slice) -> slice:
        return slice(cols.start // self.group, cdiv(cols.stop, self.group))

    def encode(self, weight: torch.Tensor) -> Tensors:
        tensors = self._start(weight)
        codes, scales = (tensors[n].view(torch.uint8) for n in (self.codes_name, "weight_scale"))
        for rows, cols in tiles(weight):
            tile = weight[rows, cols]
            sizes = torch.nn.functional.pad(tile.abs(), (0, -tile.shape[1] % self.group))
            largest = sizes.reshape(len(tile), -1, self.group).amax(2)
            stored = self._scales(largest, tensors)
            stored = stored.masked_fill(~largest.isfinite(), self._not_finite)
            scales[rows, self._groups(cols)] = stored
            scaled = self._scaled(tile, self._spread(tensors, rows, cols))
            if self.bits == 4:
                codes[rows, cols.start // 2 : cdiv(cols.stop, 2)] = pack(_to_e2m1(scaled), 4)
            else:
                codes[rows, cols] = to_e4m3(scaled)
        return tensors

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        codes = tensors[self.codes_name]
        for rows, cols in tiles(out):
            if self.bits == 4:
                values = e2m1_values(unpack(codes[rows], 4, cols))
            else:
                values = codes[rows, cols].float()
            round_into(out[rows, cols], values * self._spread(tensors, rows, cols))

    def _scheme(self) -> "MicroscaledParams":
        from weightpress.kernels.codecs.microscaled import MicroscaledParams

        return MicroscaledParams(self.name, self.bits, self.group, self.codes_name)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs import microscaled

        given = self.options.get("global_scale")
        return microscaled.encoder(
            self._scheme(), weight, given, lambda: self._allocate(Spec.of(weight), weight.device)
        )

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs import microscaled

        return microscaled.decoder(self._scheme(), tensors, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, kernels: bool) -> QuantizedWeight:
        (N, K), scales = weight.shape, tensors["weight_scale"].view(torch.uint8)
        divisor = tensors.get("weight_global_scale")
        return QuantizedWeight(
            "plain",
            "e2m1" if self.bits == 4 else "fp8",
            N,
            K,
            scales.device,
            (stored_qdata(tensors[self.codes_name], self.bits, K),),
            scales if K else scales.new_zeros(N, 1),
            groups=regular_groups(K, self.group),
            byte_scales=self.scale_kind,
            global_scale=None if divisor is None else divisor.expand(N, 1),
        )

    def from_quantized(self, contents: QuantizedWeight) -> tuple[Format, Tensors]:
        assert contents.scales is not None
        scales, global_scale = contents.regular(contents.scales, self.group), contents.global_scale
        if scales is None or (
            global_scale is not None and not same_bits(global_scale[1:], global_scale[:-1])
        ):
            raise self._unstorable()
        specs = self.specs(Spec((contents.N, contents.K), torch.float32))
        tensors = {name: scales.new_ones(s.shape, dtype=s.dtype) for name, s in specs.items()}
        tensors["weight_scale"].view(torch.uint8).copy_(scales)
        for rows in contents.slabs():
            fields = contents.qdata[0].read(rows)
            tensors[self.codes_name].view(torch.uint8)[rows] = pack(fields, self.bits)
        if global_scale is not None and contents.N:
            tensors["weight_global_scale"].copy_(global_scale[0])
        return self, tensors
