"""Moves a weight's codes and scales into a format of compressed-tensors, if one can hold them."""

import math
from dataclasses import replace

import torch

from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.compressed_tensors import StockFormat
from weightpress.formats.int_packed import WIDTHS, PackedInt
from weightpress.formats.stacked import Stacked
from weightpress.packed import Packed
from weightpress.quant.weight import QData, QuantizedWeight


def _contents(packed: Packed) -> QuantizedWeight:
    """With a code for every weight, also where they are stored sparse."""
    stored = packed._format.to_quantized(packed._tensors, packed._weight, False)
    if stored.storage != "2:4":
        return replace(stored, storage="plain")
    mask = 15 if stored.element == "int4" else 255
    sheet = QData(lambda rows: stored.codes(rows).view(torch.uint8) & mask)
    return replace(stored, storage="plain", qdata=(sheet,))


def target_of(
    packed: Packed, name: str | None, group_size: int | None
) -> tuple[StockFormat, torch.dtype] | None:
    """The format, and the dtype of its scales. None for a weight that is not quantized."""
    if not any("scale" in part or "absmax" in part for part in packed._tensors):
        return None
    own = packed._format.quantizer if isinstance(packed._format, Stacked) else packed._format
    contents = _contents(packed)
    assert contents.scales is not None
    integers = contents.element in ("int4", "int8")
    stays = name in (None, own.name) and group_size is None
    if stays and isinstance(own, StockFormat) and not isinstance(own, PackedInt):
        return own, contents.scales.dtype
    if not integers:
        raise InputError(f"{name or 'compressed-tensors'} cannot hold the values of {own.name}")

    bits = getattr(own, "bits", 4)
    wide_enough = {cls.name: cls for cls in WIDTHS.values() if cls.bits >= bits}
    if (cls := wide_enough.get(name or f"int{bits}")) is None:
        raise InputError(f"{name} cannot hold its {bits}-bit codes; use int{bits}")
    groups, K = contents.column_groups, contents.K
    borders = (groups.diff().nonzero()[:, 0] + 1).tolist()
    run = math.gcd(K, *borders)  # the largest size that no group is cut by, or cuts
    size = group_size
    if size is None and borders:
        size = own.options.get("group_size", 128)
    elif size is None and own.options.get("group_size") == K:
        size = K
    format = cls(group_size=size, symmetric=contents.zeros is None)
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
    return format, contents.scales.dtype


def recode(packed: Packed, format: Format) -> Packed:
    if packed._format == format and "weight_g_idx" not in packed._tensors:
        return packed
    contents = _contents(packed)
    if (
        format.options.get("symmetric") is False
        and contents.zeros is None
        and contents.scales is not None
    ):
        contents = replace(contents, zeros=torch.zeros_like(contents.scales, dtype=torch.int8))
    return Packed(*format.from_quantized(contents), packed._weight)
