"""Decides, before anything is written, which tensors are compressed, how, and to what size."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightpress.checkpoint import ct, layers, native
from weightpress.checkpoint.loaders import loader_warnings
from weightpress.checkpoint.source import Json, Source
from weightpress.checkpoint.weights import Weight, module_of
from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec, dtype_name
from weightpress.formats.registry import make_format
from weightpress.formats.scaled import ScaledFormat

_GROUP_SIZES = (128, 64, 32)
_ACTIVATIONS = {"int8": "int8-plain", "fp8": "fp8"}  # and the weight format that each goes with


@dataclass(frozen=True)
class Request:
    """What the user asked for, checked as far as that is possible without the model."""

    format: Format
    sized: bool  # whether the user chose the group size
    activations: bool
    ignore: list[re.Pattern[str]]
    notes: list[str]


@dataclass(frozen=True)
class Plan:
    weights: list[Weight]
    config: Json  # OUT's whole config.json
    notes: list[str]
    warnings: list[str]


def make_request(
    name: str, options: Mapping[str, Any], activations: str | None, ignore: str | Sequence[str]
) -> Request:
    format, notes = make_format(name, options), []
    if activations is not None:
        if activations not in _ACTIVATIONS:
            raise InputError(f"activations must be 'int8' or 'fp8', got {activations!r}")
        if (name, activations) == ("int8", "int8") and options.get("group_size") is None:
            format = make_format("int8-plain", {"symmetric": format.options["symmetric"]})
            notes.append("W8A8 is stored as int8-plain, with one scale per row.")
        if format.name != _ACTIVATIONS[activations]:
            raise InputError(
                f"{activations} activations need the format {_ACTIVATIONS[activations]}, "
                f"got {format}"
            )
    patterns = []
    for pattern in [ignore] if isinstance(ignore, str) else ignore:
        try:
            patterns.append(re.compile(pattern.removeprefix("re:")))
        except re.error as error:
            raise InputError(f"ignore: {pattern!r} is not a regular expression: {error}") from None
    return Request(format, "group_size" in options, activations is not None, patterns, notes)


def make_plan(source: Source, request: Request, *, measure: bool) -> Plan:
    """Plan from the headers. With `measure`, read the data where a size depends on it."""
    specs, notes = source.specs, list(request.notes)
    dense = {
        name: reason
        for name, spec in specs.items()
        if (reason := _why_dense(name, spec, source.config, request))
    }
    transposed = layers.conv1d_weights(specs, source.config)
    drafts = {
        name: Weight(name, spec, transposed=name in transposed) for name, spec in specs.items()
    }
    _share_decisions(dense, specs)

    widths = {name: drafts[name].matrix.shape[1] for name in specs if name not in dense}
    format = _fit_groups(request, widths, dense, notes)
    if all(name in dense for name in specs):
        found = "; ".join(sorted(set(dense.values()))) or "it holds no tensors"
        raise InputError(f"{source.name} has no weight that {format.name} can compress ({found})")

    stock = isinstance(format, ScaledFormat) and not transposed - dense.keys()
    exact = measure or not format.variable_size
    packed = {}
    for name in [name for name in specs if name not in dense]:
        draft = drafts[name]
        if measure and format.variable_size:
            parts = format.measure(draft.orient(source.slots[name].read()))
        else:
            parts = format.specs(draft.matrix)
        if stock:
            packed[name] = ct.place(name, draft.spec, format, parts)
        else:
            packed[name] = native.place(name, draft.spec, format, parts, draft.transposed)
        if exact and packed[name].nbytes >= draft.spec.nbytes:
            dense[name] = "it would grow"
    _share_decisions(dense, specs)

    weights = [
        Weight.dense(name, spec, dense[name]) if name in dense else packed[name]
        for name, spec in specs.items()
    ]
    _refuse_clashes(weights)
    warnings = [
        f"ignore pattern {pattern.pattern!r} matches no tensor."
        for pattern in request.ignore
        if not any(_matches(pattern, name) for name in specs)
    ]
    if not exact:
        notes.append(f"The size of {format.name} depends on the weights; this is an upper bound.")
    if all(name in dense for name in specs):
        warnings.append(
            f"There is nothing to gain: {format.name} would make every weight larger, "
            "so the output is a dense copy."
        )
        return Plan(weights, source.config, notes, warnings)

    if isinstance(format, ScaledFormat) and stock:
        ignore = layers.ignore_list(((name, specs[name]) for name in dense), source.config)
        config = ct.write_config(format, ignore, request.activations)
    elif request.activations:
        raise InputError("activations cannot be declared for GPT-2's Conv1D layers")
    else:
        config = native.write_config(weights)
    warnings += loader_warnings(format, weights, source.config, stock, request.activations)
    return Plan(weights, {**source.config, "quantization_config": config}, notes, warnings)


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.search(name) or pattern.search(module_of(name) or name))


def _why_dense(name: str, spec: Spec, config: Json, request: Request) -> str | None:
    if role := layers.dense_role(name, spec, config):
        return role
    if any(_matches(pattern, name) for pattern in request.ignore):
        return "ignored"
    try:
        request.format.check(spec)
    except InputError:
        return f"{request.format.name} does not take {dtype_name(spec.dtype)}"
    return None


def _share_decisions(dense: dict[str, str], specs: Mapping[str, Spec]) -> None:
    """Leave dense whatever an engine fuses with a dense weight."""
    matrices = [n for n in specs if len(specs[n].shape) == 2 and module_of(n) is not None]
    held_back = {layers.fusion_key(name) for name in matrices if name in dense}
    for name in matrices:
        if layers.fusion_key(name) in held_back:
            dense.setdefault(name, "engines fuse it with a dense layer")


def _fit_groups(
    request: Request, widths: Mapping[str, int], dense: dict[str, str], notes: list[str]
) -> Format:
    """The format with a group size that divides every K. Layers that none divides join `dense`."""
    format = request.format
    if request.activations and format.options.get("strategy") == "block":
        for name, K in widths.items():
            if K % 128:
                raise InputError(
                    f"block fp8 with activations needs K to divide by 128, but {name} has "
                    f"K = {K}; use strategy=channel"
                )
    size = format.options.get("group_size")
    if size is None:
        return format

    def largest(Ks: Sequence[int]) -> int | None:
        return next((size for size in _GROUP_SIZES if all(K % size == 0 for K in Ks)), None)

    if request.sized:
        for name, K in widths.items():
            if K % size:
                fitting = largest(list(widths.values()))
                advice = f"{fitting} fits every layer" if fitting else "none (per row) always fits"
                raise InputError(
                    f"group size {size} does not divide K = {K} of {name}; group size {advice}"
                )
        return format

    for name, K in widths.items():
        if not largest([K]):
            dense[name] = f"no group size of 128, 64 or 32 divides K = {K}"
    size = largest([K for name, K in widths.items() if name not in dense])
    notes.append(f"Group size {size}: the largest of 128, 64 and 32 that divides every K.")
    return make_format(format.name, {**format.options, "group_size": size})


def _refuse_clashes(weights: Sequence[Weight]) -> None:
    owners: dict[str, str] = {}
    for weight in weights:
        for key in weight.stored:
            if owners.setdefault(key, weight.name) != weight.name:
                raise InputError(f"cannot store {key}: the source has a tensor of that name")
