"""Our formats in the words of compressed-tensors' config, and back."""

import dataclasses
import re
from typing import Any

from weightpress.checkpoint.dialects.settings import json_object
from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.compressed_tensors import StockFormat
from weightpress.formats.registry import FORMATS

# The `format` of a config group, for each format that current releases have.
NAMES = {name: cls.ct_format for name, cls in FORMATS.items() if issubclass(cls, StockFormat)}


def codes_name(format: Format) -> str:
    """The tensor that holds the codes."""
    return "weight_packed" if "pack" in NAMES[format.name] else "weight"


def describe(format: Format) -> Json:
    """The fields of a `weights` object that decide the stored bytes."""
    assert isinstance(format, StockFormat)
    rows, columns = format.granularity
    sharing: Json = {"strategy": "channel" if rows else "tensor"}
    if columns and rows == 1 and "strategy" not in format.options:
        sharing = {"strategy": "group", "group_size": columns}
    elif columns:
        sharing = {"strategy": "block", "block_structure": [rows, columns]}
    symmetric = not format.has_zero_point
    basics = {"num_bits": format.bits, "type": format.ct_type, "symmetric": symmetric}
    return basics | sharing | format.ct_extras


def parse(stored: Any, weights: Any) -> Format:
    """The registered format whose description is this `weights` object."""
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
        if issubclass(cls, StockFormat) and cls.ct_format == stored:
            try:
                format = cls(**{f.name: options.get(f.name) for f in dataclasses.fields(cls)})
            except InputError:
                continue
            # The dtype of the scales is left to the tensors, since older files do not state it.
            if {k: v for k, v in describe(format).items() if k != "scale_dtype"} == wanted:
                return format
    described = ", ".join(f"{key}={value!r}" for key, value in wanted.items())
    raise InputError(f"weightpress cannot read the format {stored} with {described}")
