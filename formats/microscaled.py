"""`mxfp4`, `mxfp8` and `nvfp4`: small floats, with a one-byte scale for each 32 or 16.

weight_packed        uint8 [N, ceil(K / 2)]  e2m1, the even column in the low nibble
weight               float8_e4m3fn [N, K]    instead, for `mxfp8`
weight_scale         [N, groups]             uint8 e for 2**(e - 127); for `nvfp4`, float8_e4m3fn
weight_global_scale  float32 [1]             `nvfp4` only. It divides every scale
"""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from weightpress.bits import tiles
from weightpress.errors import InputError
from weightpress.formats.base import Spec, Tensors
from weightpress.formats.common.microscaled import Microscaled, to_e4m3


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

    def with_shared_scale(self, siblings: Iterable[torch.Tensor]) -> "Nvfp4":
        """Engines that fuse layers keep one global scale, and do not rescale for the others."""
        return Nvfp4(global_scale=_global_scale(siblings).item() or 1.0)  # 0 after an infinity

    def specs(self, weight: Spec) -> dict[str, Spec]:
        specs = super().specs(weight)
        specs["weight_scale"] = specs["weight_scale"]._replace(dtype=torch.float8_e4m3fn)
        return {**specs, "weight_global_scale": Spec((1,), torch.float32)}

    def _start(self, weight: torch.Tensor) -> Tensors:
        tensors = super()._start(weight)
        tensors["weight_global_scale"][:] = self.global_scale or _global_scale([weight])
        return tensors

    def _scales(self, largest: torch.Tensor, tensors: Tensors) -> torch.Tensor:
        sixth = (largest / largest.new_full((1,), 6)).float()
        stored = to_e4m3(sixth * tensors["weight_global_scale"])
        return stored.masked_fill(stored == 0, 0x20)  # 0.125

    def _scaled(self, tile: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return tile.float() / scales
