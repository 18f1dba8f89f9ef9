"""Turns a plan into exactly what is written: the stored tensors, and config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from weightpress._version import __version__
from weightpress.checkpoint.dialects.compressed_tensors import CompressedTensors
from weightpress.checkpoint.dialects.compressed_tensors.config_groups import STATIC_FP8
from weightpress.checkpoint.dialects.compressed_tensors.loader_compatibility import rounded_scales
from weightpress.checkpoint.dialects.compressed_tensors.stock_transformers import StockTransformers
from weightpress.checkpoint.dialects.config_files import without_settings
from weightpress.checkpoint.dialects.dialect import WritableDialect
from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.dialects.registry import DIALECTS
from weightpress.checkpoint.io.source import Json
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError
from weightpress.planning.components import is_diffusers_config
from weightpress.planning.plan import STATIC_ACTIVATIONS, ModelWeight, Plan
from weightpress.planning.roles import Role, is_expert
from weightpress.specs import Spec, dtype_name

_PRODUCER = "weightpress"
_COPIED_BY = "copied_by"  # signs an output in which nothing could be compressed


class Manifest(NamedTuple):
    weights: list[StoredWeight]
    config: Json  # the whole config.json
    warnings: list[str]  # about the loaders that cannot take it


def dense_config(model: Json) -> Json:
    """config.json without its account of compression."""
    return {key: value for key, value in without_settings(model).items() if key != _COPIED_BY}


def signature(plan: Plan) -> Json:
    """The `producer` of a checkpoint, by which `verify` knows how to check it."""
    pruned = {"prune": plan.prune} if plan.prune else {}
    calibrated = {} if plan.digests is None else {"digests": plan.digests}
    cast = {"cast": plan.cast} if plan.cast else {}
    return {"name": _PRODUCER, "version": __version__, **pruned, **cast, **calibrated}


def our_signature(model: Json, config: Json) -> Json | None:
    """What `make_manifest` noted in a checkpoint, or None if another tool encoded the weights."""
    producer = config.get("producer") if config else model.get(_COPIED_BY)
    if isinstance(producer, dict) and producer.get("name") == _PRODUCER:
        return producer
    return {} if config.get("quant_method") == Native.method else None


def make_manifest(plan: Plan, model: Json, native_only: bool = False) -> Manifest:
    """In a peer's dialect if one can hold the plan, and else in ours. `model` is config.json."""
    if not plan.packed:
        signed = dense_config(model) | {_COPIED_BY: signature(plan)}
        return Manifest([*map(place, plan.weights)], signed, [])
    dialect: WritableDialect = Native()
    if not native_only and not is_diffusers_config(model) and _fits_a_peer(plan.packed):
        writable = (d for d in DIALECTS.values() if isinstance(d, WritableDialect))
        dialect = next(d for d in writable if d.can_write(plan.packed))
    if misread := dialect.misread(plan.weights, model):
        warning = (
            f"Stock transformers would misread {misread}, so the output is marked for weightpress, "
            "and stock transformers and vLLM will refuse it. `wp.load_model` and our vLLM plugin "
            "run it, and `weightpress decompress` restores an ordinary checkpoint."
        )
        return make_manifest(plan, model, native_only=True)._replace(warnings=[warning])
    static = plan.cache_scales or any(w.activations in STATIC_ACTIVATIONS for w in plan.packed)
    if static and not isinstance(dialect, CompressedTensors):
        raise InputError(
            "static scales for activations or the KV cache need compressed-tensors' layout, which "
            "cannot hold this model in this format"
        )
    config = dialect.write_config(plan.weights, model)
    if plan.cache_scales:
        config["kv_cache_scheme"] = STATIC_FP8
    unloadable = []
    if plan.skips_hooks and isinstance(dialect, CompressedTensors):
        if StockTransformers(plan.weights, model).can_decode_on_load():
            config["dequantize"] = True
        else:
            unloadable = ["sentence-transformers can run the output only after `wp.keep_packed()`."]
    note = {} if isinstance(dialect, Native) else _dtype_note(plan.packed)
    config["producer"] = signature(plan) | note
    manifest = _manifest(dialect, plan, model, config)
    return manifest._replace(warnings=manifest.warnings + unloadable)


def make_conversion_manifest(
    plan: Plan,
    model: Json,
    before: Mapping[str, StoredWeight],
    old_config: Json,
    cache_scales: Mapping[str, Spec],
) -> Manifest:
    """In compressed-tensors, with all that the source declared and stored for its activations."""
    for weight in before.values():
        if weight.translation and weight.translation.decode:
            raise InputError(
                f"cannot convert {weight.name}: compressed-tensors cannot hold the scales of "
                f"{old_config['quant_method']} exactly; decompress the model, and compress that"
            )
    dialect = CompressedTensors()
    config = dialect.write_config(plan.weights, model, old_config)
    config["producer"] = {"name": f"{_PRODUCER} convert", "version": __version__}
    config["producer"] |= _dtype_note(plan.packed)
    keeps_cache = "kv_cache_scheme" in config
    weights, config, warnings = _manifest(dialect, plan, model, config)
    weights = [
        replace(w, extras={k: s for k, s in before[w.name].extras.items() if s.numel})
        for w in weights
    ]
    if keeps_cache:
        weights += [StoredWeight(key, spec) for key, spec in cache_scales.items()]
    elif cache_scales:
        warnings.append("The scales of the quantized KV cache are left out.")
    return Manifest(weights, config, warnings + rounded_scales(plan.packed, model))


def _manifest(dialect: WritableDialect, plan: Plan, model: Json, config: Json) -> Manifest:
    weights = [dialect.place(w) if w.format else place(w) for w in plan.weights]
    owners: dict[str, str] = {}
    for weight in weights:
        for key in weight.stored:
            if owners.setdefault(key, weight.name) != weight.name:
                raise InputError(f"cannot store {key}: the source has a tensor of that name")
    warnings = list(dict.fromkeys(dialect.loader_warnings(plan.weights, model)))
    return Manifest(weights, {**dense_config(model), "quantization_config": config}, warnings)


def _fits_a_peer(packed: Sequence[ModelWeight]) -> bool:
    """What no dialect but ours can say."""
    if any(w.transposed or w.stacked or w.role not in (Role.LINEAR, Role.TOWER) for w in packed):
        return False
    if any(map(_hides_dtype, packed)) and len({weight.spec.dtype for weight in packed}) > 1:
        return False  # the config has room for only one
    # transformers would read all experts in one of their formats.
    return len({weight.format for weight in packed if is_expert(weight.name)}) <= 1


def _hides_dtype(weight: ModelWeight) -> bool:
    """Whether a reader would get the weight's dtype wrong by taking that of its scales."""
    scales = weight.parts.get("weight_scale") or weight.parts.get("scales")
    return scales is not None and scales.dtype != weight.spec.dtype


def _dtype_note(packed: Sequence[ModelWeight]) -> Json:
    if not any(map(_hides_dtype, packed)):
        return {}
    if len({weight.spec.dtype for weight in packed}) > 1:
        raise InputError("the weights differ in dtype, and their scales cannot say so")
    return {"dtype": dtype_name(packed[0].spec.dtype)}
