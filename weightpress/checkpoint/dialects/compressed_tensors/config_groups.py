"""The `config_groups` of compressed-tensors: which modules have which format and activations."""

import re
from collections.abc import Callable, Sequence

from weightpress.checkpoint.dialects.compressed_tensors import formats
from weightpress.checkpoint.dialects.module_patterns import aliases, ignore_list
from weightpress.checkpoint.dialects.pattern_table import PatternTable
from weightpress.checkpoint.dialects.settings import json_object
from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError, error_context
from weightpress.formats.base import Format
from weightpress.planning.names import module_of
from weightpress.planning.plan import ModelWeight
from weightpress.planning.roles import is_expert

_EXPERTS = r"re:(.*\.)?experts\.\d+\..*"
_TABLE = re.compile(r"(^|\.)(\w*embed(_tokens\w*|_in|dings?)?|wte|wpe)$")
_SIDES = ("input_activations", "output_activations")
_FLOATS = {"type": "float", "symmetric": True, "observer": "static_minmax"}
STATIC_FP8 = {"num_bits": 8, **_FLOATS, "strategy": "tensor", "dynamic": False}
_STATIC = {
    "fp8-static": STATIC_FP8,
    "nvfp4": {"num_bits": 4, **_FLOATS, "strategy": "tensor_group", "dynamic": "local"}
    | {"group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
}


def _describe_activations(kind: str | None) -> Json:
    """A group's fields for a static kind of activations, or one that `linear` takes."""
    if kind in _STATIC:
        return {"input_activations": _STATIC[kind], "output_activations": None}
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


def describe_group(format: Format, activations: Json) -> Json:
    weights = {**formats.describe(format), "dynamic": False}
    return {"format": formats.NAMES[format.name], "weights": weights, **activations}


def _describe_modules(weights: Sequence[ModelWeight], old_config: Json | None) -> dict[str, Json]:
    """The group of each packed module. Its activations are `old_config`'s, if there is one."""
    old_group_of = group_finder(quantized_groups(old_config)) if old_config else None
    modules = {}
    for weight in weights:
        if weight.format:
            module = module_of(weight.name) or ""
            with error_context(f"cannot convert {weight.name}"):
                if old_group_of:
                    activations = {side: old_group_of(module).get(side) for side in _SIDES}
                else:
                    activations = _describe_activations(weight.activations)
            modules[module] = describe_group(weight.format, activations)
    return modules


def write_groups(weights: Sequence[ModelWeight], model: Json, old_config: Json | None) -> Json:
    """A group for each distinct format and activations, and the list of the dense modules."""
    modules = _describe_modules(weights, old_config)
    groups: list[Json] = []
    for group in modules.values():
        if group not in groups:
            groups.append(group)
    of_experts = {groups.index(g) for name, g in modules.items() if is_expert(f"{name}.")}
    named = {}
    for number, group in enumerate(groups):
        members = [module for module in modules if modules[module] == group]
        targets = aliases(members, modules.keys() - set(members), model)
        if of_experts == {number}:  # transformers finds the experts' group only by such a pattern
            targets = [t for t in targets if not re.search(r"experts\\?\.\d", t)] + [_EXPERTS]
        named[f"group_{number}"] = {"targets": targets if len(groups) > 1 else ["Linear"], **group}
    kinds = {group["format"] for group in groups}
    return {
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": named,
        "ignore": ignore_list(weights, model),
    }


def quantized_groups(config: Json) -> list[Json]:
    named = json_object(config.get("config_groups") or {}, "config_groups")
    return [group for name, group in named.items() if json_object(group, name).get("weights")]


def parse_activations(group: Json) -> str | None:
    """A group's activations as `linear` names them, or described in words if it has no name."""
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


def group_finder(groups: list[Json]) -> Callable[[str], Json]:
    """A function that finds a module's group: by its name, else by a pattern, else by class."""
    named: dict[str, Json] = {}
    for group in groups:
        if not isinstance(targets := group.get("targets"), list):
            raise InputError(f"targets must be a list, got {targets!r}")
        for target in targets:
            if not isinstance(target, str):
                raise InputError(f"targets must be strings, got {target!r}")
            named.setdefault(target, group)
    patterns = PatternTable((t[3:], group) for t, group in named.items() if t.startswith("re:"))
    classes = [target for target in ("Linear", *named) if re.fullmatch(r"[A-Z]\w*", target)]
    general = next((named[target] for target in classes if target in named), None)

    def group_of(module: str) -> Json:
        by_class = (_TABLE.search(module) and named.get("Embedding")) or general
        if group := named.get(module) or patterns.get(module) or by_class:
            return group
        raise InputError("its weight is stored quantized, but no config group targets it")

    return group_of
