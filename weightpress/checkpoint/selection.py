"""Chooses which of a model's tensors are compressed, with which options, and to what size."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from weightpress.checkpoint import layers, native
from weightpress.checkpoint.request import Choice, Request
from weightpress.checkpoint.source import Json, Source
from weightpress.checkpoint.weights import Weight, module_of, naming, place
from weightpress.errors import InputError, NotSparseError
from weightpress.formats.base import Format, Spec
from weightpress.formats.nf4 import Nf4
from weightpress.formats.registry import make_format
from weightpress.formats.stacked import Stacked
from weightpress.formats.stock import StockFormat
from weightpress.formats.transposed import Transposed

_GROUP_SIZES = (128, 64, 32)
Parts = dict[str, Spec] | None  # a weight's tensors in its format; None if it is not 2:4
Measure = Callable[[list[Weight]], Mapping[str, Parts]]


@dataclass(frozen=True)
class Selection:
    weights: list[Weight]
    stock: bool  # whether a peer's layout can hold them
    notes: list[str]
    warnings: list[str]


def measure(weight: Weight, matrix: torch.Tensor) -> Parts:
    assert weight.format is not None
    try:
        with naming(f"tensor {weight.name}"):
            return weight.format.measure(matrix)
    except NotSparseError:
        return None


def choose_weights(source: Source, request: Request, measure: Measure | None) -> Selection:
    """Go by the headers, and where the size depends on the weights, by `measure`."""
    specs, notes = source.specs, list(request.notes)
    choices, turned = _choose_formats(specs, request), layers.conv1d_weights(specs, source.config)
    turned |= layers.turned_stacks(specs, source.config)
    drafts = {
        name: Weight(
            name, spec, choices[name].format, name in turned, stacked=layers.is_stack(name, spec)
        )
        for name, spec in specs.items()
    }
    reasons = {name: _why_dense(draft, source.config, request) for name, draft in drafts.items()}
    dense = {name: reason for name, reason in reasons.items() if reason}
    _share_decisions(dense, specs)

    for choice in dict.fromkeys(choices[name] for name in specs if name not in dense):
        widths = {
            n: drafts[n].matrix.shape[1] for n in specs if choices[n] == choice and n not in dense
        }
        format = _fit_groups(choice, request, widths, dense, notes)
        activations = request.activations_of(format)
        drafts |= {n: replace(drafts[n], format=format, activations=activations) for n in widths}
    wanted = [draft for name, draft in drafts.items() if name not in dense]
    if not wanted:
        found = "; ".join(sorted(set(dense.values()))) or "it holds no tensors"
        name = request.choice.format.name
        raise InputError(f"{source.name} has no weight that {name} can compress ({found})")

    stock, packed = _peers_can_hold(wanted), {}
    unknown = [w for w in wanted if w.format and (w.format.sparse or w.format.variable_size)]
    measured = measure(unknown) if measure and unknown else {}
    for draft in wanted:
        assert draft.format is not None
        name, parts = draft.name, measured.get(draft.name, draft.format.specs(draft.matrix))
        if parts is None:
            dense[name] = "it is not 2:4 sparse"
            continue
        if stock:
            placed = place(name, draft.spec, draft.format, parts)
            packed[name] = replace(placed, activations=draft.activations)
        else:
            packed[name] = native.place(draft, parts)
        if (measure or not draft.format.variable_size) and packed[name].nbytes >= draft.spec.nbytes:
            dense[name] = "it would grow"
    _share_decisions(dense, specs)

    weights = [
        Weight.dense(name, spec, dense[name]) if name in dense else packed[name]
        for name, spec in specs.items()
    ]
    _refuse_clashes(weights)
    warnings = _idle_patterns(request, weights)
    for format in dict.fromkeys(draft.format for draft in wanted if draft.format):
        alike = {draft.name for draft in wanted if draft.format == format}
        if measure is None and format.variable_size:
            notes.append(
                f"The size of {format.name} depends on the weights; this is an upper bound."
            )
        elif measure is None and format.sparse and not request.pruning:
            notes.append(f"This takes every layer to be sparse enough for {format.name}.")
        if request.pruning and (spared := [n for n in packed if n in dense and n in alike]):
            warnings.append(
                f"{len(spared)} layers, such as {spared[0]}, were left dense and unpruned, because "
                f"they would grow in {format.name}. Prune more, or use bitmask."
            )
        if alike <= dense.keys():
            cause = "has too few zeros for" if format.sparse else "would grow in"
            advice = " Prune it first." if format.sparse and not request.pruning else ""
            warnings.append(
                f"There is nothing to gain: every weight {cause} {format.name}, "
                f"so they stay dense.{advice}"
            )
        elif measure or not format.variable_size:
            warnings += _wasted_sparsity(format, [w for w in weights if w.name in alike], request)
    return Selection(weights, stock, notes, warnings)


def _choose_formats(specs: Mapping[str, Spec], request: Request) -> dict[str, Choice]:
    """A pattern that matches one of the layers that an engine fuses decides for them all."""
    ruled: dict[tuple[str, ...], tuple[str, Choice]] = {}
    for name in [n for n, spec in specs.items() if _is_matrix(n, spec)] if request.layers else ():
        if choice := next((c for pattern, c in request.layers if _matches(pattern, name)), None):
            first, agreed = ruled.setdefault(layers.fusion_key(name), (name, choice))
            if agreed != choice:
                raise InputError(
                    f"engines fuse {first} and {name}, so they need one format, "
                    f"not {agreed.format} and {choice.format}"
                )
    return {name: ruled.get(layers.fusion_key(name), ("", request.choice))[1] for name in specs}


def _is_matrix(name: str, spec: Spec) -> bool:
    return layers.is_stack(name, spec) or (len(spec.shape) == 2 and module_of(name) is not None)


def _peers_can_hold(weights: Sequence[Weight]) -> bool:
    formats = {weight.format for weight in weights if weight.format}
    if any(weight.transposed or weight.stacked for weight in weights):
        return False
    if any(map(hides_dtype, formats)) and len({weight.spec.dtype for weight in weights}) > 1:
        return False  # the config has room for only one
    if len({weight.format for weight in weights if layers.is_expert(weight.name)}) > 1:
        return False  # transformers would read them all in one of their formats
    own_method = len(formats) == 1 and isinstance(weights[0].format, Transposed | Nf4)
    return own_method or all(isinstance(format, StockFormat) for format in formats)


def _idle_patterns(request: Request, weights: Sequence[Weight]) -> list[str]:
    idle = [
        f"ignore pattern {pattern.pattern!r} matches no tensor."
        for pattern in request.ignore
        if not any(_matches(pattern, weight.name) for weight in weights)
    ]
    return idle + [
        f"layer pattern {pattern.pattern!r} matches no tensor that is compressed."
        for pattern, _ in request.layers
        if not any(weight.format and _matches(pattern, weight.name) for weight in weights)
    ]


def hides_dtype(format: Format) -> bool:
    """Whether its tensors, in a peer's layout, do not tell the weight's dtype."""
    return format.name == "awq" or "scale_dtype" in getattr(format, "ct_extras", ())


def _wasted_sparsity(format: Format, weights: Sequence[Weight], request: Request) -> list[str]:
    if request.pruning and not format.sparse:
        return [f"{format.name} stores zeros like any other weight, so pruning saves no space."]
    if isinstance(format, Stacked):
        packed = [weight for weight in weights if weight.format]
        plain = [spec for w in packed for spec in format.quantizer.specs(w.matrix).values()]
        if sum(weight.nbytes for weight in packed) >= sum(spec.nbytes for spec in plain):
            return [
                f"There is nothing to gain: the weights have too few zeros, so "
                f"{format.quantizer.name} alone would be smaller than {format.name}."
            ]
    return []


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.search(name) or pattern.search(module_of(name) or name))


def _why_dense(weight: Weight, config: Json, request: Request) -> str | None:
    format, role = weight.format, layers.dense_role(weight.name, weight.spec, config)
    assert format is not None
    if role in ("embedding", "output head") and format.embeddings and not request.pruning:
        role = None
    if role == layers.TOWER and any(
        layers.names_a_tower(pattern, weight.name) for pattern, _ in request.layers
    ):
        role = None
    if role or not weight.spec.numel:
        return role or "it is empty"
    if isinstance(format, Transposed) and any(size % 32 for size in weight.matrix.shape):
        return f"loaders of {format.name} need N and K to divide by 32"
    if any(_matches(pattern, weight.name) for pattern in request.ignore):
        return "ignored"
    try:
        format.check(weight.matrix)
        if request.pruning:
            request.pruning.check(weight.matrix)
    except InputError as error:
        return str(error)
    return None


def _share_decisions(dense: dict[str, str], specs: Mapping[str, Spec]) -> None:
    """Leave dense whatever an engine fuses with a dense weight."""
    matrices = [n for n in specs if _is_matrix(n, specs[n])]
    held_back = {layers.fusion_key(name) for name in matrices if name in dense}
    for name in matrices:
        if layers.fusion_key(name) in held_back:
            dense.setdefault(name, "engines fuse it with a dense layer")


def _takes_groups_of(format: Format, size: int) -> bool:
    try:
        make_format(format.name, {**format.options, "group_size": size})
    except InputError:
        return False
    return True


def _fit_groups(
    choice: Choice,
    request: Request,
    widths: Mapping[str, int],
    dense: dict[str, str],
    notes: list[str],
) -> Format:
    """The format with a group size that divides every K. Layers that none divides join `dense`."""
    format = choice.format
    if request.activations_of(format) == "fp8-block":
        for name, K in widths.items():
            if K % 128:
                raise InputError(
                    f"block fp8 with activations needs K to divide by 128, but {name} has "
                    f"K = {K}; use strategy=channel"
                )
    size = format.options.get("group_size")
    if size is None:
        fixed = getattr(format, "group", 1)
        dense |= {
            n: f"groups of {fixed} do not divide K = {K}" for n, K in widths.items() if K % fixed
        }
        return format

    sizes = [size for size in _GROUP_SIZES if _takes_groups_of(format, size)]

    def largest(Ks: Sequence[int]) -> int | None:
        return next((size for size in sizes if all(K % size == 0 for K in Ks)), None)

    if choice.sized:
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
    which = f" for {format.name}" if request.layers else ""
    notes.append(f"Group size {size}{which}: the largest of 128, 64 and 32 that divides every K.")
    return make_format(format.name, {**format.options, "group_size": size})


def _refuse_clashes(weights: Sequence[Weight]) -> None:
    owners: dict[str, str] = {}
    for weight in weights:
        for key in weight.stored:
            if owners.setdefault(key, weight.name) != weight.name:
                raise InputError(f"cannot store {key}: the source has a tensor of that name")
