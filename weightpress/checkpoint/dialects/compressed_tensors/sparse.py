"""The sparse tensors of a compressed-tensors checkpoint, which its releases up to 0.14 wrote.

From 0.9 on, `m.weight` became `m.compressed`, `m.bitmask` and so on. Before, every tensor `t`
became `t.compressed` and so on, whatever the config's targets said.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from weightpress.checkpoint.dialects.dialect import find_parts
from weightpress.checkpoint.io.source import Source
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.formats.base import Format
from weightpress.formats.bitmask import Bitmask
from weightpress.formats.registry import FORMATS
from weightpress.formats.sparse24 import Sparse24
from weightpress.formats.stacked import Stacked
from weightpress.planning.names import key_of
from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec

_STORAGES: dict[str, Format] = {"sparse-bitmask": Bitmask(), "sparse-24-bitmask": Sparse24()}
_MARKS = ("compressed", "bitmask")
_PARTS = (*_MARKS, "shape", "row_offsets")


def has_old_names(prefixes: Collection[str], keys: Collection[str]) -> bool:
    """Whether the prefixes of the sparse tensors name tensors, as before 0.9, and not modules.

    One prefix cannot tell, since a module too may be called `weight` or `bias`.
    """
    ends = [prefix.rpartition(".")[2] for prefix in prefixes]
    tensors = sum(end.startswith(("weight", "bias")) for end in ends)
    all_sparse = all(key.rpartition(".")[0] in prefixes and key.endswith(_PARTS) for key in keys)
    return "weight" in ends and (tensors == len(ends) or (all_sparse and 2 * tensors > len(ends)))


def read(source: Source, stored: Any) -> dict[str, StoredWeight]:
    """The sparse tensors by name. Headers give a bitmask's K only rounded up to a multiple of 8."""
    splits = [key.rpartition(".") for key in source.specs]
    prefixes = dict.fromkeys(prefix for prefix, _, last in splits if last in _MARKS)
    if stored == "dense" and not prefixes:
        return {}
    if not isinstance(stored, str) or stored not in _STORAGES:
        raise InputError(f"weightpress cannot read sparse tensors in the sparsity format {stored}")
    old_names = has_old_names(prefixes, source.specs)

    weights = {}
    for prefix in prefixes:
        name = prefix if old_names else key_of(prefix, "weight")
        with error_context(f"tensor {name}"):
            if name in source.specs:
                raise InputError("it is stored twice, dense and sparse")
            if name.endswith(("weight_scale", "weight_packed")):
                raise InputError("weightpress cannot read quantized weights with sparse scales")
            weights[name] = _weight(source, name, prefix, _STORAGES[stored])
    return weights


def _weight(source: Source, name: str, prefix: str, format: Format) -> StoredWeight:
    keys = {part: key_of(prefix, part) for part in format.specs(Spec((0, 0), torch.int8))}
    found = find_parts(source.specs, "", keys.values())
    parts = {part: found[key] for part, key in keys.items()}
    values, mask = parts["compressed"], parts["bitmask"]
    # Along K, 2:4 keeps one value for 2 weights, and a bitmask has one byte for 8.
    sized, step = (values, 2) if isinstance(format, Sparse24) else (mask, 8)
    if not sized.shape:
        raise InputError(f"needs tensors of rank 1 or more, got {values} and {mask}")
    spec = Spec((*sized.shape[:-1], sized.shape[-1] * step), values.dtype)
    return place(ModelWeight(name, spec, format, parts=parts), key_of(prefix, ""))


def stack(codes: StoredWeight, quantized: StoredWeight) -> StoredWeight:
    """The quantized weight whose tensor of codes is itself stored sparse."""
    assert codes.format is not None
    assert quantized.format is not None
    wanted = (codes.format, type(quantized.format))
    for cls in FORMATS.values():
        if issubclass(cls, Stacked) and (cls.storage, cls.quantizer_class) == wanted:
            parts = {part: spec for part, spec in quantized.parts.items() if part != "weight"}
            keys = {part: quantized.keys[part] for part in parts} | codes.keys
            format = cls(**quantized.format.options)
            return replace(quantized, format=format, parts=parts | codes.parts, keys=keys)
    raise InputError(f"weightpress cannot read {quantized.format} stored as {codes.format}")
