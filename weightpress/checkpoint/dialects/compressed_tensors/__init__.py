"""compressed-tensors checkpoints, which transformers and vLLM load without a plugin."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from weightpress.checkpoint.dialects.compressed_tensors import config_groups, formats, sparse
from weightpress.checkpoint.dialects.compressed_tensors.loader_compatibility import loader_warnings
from weightpress.checkpoint.dialects.compressed_tensors.stock_transformers import StockTransformers
from weightpress.checkpoint.dialects.dialect import WritableDialect, refuse_strays
from weightpress.checkpoint.dialects.settings import json_object, model_dtype, noted_dtype
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.formats.base import Format
from weightpress.planning.names import key_of
from weightpress.planning.plan import STATIC_ACTIVATIONS, ModelWeight
from weightpress.specs import FLOATS, Spec

_CODES = ("weight", "weight_packed")
_SCALES = ("weight_scale", "weight_global_scale")
_PARTS = (*_CODES, *_SCALES, "weight_shape", "weight_zero_point", "weight_g_idx")
# Calibration results for static activations, which a dense model has no use for.
_INPUT_PARTS = ("input_global_scale", "input_scale", "input_zero_point")
_ACTIVATION_PARTS = (*_INPUT_PARTS, "output_scale", "output_zero_point", "qscale_act")
_MISTRAL_SCALE = "qscale_weight"  # `weight_scale` in a consolidated checkpoint


class CompressedTensors(WritableDialect):
    method = "compressed-tensors"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        """The quantized and the sparse weights, told apart by the tensors that each module has."""
        sparsity = json_object(config.get("sparsity_config") or {}, "sparsity_config")
        sparse_weights = sparse.read(source, sparsity.get("format", "dense"))
        specs = source.specs | {name: weight.spec for name, weight in sparse_weights.items()}
        groups, dtype = config_groups.quantized_groups(config), model_dtype(source.config, config)
        weights, group_of = [], config_groups.group_finder(groups)
        for name in specs:
            module, _, last = name.rpartition(".")
            parts = {p: spec for p in _PARTS if (spec := specs.get(key_of(module, p)))}
            renamed = "weight_scale" not in parts and key_of(module, _MISTRAL_SCALE) in specs
            if renamed:
                parts["weight_scale"] = specs[key_of(module, _MISTRAL_SCALE)]
            # A module is read once, at the first of its parts.
            if last != next(iter(parts), None) or _is_dense(parts, bool(groups)):
                continue
            with error_context(f"module {module}"):
                group = group_of(module)
                stored_as = group.get("format") or config.get("format")
                format = formats.parse(stored_as, group["weights"])
                spec = _spec_of(format, parts, dtype)
                spec = spec._replace(dtype=noted_dtype(config) or spec.dtype)
                weight = place(ModelWeight(key_of(module, "weight"), spec, format, parts=parts))
                if renamed:  # its scales do not tell the model's dtype
                    keys = weight.keys | {"weight_scale": key_of(module, _MISTRAL_SCALE)}
                    weight = replace(weight, keys=keys, spec=spec._replace(dtype=dtype))
                if name in sparse_weights:
                    weight = sparse.stack(sparse_weights.pop(name), weight)
            weight = replace(weight, activations=config_groups.parse_activations(group))
            weights.append(weight.with_extras(source.specs, _ACTIVATION_PARTS))
        weights = [_with_stored_shape(w, source) for w in (*weights, *sparse_weights.values())]
        return refuse_strays(weights, source, self.method, allow_8bit=True)

    def can_write(self, packed: Sequence[ModelWeight]) -> bool:
        return all(map(_can_hold, packed))

    def place(self, weight: ModelWeight) -> StoredWeight:
        module = weight.name.removesuffix("weight")
        extras = {
            "fp8-static": {f"{module}input_scale": Spec((1,), weight.spec.dtype)},
            "nvfp4": {f"{module}input_global_scale": Spec((1,), torch.float32)},
        }
        return replace(place(weight), extras=extras.get(weight.activations or "", {}))

    def write_config(
        self, weights: Sequence[ModelWeight], model: Json, old_config: Json | None = None
    ) -> Json:
        """If `old_config` is in this dialect too, what it declares about activations is kept."""
        same_dialect = old_config and old_config["quant_method"] == self.method
        described = config_groups.write_groups(weights, model, old_config if same_dialect else None)
        if old_config and same_dialect and (cache := old_config.get("kv_cache_scheme")):
            described["kv_cache_scheme"] = cache
        described = StockTransformers(weights, model).complete(described)
        return {"quant_method": self.method, **described}

    def loader_warnings(self, weights: Sequence[ModelWeight], model: Json) -> Iterator[str]:
        yield from loader_warnings(weights, model)

    def misread(self, weights: Sequence[ModelWeight], model: Json) -> str | None:
        return StockTransformers(weights, model).misreads()


def _can_hold(weight: ModelWeight) -> bool:
    """Stock loaders take 8-bit activations only with weights of the same type and granularity."""
    format = weight.format
    if format is None or format.name not in formats.NAMES:
        return False
    if weight.activations in STATIC_ACTIVATIONS:
        return True
    if format.options.get("strategy") == "block" and weight.activations:
        return weight.activations == "fp8-block" and weight.matrix.shape[1] % 128 == 0
    return weight.activations in (None, {"int8-plain": "int8", "fp8": "fp8"}.get(format.name))


def _is_dense(parts: dict[str, Spec], quantized: bool) -> bool:
    return list(parts) == ["weight"] and (parts["weight"].dtype.itemsize > 1 or not quantized)


def _spec_of(format: Format, parts: dict[str, Spec], dtype: torch.dtype) -> Spec:
    """The dense weight's spec, from headers alone. K is rounded up to fill whole words."""
    expected, codes_name = format.specs(Spec((0, 0), dtype)), formats.codes_name(format)
    for part in (codes_name, "weight_scale"):
        if part not in parts:
            raise InputError(f"missing tensor {part}")
    codes, scale = parts[codes_name], parts["weight_scale"]
    floats = expected["weight_scale"].dtype in FLOATS
    if len(codes.shape) != 2 or codes.dtype in FLOATS or (scale.dtype in FLOATS) != floats:
        wanted = "float" if floats else "one-byte"
        raise InputError(f"needs a matrix of codes and {wanted} scales, got {codes} and {scale}")
    N, width = codes.shape
    K = width * 8 * expected[codes_name].dtype.itemsize // formats.describe(format)["num_bits"]
    return Spec((N, K), scale.dtype if floats else dtype)


def _with_stored_shape(weight: StoredWeight, source: Source) -> StoredWeight:
    """The weight with the shape that its `weight_shape` or `shape` tensor gives."""
    key = weight.keys.get("weight_shape") or weight.keys.get("shape")
    if key is None or source.headers_only:
        return weight
    stored, rank = source.read(key).flatten(), len(weight.spec.shape)
    if stored.shape != (rank,) or stored.dtype != torch.int64 or stored.min() < 0:
        raise InputError(f"{key} must hold the weight's {rank} sizes as int64")
    shape, bound = tuple(stored.tolist()), weight.spec.shape
    if any(size > 2 * most + 64 for size, most in zip(shape, bound, strict=True)):
        # Nothing may be sized by this. Validation reports a smaller disagreement.
        raise InputError(f"{key} says {list(shape)}, but the other tensors hold {list(bound)}")
    return replace(weight, spec=Spec(shape, weight.spec.dtype))
