"""Chooses which of a model's tensors are compressed, with which options, and to what size."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from weightpress.checkpoint.dialects import native
from weightpress.checkpoint.dialects.compressed_tensors import formats as ct_formats
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.weights import StoredWeight, module_of, naming, place
from weightpress.errors import InputError, NotSparseError
from weightpress.formats.awq import Awq
from weightpress.formats.base import Format, Spec
from weightpress.formats.gptq import Gptq
from weightpress.formats.nf4 import Nf4
from weightpress.planning import remarks, roles
from weightpress.planning.group_size import fit_groups
from weightpress.planning.request import Choice, Request, matches

Reasons = dict[str, str]  # why each of these tensors stays dense
Parts = dict[str, Spec] | None  # a weight's tensors in its format; None if it is not 2:4
Measure = Callable[[list[StoredWeight]], Mapping[str, Parts]]


@dataclass(frozen=True)
class Selection:
    weights: list[StoredWeight]
    stock: bool  # whether a peer's layout can hold them
    notes: list[str]
    warnings: list[str]


def measure(weight: StoredWeight, matrix: torch.Tensor) -> Parts:
    assert weight.format is not None
    try:
        with naming(f"tensor {weight.name}"):
            return weight.format.measure(matrix)
    except NotSparseError:
        return None


def choose_weights(source: Source, request: Request, measure: Measure | None) -> Selection:
    """Go by the headers, and where the size depends on the weights, by `measure`."""
    specs = source.specs
    wanted, dense, notes = _draft(source, request)
    stock = _peers_can_hold(wanted)
    packed, unfit = _place(wanted, stock, measure)
    dense |= unfit
    _share_decisions(dense, specs)
    weights = {
        name: StoredWeight.dense(name, spec, dense[name]) if name in dense else packed[name]
        for name, spec in specs.items()
    }
    _refuse_clashes(weights.values())

    warnings = remarks.idle_patterns(request, list(weights.values()))
    for format in dict.fromkeys(draft.format for draft in wanted if draft.format):
        if measure is None:
            notes += remarks.unmeasured(format, request)
        alike = [weights[draft.name] for draft in wanted if draft.format == format]
        warnings += remarks.shortfalls(format, alike, request, measured=measure is not None)
    return Selection(list(weights.values()), stock, notes, warnings)


def _draft(source: Source, request: Request) -> tuple[list[StoredWeight], Reasons, list[str]]:
    """By the headers alone: the weights to pack, why the others stay dense, and the notes."""
    specs, config, notes = source.specs, source.config, list(request.notes)
    choices = _choose_formats(specs, request)
    turned = roles.conv1d_weights(specs, config) | roles.turned_stacks(specs, config)
    drafts, dense = {}, {}
    for name, spec in specs.items():
        stacked = roles.is_stack(name, spec)
        drafts[name] = StoredWeight(
            name, spec, choices[name].format, name in turned, stacked=stacked
        )
        if reason := _why_dense(drafts[name], config, request):
            dense[name] = reason
    _share_decisions(dense, specs)

    for choice in dict.fromkeys(choices[name] for name in specs if name not in dense):
        names = [name for name in specs if choices[name] == choice and name not in dense]
        fit = fit_groups(choice, request, {name: drafts[name].matrix.shape[1] for name in names})
        dense |= fit.misfits
        notes += fit.notes
        activations = request.activations_of(fit.format)
        for name in names:
            drafts[name] = replace(drafts[name], format=fit.format, activations=activations)
    _share_decisions(dense, specs)
    wanted = [draft for name, draft in drafts.items() if name not in dense]
    if not wanted:
        found = "; ".join(sorted(set(dense.values()))) or "it holds no tensors"
        name = request.choice.format.name
        raise InputError(f"{source.name} has no weight that {name} can compress ({found})")
    return wanted, dense, notes


def _place(
    drafts: list[StoredWeight], stock: bool, measure: Measure | None
) -> tuple[dict[str, StoredWeight], Reasons]:
    """The weights with their stored tensors, and why the others turn out to stay dense."""
    unknown = [w for w in drafts if w.format and (w.format.sparse or w.format.variable_size)]
    measured = measure(unknown) if measure and unknown else {}
    packed, dense = {}, {}
    for draft in drafts:
        name, format = draft.name, draft.format
        assert format is not None
        parts = measured.get(name, format.specs(draft.matrix))
        if parts is None:
            dense[name] = "it is not 2:4 sparse"
            continue
        if stock:
            weight = replace(place(name, draft.spec, format, parts), activations=draft.activations)
        else:
            weight = native.place(draft, parts)
        if (measure or not format.variable_size) and weight.nbytes >= draft.spec.nbytes:
            dense[name] = "it would grow"
        else:
            packed[name] = weight
    return packed, dense


def _choose_formats(specs: Mapping[str, Spec], request: Request) -> dict[str, Choice]:
    """A pattern that matches one of the layers that an engine fuses decides for them all."""
    ruled: dict[tuple[str, ...], tuple[str, Choice]] = {}
    for name, spec in specs.items():
        choice = next((c for pattern, c in request.layers if matches(pattern, name)), None)
        if choice and _is_matrix(name, spec):
            first, agreed = ruled.setdefault(roles.fusion_key(name), (name, choice))
            if agreed != choice:
                raise InputError(
                    f"engines fuse {first} and {name}, so they need one format, "
                    f"not {agreed.format} and {choice.format}"
                )
    return {name: ruled.get(roles.fusion_key(name), ("", request.choice))[1] for name in specs}


def _is_matrix(name: str, spec: Spec) -> bool:
    return roles.is_stack(name, spec) or (len(spec.shape) == 2 and module_of(name) is not None)


def _peers_can_hold(weights: Sequence[StoredWeight]) -> bool:
    formats = {weight.format for weight in weights if weight.format}
    if any(weight.transposed or weight.stacked for weight in weights):
        return False
    if any(map(hides_dtype, formats)) and len({weight.spec.dtype for weight in weights}) > 1:
        return False  # the config has room for only one
    if len({weight.format for weight in weights if roles.is_expert(weight.name)}) > 1:
        return False  # transformers would read them all in one of their formats
    own_method = len(formats) == 1 and isinstance(weights[0].format, Gptq | Awq | Nf4)
    return own_method or all(format.name in ct_formats.NAMES for format in formats)


def hides_dtype(format: Format) -> bool:
    """Whether its tensors, in a peer's layout, do not tell the weight's dtype."""
    return format.name in ("awq", "mxfp4", "mxfp8", "nvfp4")


def _why_dense(weight: StoredWeight, config: Json, request: Request) -> str | None:
    format, role = weight.format, roles.dense_role(weight.name, weight.spec, config)
    assert format is not None
    if role in ("embedding", "output head") and format.name == "lossless" and not request.pruning:
        role = None
    named = (roles.names_a_tower(pattern, weight.name) for pattern, _ in request.layers)
    if role == roles.TOWER and any(named):
        role = None
    if role or not weight.spec.numel:
        return role or "it is empty"
    if isinstance(format, Gptq | Awq) and any(size % 32 for size in weight.matrix.shape):
        return f"loaders of {format.name} need N and K to divide by 32"
    if any(matches(pattern, weight.name) for pattern in request.ignore):
        return "ignored"
    try:
        format.check(weight.matrix)
        if request.pruning:
            request.pruning.check(weight.matrix)
    except InputError as error:
        return str(error)
    return None


def _share_decisions(dense: Reasons, specs: Mapping[str, Spec]) -> None:
    """Leave dense whatever an engine fuses with a dense weight."""
    matrices = [n for n in specs if _is_matrix(n, specs[n])]
    held_back = {roles.fusion_key(name) for name in matrices if name in dense}
    for name in matrices:
        if roles.fusion_key(name) in held_back:
            dense.setdefault(name, "engines fuse it with a dense layer")


def _refuse_clashes(weights: Iterable[StoredWeight]) -> None:
    owners: dict[str, str] = {}
    for weight in weights:
        for key in weight.stored:
            if owners.setdefault(key, weight.name) != weight.name:
                raise InputError(f"cannot store {key}: the source has a tensor of that name")
