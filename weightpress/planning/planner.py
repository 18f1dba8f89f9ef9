"""Makes the `Plan`: which tensors are compressed, in which format, and to what size."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from weightpress.errors import InputError, NothingToCompressError
from weightpress.formats.base import Format
from weightpress.planning import pruning, remarks, roles
from weightpress.planning.group_size import fit_groups
from weightpress.planning.inventory import Inventory
from weightpress.planning.plan import ModelWeight, Plan
from weightpress.planning.request import FormatChoice, Request, matches
from weightpress.planning.roles import Role
from weightpress.specs import Spec

_NOT_TOKENS = re.compile(r"position|token_type|relative_attention|\bwpe\b|\bpos_")
Reasons = dict[str, str]  # why each of these tensors stays dense
# Reads weights, and gives each one's tensors in its format; or None if it is not 2:4 sparse.
MeasureWeights = Callable[[list[ModelWeight]], Mapping[str, dict[str, Spec] | None]]


def make_plan(inventory: Inventory, request: Request, measure: MeasureWeights | None) -> Plan:
    """Without `measure` no weight is read, and a size that depends on the data is a bound."""
    drafts, dense, notes = _choose_formats(inventory, request)
    packed = _add_sizes(drafts, dense, measure)
    _keep_fused_layers_alike(inventory.weights, dense)
    weights = {
        w.name: replace(w, reason=dense[w.name]) if w.name in dense else packed[w.name]
        for w in inventory.weights
    }

    alone = not any(weight.component for weight in inventory.weights)
    warnings = remarks.idle_patterns(request, list(weights.values())) if alone else []
    tables = [weights[name] for name in _token_tables(inventory)]
    warnings += remarks.on_embeddings(request, tables, inventory.decodes_tables)
    for format in dict.fromkeys(draft.format for draft in drafts if draft.format):
        if measure is None:
            notes += remarks.unmeasured(format, request)
        alike = [weights[draft.name] for draft in drafts if draft.format == format]
        warnings += remarks.shortfalls(format, alike, request, measured=measure is not None)
    prune = request.pruning.amount if request.pruning and len(dense) < len(weights) else None
    warnings += [pruning.WARNING] * bool(prune and not request.calibrated)
    return Plan(list(weights.values()), prune, notes, warnings)


def _choose_formats(
    inventory: Inventory, request: Request
) -> tuple[list[ModelWeight], Reasons, list[str]]:
    """From shapes alone: the weights to pack, why the others stay dense, and the notes."""
    weights, notes = inventory.weights, list(request.notes)
    drafts: dict[str, ModelWeight] = {}
    choices = _match_layer_patterns(weights, request)
    tables = {}
    if request.embeddings:
        tables = dict.fromkeys(_token_tables(inventory), request.embeddings)
        choices |= {name: own for name, own in tables.items() if choices[name] is request.choice}
    dense = {
        w.name: why
        for w in weights
        if (why := _why_dense(w, choices[w.name].format, request, w.name in tables))
    }
    _keep_fused_layers_alike(weights, dense)

    for choice in dict.fromkeys(choices[w.name] for w in weights if w.name not in dense):
        alike = [w for w in weights if choices[w.name] == choice and w.name not in dense]
        fit = fit_groups(choice, request, {w.name: w.matrix.shape[1] for w in alike})
        dense |= fit.misfits
        notes += fit.notes
        activations = request.activations_of(fit.format)
        drafts |= {
            w.name: replace(w, format=fit.format, activations=None if w.is_table else activations)
            for w in alike
        }
    _keep_fused_layers_alike(weights, dense)
    if not (wanted := [drafts[w.name] for w in weights if w.name not in dense]):
        found = "; ".join(sorted(set(dense.values()))) or "it holds no tensors"
        name = request.choice.format.name
        raise NothingToCompressError(
            f"{inventory.name} has no weight that {name} can compress ({found})"
        )
    return wanted, dense, notes


def _add_sizes(
    drafts: list[ModelWeight], dense: Reasons, measure: MeasureWeights | None
) -> dict[str, ModelWeight]:
    """The drafts with their formats' tensors. Those that gain nothing are added to `dense`."""
    unknown = [w for w in drafts if w.format and (w.format.sparse or w.format.variable_size)]
    measured, packed = measure(unknown) if measure and unknown else {}, {}
    for draft in drafts:
        assert draft.format is not None
        if (parts := measured.get(draft.name, draft.format.specs(draft.matrix))) is None:
            dense[draft.name] = "it is not 2:4 sparse"
            continue
        packed[draft.name] = weight = replace(draft, parts=parts)
        if (measure or not draft.format.variable_size) and weight.nbytes >= draft.spec.nbytes:
            dense[draft.name] = "it would grow"
    return packed


def _match_layer_patterns(
    weights: Sequence[ModelWeight], request: Request
) -> dict[str, FormatChoice]:
    """A pattern that matches one of the layers that an engine fuses decides for them all."""
    matched: dict[tuple[str, ...], tuple[str, FormatChoice]] = {}
    for weight in _matrices(weights):
        if choice := next((c for pattern, c in request.layers if matches(pattern, weight)), None):
            first, agreed = matched.setdefault(weight.format_group, (weight.name, choice))
            if agreed != choice:
                raise InputError(
                    f"engines fuse {first} and {weight.name}, so they need one format, "
                    f"not {agreed.format} and {choice.format}"
                )
    return {w.name: matched.get(w.format_group, ("", request.choice))[1] for w in weights}


def _token_tables(inventory: Inventory) -> list[str]:
    """The embeddings and heads with a row for each token; or if that is unknown, the longest."""
    tables = [w for w in inventory.weights if w.is_table and not _NOT_TOKENS.search(w.name)]
    heights = [weight.matrix.shape[0] for weight in tables]
    known = inventory.vocabulary
    least = known if isinstance(known, int) else max(heights, default=0) // 2
    return [weight.name for weight, rows in zip(tables, heights, strict=True) if rows >= least]


def _matrices(weights: Iterable[ModelWeight]) -> list[ModelWeight]:
    return [weight for weight in weights if weight.role != Role.OTHER]


def _why_dense(weight: ModelWeight, format: Format, request: Request, asked: bool) -> str | None:
    """Embeddings and heads are sensitive, so they are packed only if `asked`, or losslessly."""
    wanted = {Role.LINEAR}
    if asked or (format.name == "lossless" and not request.pruning):
        wanted |= {Role.EMBEDDING, Role.HEAD}
    if any(roles.names_a_tower(pattern, weight.name) for pattern, _ in request.layers):
        wanted.add(Role.TOWER)
    if weight.role not in wanted:
        return weight.role.value
    if weight.reason or not weight.spec.numel:
        return weight.reason or "it is empty"
    if format.name in ("gptq", "awq") and any(size % 32 for size in weight.matrix.shape):
        return f"loaders of {format.name} need N and K to divide by 32"
    if any(matches(pattern, weight) for pattern in request.ignore):
        return "ignored"
    try:
        format.check(weight.matrix)
        if request.pruning:
            request.pruning.check(weight.matrix)
    except InputError as error:
        return str(error)
    return None


def _keep_fused_layers_alike(weights: Iterable[ModelWeight], dense: Reasons) -> None:
    """Add to `dense` whatever an engine fuses with a dense weight."""
    matrices = _matrices(weights)
    held_back = {weight.format_group for weight in matrices if weight.name in dense}
    for weight in matrices:
        if weight.format_group in held_back:
            dense.setdefault(weight.name, "engines fuse it with a dense layer")
