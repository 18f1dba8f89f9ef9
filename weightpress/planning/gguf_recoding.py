"""Moves codes and scales between llama.cpp's blocks and compressed-tensors' formats, exactly."""

from collections.abc import Callable
from dataclasses import replace

import torch

from weightpress.bits import same_bits
from weightpress.errors import InputError
from weightpress.formats.gguf import GGUF_FORMATS, GgufFormat
from weightpress.formats.int_packed import WIDTHS
from weightpress.formats.microscaled import Mxfp4
from weightpress.packed import Packed
from weightpress.quant.elements import ELEMENTS, INT
from weightpress.quant.weight import QData, QuantizedWeight

_INTEGER_TYPES = [GGUF_FORMATS[name]() for name in ("Q4_0", "Q5_0", "Q8_0")]


def _with_levels(
    weight: QuantizedWeight, bits: int, change: Callable[[torch.Tensor, slice], torch.Tensor]
) -> QuantizedWeight:
    """With integer codes of `bits`: what `change` makes of the old codes' values in some rows."""
    old, new = ELEMENTS[weight.element], INT[bits].container

    def read(rows: slice) -> torch.Tensor:
        return new.to_fields(change(old.to_values(weight.codes(rows)), rows).to(torch.int8))

    narrow = bits * (bits != new.bits)
    return replace(
        weight, storage="plain", element=new.name, qdata=(QData(read),), narrow_bits=narrow
    )


def from_blocks(packed: Packed) -> Packed:
    """A weight in llama.cpp's blocks as integers or `mxfp4`. Any other comes back as it is."""
    format = packed._format
    if not isinstance(format, GgufFormat):
        return packed
    weight = format.to_quantized(packed._tensors, packed._weight, False)
    assert weight.scales is not None
    if weight.offsets is not None:
        raise InputError(f"{format} has float offsets, which compressed-tensors lacks")
    if weight.byte_scales:
        return Packed(*Mxfp4().from_quantized(weight), packed._weight)
    scales = (
        weight.scales
        if weight.scale_factors is None
        else weight.scales.float() * weight.scale_factors
    )
    # Some engines misread a negative scale. `code * -s` is `((-1 - code) - -1) * s`.
    flipped, group = scales < 0, format.block.group

    def flip(levels: torch.Tensor, rows: slice) -> torch.Tensor:
        return levels.where(~flipped[rows].repeat_interleave(group, 1), -1 - levels)

    bits, zeros = (
        8 if weight.element == "iq4" else weight.bits,
        -flipped.to(torch.int8) if flipped.any() else None,
    )
    plain = replace(
        _with_levels(weight, bits, flip), scales=scales.abs(), zeros=zeros, scale_factors=None
    )
    return Packed(
        *WIDTHS[bits](group_size=group, symmetric=zeros is None).from_quantized(plain),
        packed._weight,
    )


def to_blocks(packed: Packed, wanted: GgufFormat | None) -> Packed | None:
    """In `wanted`, or else the narrowest blocks that hold it. None if the weight has no scales."""
    format = packed._format
    if isinstance(format, GgufFormat) and wanted in (None, format):
        return packed
    weight = format.to_quantized(packed._tensors, packed._weight, False)
    if weight.scales is None:
        return None
    if weight.K % 32 or weight.regular(weight.scales, 32) is None:
        raise InputError("its scales do not each serve whole blocks of 32 consecutive weights")
    if (weight.element, weight.byte_scales) == ("e2m1", "e8m0"):
        target = wanted or GGUF_FORMATS["MXFP4"]()
        return Packed(*target.from_quantized(weight), packed._weight)
    if weight.element not in ("int4", "int8") or weight.tables.keys() - {"scales", "zeros"}:
        raise InputError(f"no block type of llama.cpp holds the values of {format.name}")

    bits = weight.bits + (weight.zeros is not None)
    fitting = [kind for kind in _INTEGER_TYPES if kind.block.element.bits >= bits]
    if not fitting or (target := wanted or fitting[0]) not in fitting:
        advice = f"use {fitting[0]}" if fitting else "no block type has so many"
        raise InputError(f"its codes, less any zero points, need {bits} bits; {advice}")
    if not same_bits((scales := weight.scales.half()).to(weight.scales.dtype), weight.scales):
        raise InputError("float16, in which a block keeps its scale, cannot hold all of its scales")

    def less_zeros(levels: torch.Tensor, rows: slice) -> torch.Tensor:
        return (
            levels if weight.zeros is None else levels - weight.zeros[rows][:, weight.column_groups]
        )

    plain = replace(
        _with_levels(weight, target.block.element.bits, less_zeros), scales=scales, zeros=None
    )
    return Packed(*target.from_quantized(plain), packed._weight)
