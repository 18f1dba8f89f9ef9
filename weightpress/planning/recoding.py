"""Moves a weight's codes and scales into a format of compressed-tensors, if one can hold them."""

import math
from dataclasses import replace

import torch

from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.fp8 import Fp8
from weightpress.formats.int8_plain import Int8Plain
from weightpress.formats.int_packed import WIDTHS
from weightpress.formats.microscaled import Microscaled
from weightpress.formats.stacked import Stacked
from weightpress.packed import Packed
from weightpress.quant.elements import IntegerType
from weightpress.quant.weight import QData


def target_of(
    packed: Packed, name: str | None, group_size: int | None
) -> tuple[QuantizedFormat, torch.dtype] | None:
    """The format to convert to, and the dtype of its scales. None if the weight is not quantized.

    `name` and `group_size` are the user's choices. Raises if they would change a weight's value.
    """
    own = packed._format.quantizer if isinstance(packed._format, Stacked) else packed._format
    if not isinstance(own, QuantizedFormat):
        return None
    weight = packed._format.to_quantized(packed._tensors, packed._weight, False)
    assert weight.scales is not None
    stays = name in (None, own.name) and group_size is None
    if stays and isinstance(own, Int8Plain | Fp8 | Microscaled):
        return own, weight.scales.dtype
    if not isinstance(own.scheme.element, IntegerType):
        raise InputError(f"{name or 'compressed-tensors'} cannot hold the values of {own.name}")

    bits = own.scheme.element.bits
    wide_enough = {cls.name: cls for cls in WIDTHS.values() if cls.bits >= bits}
    if (cls := wide_enough.get(name or f"int{bits}")) is None:
        raise InputError(f"{name} cannot hold its {bits}-bit codes; use int{bits}")
    groups, K = weight.column_groups, weight.K
    borders = (groups.diff().nonzero()[:, 0] + 1).tolist()
    run = math.gcd(K, *borders)  # the largest group size that joins no two scales
    size = group_size
    if size is None and borders:
        size = own.options.get("group_size", 128)
    elif size is None and own.options.get("group_size") == K:
        size = K
    format = cls(group_size=size, symmetric=weight.zeros is None)
    if K and run % (size or K):
        if run < 8:
            raise InputError(
                "its columns are shuffled among the groups (desc_act, or actorder with g_idx), "
                "which current compressed-tensors cannot store"
                if len(borders) > int(groups.max())
                else f"its last group is short, and no group size divides K = {K}"
            )
        raise InputError(
            f"compressed-tensors needs whole groups, and those of {size} would leave a short "
            f"last group or join two scales (K = {K}); a group size of {run} keeps every weight"
        )
    return format, weight.scales.dtype


def recode(packed: Packed, format: Format) -> Packed:
    """The same codes and scales in a quantized format, which may have wider integers."""
    if packed._format == format and "weight_g_idx" not in packed._tensors:
        return packed
    assert isinstance(format, QuantizedFormat)
    weight = packed._format.to_quantized(packed._tensors, packed._weight, False)
    element = format.scheme.element.container
    widened = weight
    if (weight.element, element.name) == ("int4", "int8"):
        qdata = QData(lambda rows: element.to_fields(weight.codes(rows)))
        widened = replace(weight, storage="plain", element="int8", qdata=(qdata,), narrow_bits=0)
    return Packed(*format.from_quantized(widened), packed._weight)
