"""The sparse tensors of a compressed-tensors checkpoint, which its releases up to 0.14 wrote.

From 0.9 on, `m.weight` became `m.compressed`, `m.bitmask` and so on. Before, every tensor `t`
became `t.compressed` and so on, whatever the config's targets said.
"""

from collections.abc import Collection
from typing import Any

import torch

from weightpress.checkpoint.io.source import Source
from weightpress.checkpoint.weights import StoredWeight, key_of, naming
from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec
from weightpress.formats.bitmask import Bitmask
from weightpress.formats.registry import FORMATS
from weightpress.formats.sparse24 import Sparse24
from weightpress.formats.stacked import Stacked

_STORAGES: dict[str, Format] = {"sparse-bitmask": Bitmask(), "sparse-24-bitmask": Sparse24()}
_MARKS = ("compressed", "bitmask")
_PARTS = (*_MARKS, "shape", "row_offsets")


def has_old_names(prefixes: Collection[str], keys: Collection[str]) -> bool:
    """Whether the prefixes name tensors, not modules. A module too may be called weight or bias."""
    ends = [prefix.rpartition(".")[2] for prefix in prefixes]
    tensors = sum(end.startswith(("weight", "bias")) for end in ends)
    all_sparse = all(key.rpartition(".")[0] in prefixes and key.endswith(_PARTS) for key in keys)
    return "weight" in ends and (tensors == len(ends) or (all_sparse and 2 * tensors > len(ends)))


def read(source: Source, stored: Any) -> dict[str, StoredWeight]:
    """The sparse tensors by name. A bitmask's K comes out rounded up to a byte."""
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
        with naming(f"tensor {name}"):
            if name in source.specs:
                raise InputError("it is stored twice, dense and sparse")
            if name.endswith(("weight_scale", "weight_packed")):
                raise InputError("weightpress cannot read quantized weights with sparse scales")
            weights[name] = _weight(source, name, prefix, _STORAGES[stored])
    return weights


def _weight(source: Source, name: str, prefix: str, format: Format) -> StoredWeight:
    keys = {part: key_of(prefix, part) for part in format.specs(Spec((0, 0), torch.int8))}
    for key in keys.values():
        if key not in source.specs:
            raise InputError(f"missing tensor {key}")
    values, mask = source.specs[keys["compressed"]], source.specs[keys["bitmask"]]
    known, step = (values, 2) if isinstance(format, Sparse24) else (mask, 8)
    if not known.shape:
        raise InputError(f"needs tensors of rank 1 or more, got {values} and {mask}")
    spec = Spec((*known.shape[:-1], known.shape[-1] * step), values.dtype)
    return StoredWeight(
        name, spec, format, False, keys, {k: source.specs[k] for k in keys.values()}
    )


def stack(codes: StoredWeight, quantized: StoredWeight) -> StoredWeight:
    """The quantized weight whose tensor of codes is itself stored sparse."""
    assert codes.format is not None
    assert quantized.format is not None
    wanted = (codes.format, type(quantized.format))
    for cls in FORMATS.values():
        if issubclass(cls, Stacked) and (cls.storage, cls.quantizer_class) == wanted:
            keys = {part: key for part, key in quantized.keys.items() if part != "weight"}
            stored = {key: quantized.stored[key] for key in keys.values()}
            format = cls(**quantized.format.options)
            return StoredWeight(
                codes.name, quantized.spec, format, False, keys | codes.keys, stored | codes.stored
            )
    raise InputError(f"weightpress cannot read {quantized.format} stored as {codes.format}")
