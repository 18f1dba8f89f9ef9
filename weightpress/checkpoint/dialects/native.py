"""Our own dialect, `quant_method: "weightpress"`, for what no stock loader reads rightly.

A packed module stores `<module>.packed.<name>` and an empty `<module>.weight`. The empty tensor
stops a loader that does not know the method, which would otherwise give the layer random weights.
Experts that are fused in one 3-D tensor, such as `experts.down_proj`, are stored as
`experts.down_proj.packed.<name>`, and the empty tensor is `experts.down_proj` itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from weightpress.checkpoint.dialects.dialect import WritableDialect
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.formats.registry import make_format
from weightpress.planning.components import is_diffusers_config
from weightpress.planning.names import key_of, module_of
from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec, dtype_name

_VERSION = 1
_FIELDS = {"format": str, "options": dict, "shape": list, "dtype": str, "transposed": bool}
DIFFUSERS_WARNING = (
    "Stock diffusers refuses the output. `wp.load_model` runs it, and so does `from_pretrained` "
    "after `import weightpress.engines.diffusers`."
)


class Native(WritableDialect):
    method = "weightpress"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        version, layers = config.get("format_version"), config.get("layers")
        if type(version) is not int or version != _VERSION:
            raise InputError(
                f"format_version is {version!r}, and this weightpress reads only {_VERSION}; "
                "upgrade it"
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
            with error_context(f"layer {module}"):
                weight = self.place(_read_layer(module, layer, parts.get(module, {})))
                if weight.name not in source.specs or source.specs[weight.name].shape != (0,):
                    raise InputError(f"needs an empty tensor {weight.name}")
            weights.append(weight)
        return weights

    def can_write(self, packed: Sequence[ModelWeight]) -> bool:
        return True

    def place(self, weight: ModelWeight) -> StoredWeight:
        stored = place(weight, key_of(_owner(weight), "packed."))
        return replace(stored, extras={weight.name: Spec((0,), weight.spec.dtype)})

    def write_config(self, weights: Sequence[ModelWeight], model: Json) -> Json:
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
        return {"quant_method": self.method, "format_version": _VERSION, "layers": layers}

    def loader_warnings(self, weights: Sequence[ModelWeight], model: Json) -> Iterator[str]:
        if is_diffusers_config(model):
            yield DIFFUSERS_WARNING
            return
        packed = [weight for weight in weights if weight.format]
        kinds = {w.format.name: None for w in packed if w.format}
        kinds |= {f"{w.activations} activations": None for w in packed if w.activations}
        what = " with ".join(kinds)
        if any(weight.is_table and hasattr(weight.format, "scheme") for weight in packed):
            what = "these quantized embeddings"
        elif any(weight.stacked for weight in packed):
            what = "packed experts that are fused in 3-D"
        elif any(weight.transposed for weight in packed):
            what = "GPT-2's Conv1D layers"
        yield (
            f"Stock transformers and vLLM have no correct reader for {what}, so the output is "
            "marked for weightpress and they will refuse it. `wp.load_model` runs it, and "
            "`weightpress decompress` restores an ordinary checkpoint."
        )


def _owner(weight: ModelWeight) -> str:
    """The weight's key in the config's `layers`."""
    return weight.name if weight.stacked else module_of(weight.name) or ""


def is_packed(source: Source, key: str) -> bool:
    """Whether this tensor is one of a packed module's."""
    module, marker, _ = f".{key}".rpartition(".packed.")
    placeholder = source.specs.get(key_of(module[1:], "weight")) or source.specs.get(module[1:])
    return bool(marker) and placeholder is not None and placeholder.shape == (0,)


def _read_layer(owner: str, layer: Any, parts: dict[str, Spec]) -> ModelWeight:
    """The weight that an entry of the config's `layers` describes, with every field checked."""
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
    activations = str(kind) if (kind := layer.get("activations")) else None
    weight = ModelWeight(name, spec, format, transposed, stacked=bool(experts), parts=parts)
    return replace(weight, activations=activations)
