"""`mxfp4`, `mxfp8` and `nvfp4`: small floats, with a one-byte scale for each 32 or 16.

weight_packed        uint8 [N, ceil(K / 2)]  e2m1, the even column in the low nibble
weight               float8_e4m3fn [N, K]    instead, for `mxfp8`
weight_scale         [N, groups]             uint8 e for 2**(e - 127); for `nvfp4`, float8_e4m3fn
weight_global_scale  float32 [1]             `nvfp4` only. It divides every scale
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv, pack, tiles, unpack
from weightpress.errors import InputError
from weightpress.formats.common.packer import Packer
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.common.validation import require_finite
from weightpress.quant.elements import E2M1, FP8
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.subnormal_scales import raise_if_clipped
from weightpress.specs import Spec, Tensors

if TYPE_CHECKING:
    from weightpress.kernels.codecs.microscaled import MicroscaledParams

_NOT_FINITE = {"e8m0": 0xFF, "e4m3": 0x7F}  # the scale of a group that holds NaN or infinity


class MxScheme(Scheme):
    """Scales are powers of two."""

    byte_scales = "e8m0"

    def choose_qparams(self, weight: torch.Tensor) -> QParams:
        size = largest = self.granularity.abs_max(weight).float()
        if weight.dtype == torch.float16:  # the peer rounds these up too, and wipes smaller groups
            size = torch.where(largest < 0.75 * 2.0**-14, largest, largest.clamp(min=2.0**-14))
        exponent = (size.view(torch.int32) + 0x200000) >> 23  # rounds up from 1.75
        exponent = exponent.sub_(int(math.log2(self.element.max))).clamp_(0, 255).to(torch.uint8)
        if weight.dtype == torch.float16:  # a scale of 2**-23 tells all subnormals apart
            exponent.clamp_(min=127 - 23).masked_fill_(largest == 0, 127)
        exponent.masked_fill_(~largest.isfinite(), _NOT_FINITE["e8m0"])
        return QParams(Spec.of(weight), exponent)

    def _quantize(self, w: torch.Tensor, qparams: QParams) -> torch.Tensor:
        return self.element.to_codes((w.float() / self._scale_values(qparams)).to(w.dtype).float())


@dataclass(frozen=True)
class Nvfp4Scheme(Scheme):
    """Scales are e4m3, and a global scale brings the largest of them to the top of that range."""

    global_scale: float | None = None  # None fits it to the weight

    byte_scales = "e4m3"

    def choose_qparams(self, weight: torch.Tensor) -> QParams:
        largest = self.granularity.abs_max(weight)
        global_scale = weight.new_empty(1, dtype=torch.float32)
        global_scale[:] = self.global_scale or _global_scale([largest])
        scales = largest / largest.new_full((1,), self.element.max)
        scales = raise_if_clipped(scales, largest, self.element.max).float().mul_(global_scale)
        # Rounding down to 0 or to the least e4m3, 2**-9, would wipe or clip a group: favour up.
        scales = torch.where(scales < 2.0**-8, scales + 2.0**-11, scales)
        scales = FP8.to_codes(scales).view(torch.uint8)
        scales.masked_fill_(scales == 0, 0x20)  # 0.125
        scales.masked_fill_(~largest.isfinite(), _NOT_FINITE["e4m3"])
        return QParams(Spec.of(weight), scales, global_scale=global_scale)

    def _quantize(self, w: torch.Tensor, qparams: QParams) -> torch.Tensor:
        return self.element.to_codes(w.float() / self._scale_values(qparams))


def _global_scale(weights: Iterable[torch.Tensor]) -> torch.Tensor:
    """The factor [1] that takes the weights' largest scale to 448, computed in their dtype.

    Where that overflows the peer takes 1, which ruins fp16 weights below 0.041. Those get fp32.
    """
    sizes = []
    for weight in weights:
        sizes.append(weight.new_zeros(1))
        sizes += [weight[tile].abs().amax().view(1) for tile in tiles(weight)]
    largest = torch.cat(sizes).amax().view(1)
    top = FP8.max * E2M1.max
    scale = (torch.ones_like(largest) / largest * top).float()
    if largest.dtype == torch.float16:
        scale = torch.where(scale.isinf(), torch.full_like(scale, top) / largest.float(), scale)
    return scale.nan_to_num(1, 1)


class MicroscaledPacker(Packer):
    scale_dtypes = ()

    @property
    def codes_name(self) -> str:
        return "weight_packed" if self.bits == 4 else "weight"

    def specs(self) -> dict[str, Spec]:
        N, K = self.weight.shape
        specs = {
            self.codes_name: Spec((N, cdiv(K * self.bits, 8)), self.scheme.element.dtype),
            "weight_scale": Spec(self.table_shape, torch.uint8),
        }
        if self.scheme.byte_scales == "e4m3":
            specs["weight_scale"] = Spec(self.table_shape, torch.float8_e4m3fn)
            specs["weight_global_scale"] = Spec((1,), torch.float32)
        return specs

    def write_codes(self, tensors: Tensors, rows: slice, cols: slice, codes: torch.Tensor) -> None:
        span = slice(cols.start * self.bits // 8, cdiv(cols.stop * self.bits, 8))
        stored = tensors[self.codes_name].view(torch.uint8)
        stored[rows, span] = pack(codes.view(torch.uint8), self.bits)

    def read_codes(self, tensors: Tensors, rows: slice, cols: slice) -> torch.Tensor:
        stored = tensors[self.codes_name][rows]
        return unpack(stored, 4, cols) if self.bits == 4 else stored[:, cols]

    def write_qparams(self, tensors: Tensors, qparams: QParams) -> None:
        tensors["weight_scale"].view(torch.uint8).copy_(qparams.scales)
        if qparams.global_scale is not None:
            tensors["weight_global_scale"].copy_(qparams.global_scale)

    def read_qparams(self, tensors: Tensors) -> QParams:
        scales = tensors["weight_scale"].view(torch.uint8)
        return QParams(self.weight, scales, global_scale=tensors.get("weight_global_scale"))


class Microscaled(QuantizedFormat):
    bits: ClassVar[int]
    group: ClassVar[int] = 32

    @property
    def scheme(self) -> Scheme:
        return MxScheme(E2M1 if self.bits == 4 else FP8, Granularity(1, self.group))

    def packer(self, weight: Spec) -> MicroscaledPacker:
        return MicroscaledPacker(self.scheme, weight)

    def check_finite(self, weight: torch.Tensor, tensors: Tensors) -> None:
        scales = tensors["weight_scale"].view(torch.uint8)
        if scales.numel() and int(scales.max()) >= _NOT_FINITE[self.scheme.byte_scales]:
            require_finite(self.name, weight)

    def _kernel_params(self, dense: torch.Tensor) -> "MicroscaledParams":
        from weightpress.kernels.codecs.microscaled import MicroscaledParams

        codes_name = self.packer(Spec.of(dense)).codes_name
        return MicroscaledParams(self.name, self.bits, self.group, codes_name)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.microscaled import encoder

        given = self.options.get("global_scale")
        return encoder(self._kernel_params(weight), weight, given, lambda: self._allocate(weight))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.microscaled import decoder

        return decoder(self._kernel_params(out), tensors, out)


class Mxfp4(Microscaled):
    name = "mxfp4"
    bits = 4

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


class Mxfp8(Microscaled):
    name = "mxfp8"
    bits = 8


class Nvfp4(Microscaled):
    global_scale: Any = None  # a number, or a tensor of one. None fits it to the weight

    name = "nvfp4"
    bits = 4
    group = 16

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
        return replace(self, global_scale=None)  # weight_global_scale holds it

    def with_shared_scale(self, siblings: Iterable[torch.Tensor]) -> "Nvfp4":
        """Engines that fuse layers keep one global scale, and do not rescale for the others."""
        return Nvfp4(global_scale=_global_scale(siblings).item() or 1.0)  # 0 after an infinity

    @property
    def scheme(self) -> Scheme:
        return Nvfp4Scheme(E2M1, Granularity(1, self.group), global_scale=self.global_scale)
