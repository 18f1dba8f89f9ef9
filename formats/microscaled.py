"""`mxfp4`, `mxfp8` and `nvfp4`: small floats, with a one-byte scale for each 32 or 16.

weight_packed        uint8 [N, ceil(K / 2)]  e2m1, the even column in the low nibble
weight               float8_e4m3fn [N, K]    instead, for `mxfp8`
weight_scale         [N, groups]             uint8 e for 2**(e - 127); for `nvfp4`, float8_e4m3fn
weight_global_scale  float32 [1]             `nvfp4` only. It divides every scale
"""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, pack, round_once, same_bits, tiles, unpack
from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec, Tensors
from weightpress.formats.quantized import require_finite
from weightpress.formats.stock import Sharing, StockFormat
from weightpress.layouts.contents import Contents, regular_groups, stored_sheet
from weightpress.layouts.values import e2m1_values, scale_values

if TYPE_CHECKING:
    from weightpress.kernels.microscaled import Scheme

_E4M3 = torch.float8_e4m3fn


def _to_e2m1(y: torch.Tensor) -> torch.Tensor:
    """Ties go to the even code. Only what is below zero has the sign, so -0.0 has none."""
    size, code = y.abs(), (y < 0).view(torch.uint8) << 3
    for i, tie in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        code += size >= tie if i % 2 else size > tie
    return code


def _to_e4m3(y: torch.Tensor) -> torch.Tensor:
    return y.masked_fill(y == 0, 0).clamp(-448, 448).to(_E4M3).view(torch.uint8)


