"""The scales of a weight with float offsets or factors, as llama.cpp's blocks have them.

They all lie in the tensor `scales`. Each block has, packed as `scales.pack_params` packs 16 bits:

    the fp16 scales    one for each K tile of a row if its slots agree, else one for each slot
    the fp16 offsets   likewise, if there are any
    the factors        a byte for the scale, then any for the offset. Beside 2-bit codes these are
                       the nibbles of one byte. Slots of one byte go in pairs
"""

import torch

from weightpress.bits import same_bits
from weightpress.kernels.gemm.layout import ComputeLayout
from weightpress.layouts.tensor_core.scales import pack_params, unpack_params
from weightpress.specs import Tensors


def factor_bits(tables: Tensors, code_bits: int) -> int:
    return 8 * (("scale_factors" in tables) + ("offset_factors" in tables and code_bits > 2))


def pack(layout: ComputeLayout, tables: Tensors) -> tuple[ComputeLayout, torch.Tensor]:
    """`tables` are those of a `QuantizedWeight`, with a column for each slot."""
    size, slots = layout.group_size, 128 // layout.group_size
    floats = [tables[name] for name in ("scales", "offsets") if name in tables]
    tiles = [torch.unflatten(table, 1, (layout.k_tiles, slots)) for table in floats]
    shared = layout.factor_bits and all(same_bits(t[..., 1:], t[..., :-1]) for t in tiles)
    layout = layout._replace(block_size=128 if shared else size)
    parts = [pack_params(t[:, :: slots if shared else 1], layout.block_size) for t in floats]
    if layout.factor_bits:
        factors = tables["scale_factors"].view(torch.uint8).short()
        if "offset_factors" in tables:
            factors |= tables["offset_factors"].short() << layout.factor_bits // 2
        if layout.factor_bits == 8:
            factors = factors[:, ::2] | factors[:, 1::2] << 8
        parts.append(pack_params(factors, size * 16 // layout.factor_bits))
    return layout, torch.cat([part.flatten(2) for part in parts], 2)


def unpack(layout: ComputeLayout, words: torch.Tensor) -> Tensors:
    """The inverse of `pack`."""
    names, width = ["scales", "offsets"][: 1 + layout.has_offsets], 1024 // layout.block_size
    *floats, rest = words.tensor_split([width * (i + 1) for i in range(len(names))], 2)

    def read(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return unpack_params(
            torch.unflatten(part, 2, (8, part.shape[2] // 8)).contiguous(), dtype, layout.stored
        )

    times = layout.block_size // layout.group_size
    tables = {
        name: read(part, torch.int16).repeat_interleave(times, 1).view(torch.float16)
        for name, part in zip(names, floats, strict=True)
    }
    if bits := layout.factor_bits:
        factors = read(rest, torch.int16)
        if bits == 8:
            factors = torch.stack([factors & 255, factors >> 8 & 255], 2).flatten(1)
        if layout.has_offsets:
            tables["offset_factors"] = (factors >> bits // 2).to(torch.int8)
            factors = factors & (1 << bits // 2) - 1
        tables["scale_factors"] = factors.to(torch.int8)
    return tables
