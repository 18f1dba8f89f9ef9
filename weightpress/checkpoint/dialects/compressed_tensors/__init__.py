"""compressed-tensors checkpoints: their `quantization_config` and their tensor names."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

import torch

from weightpress.checkpoint.dialects.compressed_tensors import formats, sparse
from weightpress.checkpoint.dialects.settings import json_object, model_dtype, noted_dtype
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.weights import StoredWeight, key_of, naming, place
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Format, Spec
from weightpress.planning import roles

METHOD = "compressed-tensors"

_PARTS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_global_scale",
    "weight_shape",
    "weight_zero_point",
    "weight_g_idx",
)
# Calibration results for static activations, which a dense model has no use for.
_ACTIVATION_PARTS = (
    "input_global_scale",
    "input_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
)
_EXPERTS = r"re:(.*\.)?experts\.\d+\..*"
_SIDES = ("input_activations", "output_activations")


def dynamic_activations(kind: str | None) -> Json:
    """What a config group says of activations that `linear` would name so."""
    if kind not in (None, "int8", "fp8", "fp8-block"):
        raise InputError(f"it declares {kind}, which weightpress cannot write")
    if kind is None:
        return dict.fromkeys(_SIDES)
    inputs = {"num_bits": 8, "type": "int" if kind == "int8" else "float", "symmetric": True}
    if kind == "fp8-block":
        inputs |= {"strategy": "group", "group_size": 128}
    else:
        inputs |= {"strategy": "token"}
    return {"input_activations": inputs | {"dynamic": True}, "output_activations": None}


def declared_activations(config: Json) -> Callable[[str], Json]:
    """The function that gives those of a module."""
    group_of = _finder(_groups(config))
    return lambda module: {side: group_of(module).get(side) for side in _SIDES}


def describe_group(format: Format, activations: Json) -> Json:
    weights = {**formats.describe(format), "dynamic": False}
    return {"format": formats.NAMES[format.name], "weights": weights, **activations}


def write_groups(modules: Mapping[str, Json], ignore: Sequence[str], model: Json) -> Json:
    """The config for modules that are each described by `describe_group`."""
    groups: list[Json] = []
    for group in modules.values():
        if group not in groups:
            groups.append(group)
    of_experts = {groups.index(g) for name, g in modules.items() if roles.is_expert(f"{name}.")}
    named = {}
    for number, group in enumerate(groups):
        members = [module for module in modules if modules[module] == group]
        aliases = (alias for module in members for alias in roles.aliases(module, model))
        targets = list(dict.fromkeys(aliases))
        if of_experts == {number}:  # transformers finds the experts' group only by such a pattern
            targets = [t for t in targets if not re.search(r"experts\\?\.\d", t)] + [_EXPERTS]
        named[f"group_{number}"] = {"targets": targets if len(groups) > 1 else ["Linear"], **group}
    kinds = {group["format"] for group in groups}
    return {
        "quant_method": METHOD,
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": named,
        "ignore": list(ignore),
    }


def _groups(config: Json) -> list[Json]:
    named = json_object(config.get("config_groups") or {}, "config_groups")
    return [group for name, group in named.items() if json_object(group, name).get("weights")]


def read(source: Source, config: Json) -> list[StoredWeight]:
    """The quantized and the sparse weights. The tensors that are present decide which those are."""
    sparsity = json_object(config.get("sparsity_config") or {}, "sparsity_config")
    sparse_weights = sparse.read(source, sparsity.get("format", "dense"))
    specs = source.specs | {name: weight.spec for name, weight in sparse_weights.items()}
    weights, groups, dtype = [], _groups(config), model_dtype(source.config, config)
    group_of = _finder(groups)
    for name in specs:
        module, _, last = name.rpartition(".")
        parts = {p: spec for p in _PARTS if (spec := specs.get(key_of(module, p)))}
        # A module is read once, at the first of its parts.
        if last != next(iter(parts), None) or _is_dense(parts, bool(groups)):
            continue
        with naming(f"module {module}"):
            group = group_of(module)
            format = formats.parse(group.get("format") or config.get("format"), group["weights"])
            spec = _spec_of(format, parts, dtype)
            spec = spec._replace(dtype=noted_dtype(config) or spec.dtype)
            weight = place(key_of(module, "weight"), spec, format, parts)
            if name in sparse_weights:
                weight = sparse.stack(sparse_weights.pop(name), weight)
        extras = [key_of(module, part) for part in _ACTIVATION_PARTS]
        weight.stored.update({key: source.specs[key] for key in extras if key in source.specs})
        weights.append(dataclasses.replace(weight, activations=_activations(group)))
    return [*weights, *sparse_weights.values()]


def _activations(group: Json) -> str | None:
    """What a config group declares: our name for it, or else a description."""
    inputs = group.get("input_activations")
    if group.get("output_activations"):
        return "quantized outputs"
    if not inputs:
        return None
    if not isinstance(inputs, dict) or not inputs.get("dynamic"):
        return "static activations"
    kind = {"int": "int8", "float": "fp8"}.get(str(inputs.get("type", "int")))
    plain = inputs["dynamic"] is True and inputs.get("symmetric", True)
    if kind and plain and inputs.get("num_bits", 8) == 8:
        if inputs.get("strategy") == "token":
            return kind
        if (kind, inputs.get("strategy"), inputs.get("group_size")) == ("fp8", "group", 128):
            return "fp8-block"
    fields = ("num_bits", "type", "symmetric", "strategy")
    return "activations with " + ", ".join(f"{key}={inputs.get(key)}" for key in fields)


def _is_dense(parts: dict[str, Spec], quantized: bool) -> bool:
    return list(parts) == ["weight"] and (parts["weight"].dtype.itemsize > 1 or not quantized)


def _finder(groups: list[Json]) -> Callable[[str], Json]:
    """Finds the config group of a quantized module: by its name, else a pattern, else by class."""
    named: dict[str, Json] = {}
    for group in groups:
        if not isinstance(targets := group.get("targets"), list):
            raise InputError(f"targets must be a list, got {targets!r}")
        for target in targets:
            if not isinstance(target, str):
                raise InputError(f"targets must be strings, got {target!r}")
            named.setdefault(target, group)
    patterns = []
    for target in [target for target in named if target.startswith("re:")]:
        try:
            patterns.append((re.compile(target[3:]), named[target]))
        except re.error as error:
            raise InputError(f"target {target} is not a regular expression: {error}") from None
    classes = [target for target in ("Linear", *named) if re.fullmatch(r"[A-Z]\w*", target)]
    general = next((named[target] for target in classes if target in named), None)

    def group_of(module: str) -> Json:
        matching = (group for pattern, group in patterns if pattern.match(module))
        if group := named.get(module) or next(matching, general):
            return group
        raise InputError("its weight is stored quantized, but no config group targets it")

    return group_of


def _spec_of(format: Format, parts: dict[str, Spec], dtype: torch.dtype) -> Spec:
    """The dense weight's spec, from headers alone. A ragged K comes out rounded up to a word."""
    expected = format.specs(Spec((0, 0), dtype))
    for part in (formats.codes_name(format), "weight_scale"):
        if part not in parts:
            raise InputError(f"missing tensor {part}")
    codes, scale = parts[formats.codes_name(format)], parts["weight_scale"]
    floats = expected["weight_scale"].dtype in FLOATS
    if len(codes.shape) != 2 or codes.dtype in FLOATS or (scale.dtype in FLOATS) != floats:
        wanted = "float" if floats else "one-byte"
        raise InputError(f"needs a matrix of codes and {wanted} scales, got {codes} and {scale}")
    N, width = codes.shape
    K = (
        width
        * 8
        * expected[formats.codes_name(format)].dtype.itemsize
        // formats.describe(format)["num_bits"]
    )
    return Spec((N, K), scale.dtype if floats else dtype)


def exact_spec(weight: StoredWeight, source: Source) -> StoredWeight:
    """The weight with the shape that its `weight_shape` or `shape` tensor gives."""
    if (key := weight.keys.get("weight_shape") or weight.keys.get("shape")) is None:
        return weight
    stored, rank = source.locations[key].read().flatten(), len(weight.spec.shape)
    if stored.shape != (rank,) or stored.dtype != torch.int64 or stored.min() < 0:
        raise InputError(f"{key} must hold the weight's {rank} sizes as int64")
    shape, bound = tuple(stored.tolist()), weight.spec.shape
    if any(size > 2 * most + 64 for size, most in zip(shape, bound, strict=True)):
        # Nothing may be sized by this. Validation reports a smaller disagreement.
        raise InputError(f"{key} says {list(shape)}, but the other tensors hold {list(bound)}")
    return dataclasses.replace(weight, spec=Spec(shape, weight.spec.dtype))