@dataclass(frozen=True, kw_only=True)
class Microscaled(StockFormat):
    group: ClassVar[int]
    scale_kind: ClassVar[str]
    _not_finite: ClassVar[int]  # the scale of a group that holds NaN or infinity

    ct_type = "float"

    @property
    def sharing(self) -> Sharing:
        return Sharing(1, self.group)

    @abstractmethod
    def _scales(self, largest: torch.Tensor, tensors: Tensors) -> torch.Tensor:
        """The bytes for groups of these largest magnitudes."""

    @abstractmethod
    def _scaled(self, tile: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The weights over their scales, in fp32."""

    def specs(self, weight: Spec) -> dict[str, Spec]:
        N, K = weight.shape
        codes = Spec((N, cdiv(K, 2)), torch.uint8) if self.bits == 4 else Spec((N, K), _E4M3)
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
                codes[rows, cols] = _to_e4m3(scaled)
        return tensors

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        codes = tensors[self.codes_name]
        for rows, cols in tiles(out):
            if self.bits == 4:
                values = e2m1_values(unpack(codes[rows], 4, cols))
            else:
                values = codes[rows, cols].float()
            out[rows, cols] = round_once(values * self._spread(tensors, rows, cols), out.dtype)

    def _scheme(self) -> "Scheme":
        from weightpress.kernels.microscaled import Scheme

        return Scheme(self.name, self.bits, self.group, self.codes_name)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels import microscaled

        given = self.options.get("global_scale")
        return microscaled.encoder(
            self._scheme(), weight, given, lambda: self._allocate(Spec.of(weight), weight.device)
        )

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels import microscaled

        return microscaled.decoder(self._scheme(), tensors, out)

    def contents(self, tensors: Tensors, weight: Spec, kernels: bool) -> Contents:
        (N, K), scales = weight.shape, tensors["weight_scale"].view(torch.uint8)
        divisor = tensors.get("weight_global_scale")
        return Contents(
            "plain",
            "e2m1" if self.bits == 4 else "fp8",
            N,
            K,
            scales.device,
            (stored_sheet(tensors[self.codes_name], self.bits, K),),
            scales if K else scales.new_zeros(N, 1),
            groups=regular_groups(K, self.group),
            byte_scales=self.scale_kind,
            divisors=None if divisor is None else divisor.expand(N, 1),
        )

    def restore(self, contents: Contents) -> tuple[Format, Tensors]:
        assert contents.scales is not None
        scales, divisors = contents.regular(contents.scales, self.group), contents.divisors
        if scales is None or (divisors is not None and not same_bits(divisors[1:], divisors[:-1])):
            raise self._unstorable()
        specs = self.specs(Spec((contents.N, contents.K), torch.float32))
        tensors = {name: scales.new_ones(s.shape, dtype=s.dtype) for name, s in specs.items()}
        tensors["weight_scale"].view(torch.uint8).copy_(scales)
        for rows in contents.slabs():
            fields = contents.sheets[0].read(rows)
            tensors[self.codes_name].view(torch.uint8)[rows] = pack(fields, self.bits)
        if divisors is not None and contents.N:
            tensors["weight_global_scale"].copy_(divisors[0])
        return self, tensors


@dataclass(frozen=True, kw_only=True)
class Mx(Microscaled):
    group = 32
    scale_kind = "e8m0"
    _not_finite = 255
    ct_extras: ClassVar[dict[str, Any]] = {"scale_dtype": "torch.uint8"}

    def _scales(self, largest: torch.Tensor, tensors: Tensors) -> torch.Tensor:
        size = largest.float()
        if largest.dtype == torch.float16:
            size = size.clamp(min=2.0**-14)
        exponent = (size.view(torch.int32) + 0x200000) >> 23  # rounds up from 1.75
        exponent = (exponent - (2 if self.bits == 4 else 8)).clamp(0, 255)
        if largest.dtype == torch.float16:  # the peer's scale underflows, and it takes 1 instead
            exponent = exponent.masked_fill(largest.float() < 0.75 * 2.0**-14, 127)
        return exponent.to(torch.uint8)

    def _scaled(self, tile: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return (tile.float() / scales).to(tile.dtype).float()


class Mxfp4(Mx):
    name = "mxfp4"
    bits = 4
    ct_format = "mxfp4-pack-quantized"

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        """Also takes gpt-oss's `blocks` [..., K / 32, 16] and `scales`. Experts become rows."""
        if tensors.keys() == {"blocks", "scales"}:
            blocks, scales = tensors["blocks"], tensors["scales"]
            if scales.ndim < 2 or blocks.shape != (*scales.shape, 16):
                raise InputError(
                    f"{self.name}: blocks must hold 16 bytes for each of the scales, "
                    f"got {Spec.of(blocks)} and {Spec.of(scales)}"
                )
            codes = blocks.flatten(-2).flatten(0, -2)
            tensors = {"weight_packed": codes, "weight_scale": scales.flatten(0, -2)}
        return super().validate(tensors, weight)


class Mxfp8(Mx):
    name = "mxfp8"
    bits = 8
    ct_format = "mxfp8-quantized"


def _global_scale(weights: Iterable[torch.Tensor]) -> torch.Tensor:
    """[1]: what takes these weights' largest scale to 448. Each step rounds to their dtype."""
    sizes = []
    for weight in weights:
        sizes.append(weight.new_full((1,), torch.finfo(weight.dtype).smallest_normal))
        sizes += [weight[tile].abs().amax().view(1) for tile in tiles(weight)]
    largest = torch.cat(sizes).amax().view(1)
    return (torch.ones_like(largest) / largest * 2688).float().nan_to_num(1, 1)


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Microscaled):
    global_scale: Any = None  # a number, or a tensor of one. None fits it to the weight

    name = "nvfp4"
    bits = 4
    group = 16
    scale_kind = "e4m3"
    _not_finite = 0x7F
    ct_format = "nvfp4-pack-quantized"
    ct_extras: ClassVar[dict[str, Any]] = {
        "strategy": "tensor_group",
        "scale_dtype": "torch.float8_e4m3fn",
    }

    def __post_init__(self) -> None:
        given = self.global_scale
        if given is None:
            return
        if isinstance(given, torch.Tensor) and given.numel() == 1:
            given = given.item()
        number = given if type(given) in (int, float) else math.nan
        value = torch.tensor(number, dtype=torch.float32)
        if not 2.0**-119 < value < math.inf:  # below that, 448 / value is not finite
            raise InputError(
                f"{self.name}: option global_scale must be a positive number or None, got {given!r}"
            )
        object.__setattr__(self, "global_scale", value.item())

    def as_stored(self) -> "Nvfp4":
        return dataclasses.replace(self, global_scale=None)  # a tensor holds it

    def among(self, siblings: Iterable[torch.Tensor]) -> "Nvfp4":
        """Engines that fuse layers keep one global scale, and do not rescale for the others."""
        return Nvfp4(global_scale=_global_scale(siblings).item() or 1.0)  # 0 after an infinity

    def specs(self, weight: Spec) -> dict[str, Spec]:
        specs = super().specs(weight)
        specs["weight_scale"] = specs["weight_scale"]._replace(dtype=_E4M3)
        return {**specs, "weight_global_scale": Spec((1,), torch.float32)}

    def _start(self, weight: torch.Tensor) -> Tensors:
        tensors = super()._start(weight)
        tensors["weight_global_scale"][:] = self.global_scale or _global_scale([weight])
        return tensors

    def _scales(self, largest: torch.Tensor, tensors: Tensors) -> torch.Tensor:
        sixth = (largest / largest.new_full((1,), 6)).float()
        stored = _to_e4m3(sixth * tensors["weight_global_scale"])
        return stored.masked_fill(stored == 0, 0x20)  # 0.125

    def _scaled(self, tile: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return tile.float() / scales
