"""llama.cpp's encoders that do not search, with each of its roundings. `x` is fp32 [blocks, 32]."""

import torch

from weightpress.formats.gguf.blocks import Scales
from weightpress.quant.elements import E2M1
from weightpress.quant.gguf_blocks import BlockType


def _first(x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """The first chosen weight of each block, which settles a sign."""
    return x.gather(1, chosen.view(torch.uint8).argmax(1, keepdim=True))


def _scale(x: torch.Tensor, extent: torch.Tensor, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale, and `x` times its reciprocal from before it is rounded to fp16."""
    d = extent / extent.new_full((1,), steps)
    return d.half(), x * (torch.ones_like(d) / d).masked_fill_(d == 0, 0)


def _truncate(scaled: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """If the reciprocal overflowed, x86 gives zeros. The stored scale is then 0."""
    return scaled.nan_to_num_(0, 0, 0).clamp_(low, high).to(torch.int8).view(torch.uint8)


def quantize(block: BlockType, x: torch.Tensor) -> tuple[torch.Tensor, Scales]:
    largest, half = x.abs().amax(1, keepdim=True), 1 << block.element.bits - 1
    if block.element is E2M1:
        return _mxfp4(x, largest)
    if block.element.bits == 8:
        d, scaled = _scale(x, largest, 127)
        away = scaled + scaled.new_full((1,), 0.5 - 2.0**-25).copysign(scaled)  # ties go outward
        return _truncate(away, -127, 127) ^ 128, Scales(d)
    if block.m is None:
        negative = (_first(x, x.abs() == largest) < 0) & (largest > 0)
        d, scaled = _scale(x, largest.where(~negative, -largest), -half)
        return _truncate(scaled.add_(half + 0.5), 0, 2 * half - 1), Scales(d)
    low, high = x.aminmax(dim=1, keepdim=True)
    low = low.where(low != 0, _first(x, x == 0))
    d, scaled = _scale(x - low, (high - low).abs(), 2 * half - 1)
    return _truncate(scaled.add_(0.5), 0, 2 * half - 1), Scales(d, low.half())


def _mxfp4(x: torch.Tensor, largest: torch.Tensor) -> tuple[torch.Tensor, Scales]:
    """The fp32 logarithm rounds up just below a power of two, and a tiny block's exponent wraps."""
    exponent = largest.double().log2().float().floor().add_(125).nan_to_num_(253, 253, 0)
    scales = Scales(exponent.int().to(torch.uint8))
    doubled = x.abs().double() / scales.steps()
    codes = torch.zeros_like(x, dtype=torch.uint8)
    for below, above in zip(E2M1.levels[:7], E2M1.levels[1:8], strict=True):
        codes += doubled > below + above
    return codes | ((x < 0) & (codes > 0)).view(torch.uint8) << 3, scales
