"""The bytes of llama.cpp's blocks, and the fields in them. `quant/gguf_blocks.py` has the types."""

from typing import NamedTuple

import torch

from weightpress.quant.elements import E2M1, IntegerType
from weightpress.quant.gguf_blocks import BlockType, Plane


class Scales(NamedTuple):
    """Each has a row for every block. Those that a type lacks are None."""

    d: torch.Tensor  # fp16 [blocks, 1], or MXFP4's exponent as uint8
    m: torch.Tensor | None = None
    a: torch.Tensor | None = None  # int8 [blocks, groups]
    b: torch.Tensor | None = None

    def steps(self) -> torch.Tensor:
        """What each group's levels are multiplied by, in fp32."""
        if self.d.dtype == torch.uint8:
            return torch.exp2(self.d.double() - 128).float()
        return self.d.float() if self.a is None else self.d.float() * self.a

    def offsets(self) -> torch.Tensor | None:
        if self.m is None:
            return None
        return self.m.float() if self.b is None else -(self.m.float() * self.b)


def _read(data: torch.Tensor, planes: tuple[Plane, ...], count: int) -> torch.Tensor:
    """uint8 [blocks, count]. Fields of 8 bits are raised like the others."""
    found, low = data.new_zeros(len(data), count), 0
    for at, bits, run in planes:
        runs = torch.unflatten(data[:, at : at + count * bits // 8], 1, (-1, run))
        fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        found |= torch.cat(fields, 2).flatten(1) << low
        low += bits
    return found ^ 128 if low == 8 else found


def _write(data: torch.Tensor, planes: tuple[Plane, ...], values: torch.Tensor) -> None:
    for at, bits, run in planes:
        fields = values ^ 128 if bits == 8 else values & (1 << bits) - 1
        first, *others = torch.unflatten(fields, 1, (-1, 8 // bits, run)).unbind(2)
        runs = sum((field << bits * i for i, field in enumerate(others, 1)), first).flatten(1)
        data[:, at : at + runs.shape[1]] = runs
        values = values >> bits % 8


def read_codes(block: BlockType, data: torch.Tensor) -> torch.Tensor:
    """From [blocks, bytes], the unsigned codes [blocks, weights]."""
    return _read(data, block.codes, block.size)


def read_scales(block: BlockType, data: torch.Tensor) -> Scales:
    def half(at: int) -> torch.Tensor:
        return data.new_empty(len(data), 2).copy_(data[:, at : at + 2]).view(torch.float16)

    if block.element is E2M1:
        return Scales(data[:, :1].clone())
    d, m, groups = half(block.d), None if block.m is None else half(block.m), 256 // block.group
    if block.scattered:
        # Groups 0 to 3 have a byte each. Its top two bits go above the nibble of group 4 to 7.
        own, nibbles = torch.unflatten(data[:, 4:12], 1, (2, 4)), data[:, 12:16]
        later = torch.stack([nibbles & 15, nibbles >> 4], 1) | own >> 6 << 4
        return Scales(d, m, *torch.cat([own & 63, later], 2).view(torch.int8).unbind(1))
    if not block.factors:
        return Scales(d, m)
    if m is not None:
        return Scales(d, m, *_read(data, block.factors, 2 * groups).view(torch.int8).chunk(2, 1))
    raised = _read(data, block.factors, groups)
    return Scales(d, None, (raised - (1 << block.factor_bits - 1)).view(torch.int8))


def pack(block: BlockType, codes: torch.Tensor, scales: Scales) -> torch.Tensor:
    """The inverse of `read_codes` and `read_scales`."""
    data, (d, m, a, b) = codes.new_empty(len(codes), block.nbytes), scales
    _write(data, block.codes, codes)
    for at, value in (block.d, d), (block.m, m):
        if at is not None and value is not None:
            data[:, at : at + value.itemsize] = value.flatten().clone()[:, None].view(torch.uint8)
    if a is not None and b is None:
        _write(data, block.factors, a.view(torch.uint8) + (1 << block.factor_bits - 1))
    elif a is not None and b is not None and block.scattered:
        own, later = torch.stack([a, b], 1).view(torch.uint8).chunk(2, 2)
        data[:, 4:12] = (own | later >> 4 << 6).flatten(1)
        data[:, 12:16] = later[:, 0] & 15 | later[:, 1] << 4
    elif a is not None and b is not None:
        _write(data, block.factors, torch.cat([a, b], 1).view(torch.uint8))
    return data


def raised_by(block: BlockType) -> int:
    """What makes a code of the type's element unsigned."""
    return -int(block.element.min) if isinstance(block.element, IntegerType) else 0


def dequantize(block: BlockType, data: torch.Tensor) -> torch.Tensor:
    """From [blocks, bytes], the fp32 weights [blocks, weights]."""
    codes = torch.unflatten(read_codes(block, data), 1, (-1, block.group))
    scales = read_scales(block, data)
    steps, offsets = scales.steps()[:, :, None], scales.offsets()
    if offsets is not None:
        return codes.float().mul_(steps).add_(offsets[:, :, None]).flatten(1)
    if isinstance(block.element, IntegerType):
        levels = codes.float().sub_(raised_by(block))
    else:
        levels = block.element.to_values(codes)
    if block.element is E2M1:  # whose levels are doubled, and have no -0.0
        levels = levels.mul_(2).add_(0.0)
    return levels.mul_(steps).flatten(1)
