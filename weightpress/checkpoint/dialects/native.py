"""Our own checkpoint layout, `quant_method: "weightpress"`, for what no stock loader reads rightly.

A packed module stores `<module>.packed.<name>` and an empty `<module>.weight`. Without that, a
loader that does not know the method would fill the layer with random weights and carry on.
Experts that are fused in 3-D have no module each, so their tensor's whole name stands for both.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.weights import StoredWeight, key_of, module_of, naming
from weightpress.errors import InputError
from weightpress.formats.base import Spec, dtype_name
from weightpress.formats.registry import make_format

METHOD = "weightpress"
VERSION = 1
_FIELDS = {"format": str, "options": dict, "shape": list, "dtype": str, "transposed": bool}


def _owner(weight: StoredWeight) -> str:
    return weight.name if weight.stacked else module_of(weight.name) or ""


def place(weight: StoredWeight, parts: dict[str, Spec]) -> StoredWeight:
    """The weight, with the names under which its format's tensors are stored."""
    keys = {part: key_of(_owner(weight), f"packed.{part}") for part in parts}
    stored = {keys[part]: parts[part] for part in parts}
    return replace(weight, keys=keys, stored={weight.name: Spec((0,), weight.spec.dtype), **stored})


def write_config(weights: Sequence[StoredWeight]) -> Json:
    layers = {
        _owner(weight): {
            "format": weight.format.name,
            "options": weight.format.plain_options,
            "shape": list(weight.matrix.shape),
            "dtype": dtype_name(weight.spec.dtype),
            "transposed": weight.transposed,
            **({"experts": weight.spec.shape[0]} if weight.stacked else {}),
            **({"activations": weight.activations} if weight.activations else {}),
        }
        for weight in weights
        if weight.format
    }
    return {"quant_method": METHOD, "format_version": VERSION, "layers": layers}


def is_packed(source: Source, key: str) -> bool:
    """Whether this tensor is one of a packed module's."""
    module, marker, _ = f".{key}".rpartition(".packed.")
    placeholder = source.specs.get(key_of(module[1:], "weight")) or source.specs.get(module[1:])
    return bool(marker) and placeholder is not None and placeholder.shape == (0,)


def read(source: Source, config: Json) -> list[StoredWeight]:
    """The packed weights."""
    version, layers = config.get("format_version"), config.get("layers")
    if type(version) is not int or version != VERSION:
        raise InputError(
            f"format_version is {version!r}, and this weightpress reads only {VERSION}; upgrade it"
        )
    if not isinstance(layers, dict):
        raise InputError(f"layers must map modules to their formats, got {layers!r}")
    parts: dict[str, dict[str, Spec]] = {}
    for key, spec in source.specs.items():
        module, marker, part = f".{key}".rpartition(".packed.")
        if marker and ("." not in part or module[1:] in layers):
            parts.setdefault(module[1:], {})[part] = spec
    for module in parts.keys() - layers.keys():
        if is_packed(source, key_of(module, "packed.")):
            raise InputError(f"module {module} is stored packed, but layers does not list it")

    weights = []
    for module, layer in layers.items():
        with naming(f"layer {module}"):
            weight = _read_layer(module, layer, parts.get(module, {}))
            if weight.name not in source.specs or source.specs[weight.name].shape != (0,):
                raise InputError(f"needs an empty tensor {weight.name}")
        weights.append(weight)
    return weights


def _read_layer(owner: str, layer: Any, parts: dict[str, Spec]) -> StoredWeight:
    for key, wanted in _FIELDS.items():
        if not isinstance(layer, dict) or not isinstance(layer.get(key), wanted):
            raise InputError(f"needs {key} to be a JSON {wanted.__name__}, got {layer!r}")
    shape, dtype = layer["shape"], vars(torch).get(layer["dtype"])
    if len(shape) != 2 or not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise InputError(f"needs a shape [N, K], got {shape!r}")
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"unknown dtype {layer['dtype']!r}")
    format, matrix = make_format(layer["format"], layer["options"]), Spec(tuple(shape), dtype)
    format.check(matrix)
    if missing := format.specs(matrix).keys() - parts.keys():
        raise InputError(f"missing tensor packed.{min(missing)}")
    (N, K), experts, transposed = shape, layer.get("experts"), layer["transposed"]
    name, spec = key_of(owner, "weight"), Spec((K, N) if transposed else (N, K), dtype)
    if experts is not None:
        if type(experts) is not int or experts < 1 or N % experts:
            raise InputError(f"experts must be a number that divides N = {N}, got {experts!r}")
        N //= experts
        name, spec = owner, Spec((experts, K, N) if transposed else (experts, N, K), dtype)
    weight = place(StoredWeight(name, spec, format, transposed, stacked=bool(experts)), parts)
    return replace(weight, activations=str(kind) if (kind := layer.get("activations")) else None)
