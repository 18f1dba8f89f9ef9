"""Our formats in the words of compressed-tensors' config, and back."""

import dataclasses
import re
from typing import Any

from weightpress.checkpoint.dialects.settings import json_object
from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.registry import FORMATS
from weightpress.quant.elements import IntegerType

# The `format` of a config group, for each of our formats that current releases have.
NAMES = {
    **{f"int{bits}": "pack-quantized" for bits in range(2, 9)},
    "int8-plain": "int-quantized",
    "fp8": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}

# What a `weights` object also says, for each kind of one-byte scale.
_BYTE_SCALES = {
    "e8m0": {"scale_dtype": "torch.uint8"},
    "e4m3": {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
}


def codes_name(format: Format) -> str:
    """The tensor that holds the codes."""
    return "weight_packed" if "pack" in NAMES[format.name] else "weight"


def describe(format: Format) -> Json:
    """The fields of a `weights` object that decide the stored bytes."""
    assert isinstance(format, QuantizedFormat)
    scheme = format.scheme
    rows, columns = scheme.granularity.rows, scheme.granularity.columns
    granularity: Json = {"strategy": "channel" if rows else "tensor"}
    if columns and rows == 1 and "strategy" not in format.options:
        granularity = {"strategy": "group", "group_size": columns}
    elif columns:
        granularity = {"strategy": "block", "block_structure": [rows, columns]}
    kind = "int" if isinstance(scheme.element, IntegerType) else "float"
    basics = {"num_bits": scheme.element.bits, "type": kind, "symmetric": scheme.symmetric}
    return basics | granularity | _BYTE_SCALES.get(scheme.byte_scales, {})


def parse(stored: Any, weights: Any) -> Format:
    """Our format for a config group, from its `format` (`stored`) and its `weights` object."""
    given = {k: v for k, v in json_object(weights, "weights").items() if v is not None}
    size = given.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = given.get("strategy", implied)
    wanted = {
        "num_bits": given.get("num_bits", 8),
        "type": given.get("type", "int"),
        "symmetric": given.get("symmetric", True),
        "strategy": strategy,
    }
    if strategy in ("group", "tensor_group"):
        wanted["group_size"] = size
    if strategy == "block":
        block = given.get("block_structure")
        sizes = re.findall(r"\d{1,9}", str(block))  # of a list, or of "128x128"
        wanted["block_structure"], strategy = list(map(int, sizes)), "x".join(sizes)
    if stored == "naive-quantized":
        stored = f"{wanted['type']}-quantized"

    options = wanted | {"strategy": strategy}
    for cls in FORMATS.values():
        if cls.name in NAMES and NAMES[cls.name] == stored:
            try:
                format = cls(**{f.name: options.get(f.name) for f in dataclasses.fields(cls)})
            except InputError:
                continue
            # The dtype of the scales is left to the tensors, since older files do not state it.
            if {k: v for k, v in describe(format).items() if k != "scale_dtype"} == wanted:
                return format
    described = ", ".join(f"{key}={value!r}" for key, value in wanted.items())
    raise InputError(f"weightpress cannot read the format {stored} with {described}")
