"""Chooses which of a model's tensors are compressed, with which options, and to what size."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from weightpress.checkpoint import layers, native
from weightpress.checkpoint.request import Request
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


@dataclass(frozen=True)
class Selection:
    weights: list[Weight]
    format: Format
    stock: bool  # whether a peer's layout can hold them
    notes: list[str]
    warnings: list[str]


def choose_weights(
    source: Source, request: Request, load: Callable[[Weight], torch.Tensor] | None
) -> Selection:
    """Go by the headers, and for a sparse format by the matrices that `load` gives."""
    specs, notes = source.specs, list(request.notes)
    transposed = layers.conv1d_weights(specs, source.config)
    drafts = {
        name: Weight(name, spec, transposed=name in transposed) for name, spec in specs.items()
    }
    reasons = {name: _why_dense(draft, source.config, request) for name, draft in drafts.items()}
    dense = {name: reason for name, reason in reasons.items() if reason}
    _share_decisions(dense, specs)

    widths = {name: drafts[name].matrix.shape[1] for name in specs if name not in dense}
    format = _fit_groups(request, widths, dense, notes)
    if all(name in dense for name in specs):
        found = "; ".join(sorted(set(dense.values()))) or "it holds no tensors"
        raise InputError(f"{source.name} has no weight that {format.name} can compress ({found})")

    stock = isinstance(format, StockFormat | Transposed | Nf4) and not transposed - dense.keys()
    if hides_dtype(format):  # the config has room for only one
        stock &= len({spec.dtype for name, spec in specs.items() if name not in dense}) == 1
    exact = load is not None or not format.variable_size
    packed, measures = {}, format.sparse or format.variable_size
    for name in [name for name in specs if name not in dense]:
        draft = drafts[name]
        try:
            with naming(f"tensor {name}"):
                measured = format.measure(load(draft)) if load and measures else None
        except NotSparseError:
            dense[name] = "it is not 2:4 sparse"
            continue
        parts = measured or format.specs(draft.matrix)
        if stock:
            packed[name] = place(name, draft.spec, format, parts)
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
    elif load is None and format.sparse and not request.pruning:
        notes.append(f"This takes every layer to be sparse enough for {format.name}.")
    if request.pruning and (spared := [name for name in packed if name in dense]):
        warnings.append(
            f"{len(spared)} layers, such as {spared[0]}, were left dense and unpruned, because "
            f"they would grow in {format.name}. Prune more, or use bitmask."
        )
    if all(name in dense for name in specs):
        cause = "has too few zeros for" if format.sparse else "would grow in"
        advice = " Prune it first." if format.sparse and not request.pruning else ""
        warnings.append(
            f"There is nothing to gain: every weight {cause} {format.name}, "
            f"so all stay dense.{advice}"
        )
    elif exact:
        warnings += _wasted_sparsity(format, weights, request)
    return Selection(weights, format, stock, notes, warnings)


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
    role = layers.dense_role(weight.name, weight.spec, config)
    if role and not (
        request.format.embeddings and role in ("embedding", "output head") and not request.pruning
    ):
        return role
    if isinstance(request.format, Transposed) and any(size % 32 for size in weight.spec.shape):
        return f"loaders of {request.format.name} need N and K to divide by 32"
    if any(_matches(pattern, weight.name) for pattern in request.ignore):
        return "ignored"
    try:
        request.format.check(weight.matrix)
        if request.pruning:
            request.pruning.check(weight.matrix)
    except InputError as error:
        return str(error)
    return None


def _share_decisions(dense: dict[str, str], specs: Mapping[str, Spec]) -> None:
    """Leave dense whatever an engine fuses with a dense weight."""
    matrices = [n for n in specs if len(specs[n].shape) == 2 and module_of(n) is not None]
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
        fixed = getattr(format, "group", 1)
        dense |= {
            n: f"groups of {fixed} do not divide K = {K}" for n, K in widths.items() if K % fixed
        }
        return format

    sizes = [size for size in _GROUP_SIZES if _takes_groups_of(format, size)]

    def largest(Ks: Sequence[int]) -> int | None:
        return next((size for size in sizes if all(K % size == 0 for K in Ks)), None)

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
