"""`max_size`: a format for each group of fused layers, for the least loss within so many bytes.

A group's loss in a format is its squared relative error there, times its *sensitivity*. Groups
start in their smallest format, and the upgrade that gains most for each byte is taken
while any fits.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from weightpress.errors import InputError, error_context
from weightpress.formats.base import Format
from weightpress.formats.registry import make_format
from weightpress.ops import decode, encode_as
from weightpress.planning.plan import ModelWeight, Plan
from weightpress.planning.request import Request, matches
from weightpress.planning.roles import Role, is_expert

_SAMPLED_WEIGHTS, _SAMPLED_TENSORS = 1 << 16, 6  # from which a group's errors are estimated
_TABLE_SENSITIVITY = 2  # of a weight of an embedding or a head, beside one of a linear layer
_SOLVED_SHARE = 0.25  # of rounding's loss that calibration leaves
_MOST_PROBE_BITS = 4.6


def _integers(*widths: int, symmetric_from: int = 2) -> list[Format]:
    return [
        make_format(f"int{bits}", {"group_size": size, "symmetric": bits >= symmetric_from})
        for bits in widths
        for size in (None, 128, 64, 32)
    ]


def family_of(name: str | None) -> list[Format]:
    """The formats that one checkpoint of a stock engine can mix with this one."""
    if name is None:
        return _integers(*range(2, 9), symmetric_from=4)
    if name in ("int4", "int8"):  # the widths of vLLM's Marlin kernel
        return _integers(4, 8)
    if name in ("int2", "int3", "int5", "int6", "int7"):
        return _integers(*range(2, 9))
    for pair in ("nvfp4", "fp8"), ("mxfp4", "mxfp8"):
        if name in pair:
            return [make_format(member, {}) for member in pair]
    raise InputError(f"max_size mixes integers, nvfp4 and fp8, or mxfp4 and mxfp8; not {name}")


class Choice(NamedTuple):
    nbytes: int
    format: Format | None  # None: dense
    error: float = 0.0  # squared and relative


class Group(NamedTuple):
    weights: list[ModelWeight]
    choices: list[Choice]

    @property
    def probe(self) -> Choice:
        """The choice, of about 4 bits, in which to measure the sensitivity."""
        most = _MOST_PROBE_BITS * sum(weight.spec.numel for weight in self.weights) / 8
        return min(self.choices, key=lambda c: (max(c.nbytes, most), c.error))


# Gives the loss of the model with each list of weights alone rounded to their format; 0 if unknown.
MeasureLosses = Callable[[list[list[ModelWeight]]], list[float]]


def _in_format(weight: ModelWeight, format: Format | None) -> ModelWeight:
    if format is None:
        return replace(weight, format=None, parts={}, reason="the size allows it")
    return replace(weight, format=format, parts=format.specs(weight.matrix))


def _fits(format: Format, weight: ModelWeight) -> bool:
    try:
        format.check(weight.matrix)
    except InputError:
        return False
    size = format.options.get("group_size") or getattr(format, "group", 1)
    return weight.matrix.shape[1] % size == 0


def _groups(plan: Plan, request: Request, family: list[Format], stock: bool) -> Iterator[Group]:
    """The packed weights whose format the user has left open, with each format's size."""
    grouped = defaultdict(list)
    named = {w.format_group for w in plan.packed for p, _ in request.layers if matches(p, w)}
    for weight in plan.packed:
        if weight.format_group in named or (weight.is_table and not request.free_embeddings):
            continue
        one_for_all = stock and is_expert(weight.name)  # transformers reads experts in one format
        grouped[("experts",) if one_for_all else weight.tied or weight.format_group].append(weight)
    for weights in grouped.values():
        shapes = Counter(weight.matrix for weight in weights)
        samples = {weight.matrix: weight for weight in weights}.values()
        formats = [format for format in family if all(_fits(format, w) for w in samples)]
        sizes = [
            Choice(sum(shapes[w.matrix] * _in_format(w, format).nbytes for w in samples), format)
            for format in (None, *formats)
        ]
        yield Group(weights, sizes)


def _with_errors(group: Group, load: Callable[[ModelWeight], torch.Tensor]) -> Group:
    """Estimated from evenly spaced rows, by the reference, so that every device agrees."""
    weights, errors = group.weights, [0.0] * len(group.choices)
    sampled = weights[:: max(len(weights) // _SAMPLED_TENSORS, 1)]
    for weight in sampled:
        rows = (matrix := load(weight))[:: max(matrix.numel() // _SAMPLED_WEIGHTS, 1)].cpu()
        size = float(rows.double().square().sum()) or 1.0
        share = weight.spec.numel / sum(other.spec.numel for other in sampled)
        for index, (_, format, _) in enumerate(group.choices):
            if format:
                with error_context(f"tensor {weight.name}"):
                    decoded = decode(encode_as(format, rows, "torch"), backend="torch")
                errors[index] += share * float((decoded.double() - rows).square().sum()) / size
    return Group(weights, [c._replace(error=e) for c, e in zip(group.choices, errors, strict=True)])


def _sensitivities(groups: list[Group], measure: MeasureLosses | None) -> list[float]:
    guesses = [
        float(sum(w.spec.numel * (_TABLE_SENSITIVITY if w.is_table else 1) for w in group.weights))
        for group in groups
    ]
    if measure is None:
        return guesses
    probes = [group.probe for group in groups]
    losses = measure([[_in_format(w, g.probe.format) for w in g.weights] for g in groups])
    found = {
        i: loss / probes[i].error * (1 if groups[i].weights[0].is_table else _SOLVED_SHARE)
        for i, loss in enumerate(losses)
        if loss > 0 and probes[i].error
    }
    # A group that no sample reaches counts as a typical one.
    ratios = sorted(found[i] / guesses[i] for i in found) or [1.0]
    return [found.get(i, guess * ratios[len(ratios) // 2]) for i, guess in enumerate(guesses)]


def choose(groups: Sequence[Group], sensitivities: Sequence[float], room: int) -> list[Choice]:
    """A choice for each group, which together take at most `room` bytes."""
    chosen = [min(group.choices, key=lambda c: (c.nbytes, c.error)) for group in groups]
    room -= sum(choice.nbytes for choice in chosen)
    upgrades: list[tuple[float, int, int]] = []

    def offer(index: int) -> None:
        now = chosen[index]
        if gains := [
            ((c.error - now.error) * sensitivities[index] / max(c.nbytes - now.nbytes, 1), index, i)
            for i, c in enumerate(groups[index].choices)
            if c.error < now.error and c.nbytes - now.nbytes <= room
        ]:
            heapq.heappush(upgrades, min(gains))

    for index in range(len(groups)):
        offer(index)
    while upgrades:
        _, index, better = heapq.heappop(upgrades)
        choice = groups[index].choices[better]
        if (extra := choice.nbytes - chosen[index].nbytes) <= room:
            chosen[index], room = choice, room - extra
        offer(index)
    return chosen


def fit_to_size(
    plan: Plan,
    request: Request,
    load: Callable[[ModelWeight], torch.Tensor],
    measure: MeasureLosses | None,
    decodes_tables: bool,
    family: list[Format] | None = None,
    reserved: int = 0,
) -> Plan:
    """`plan` with other formats for its packed weights. Raises, before any is read, if none fit.

    A `family` takes the place of the one that the request names. `reserved` bytes are for
    tensors that the plan lacks.
    """
    assert request.budget is not None
    limit, name = request.budget
    groups = list(_groups(plan, request, family or family_of(name), bool(name) and not family))
    free = sum(weight.nbytes for group in groups for weight in group.weights)
    fixed = sum(weight.nbytes for weight in plan.weights) - free + reserved
    if (least := fixed + sum(min(c.nbytes for c in group.choices) for group in groups)) > limit:
        within = f" in the family of {name}" * bool(name)
        within += ", with dense embeddings" * (request.embeddings is None and not family)
        raise InputError(
            f"max_size is {limit:,} bytes, but the least for this model{within} is {least:,}"
        )
    groups = [_with_errors(group, load) for group in groups]
    choices = choose(groups, _sensitivities(groups, measure), limit - fixed)
    changed = {
        weight.name: _in_format(weight, choice.format)
        for group, choice in zip(groups, choices, strict=True)
        for weight in group.weights
    }
    weights = [changed.get(weight.name, weight) for weight in plan.weights]
    notes = [*plan.notes, _allocation(list(changed.values()))]
    if measure is None:
        notes.append("The formats were chosen by the weights' errors; --calibrate does better.")
    return replace(
        plan,
        weights=weights,
        notes=notes,
        warnings=plan.warnings + _growth(weights, limit) * decodes_tables,
    )


def _allocation(weights: list[ModelWeight]) -> str:
    counts = Counter[str]()
    for weight in weights:
        counts[weight.format.name if weight.format else "dense"] += weight.spec.numel
    shares = (f"{counts[name] / counts.total():.0%} {name}" for name in sorted(counts))
    return f"Allocation, by the number of weights: {', '.join(shares) or 'none was left open'}."


def _growth(weights: list[ModelWeight], limit: int) -> list[str]:
    """A warning if decoding the embedding takes the loaded model over the limit."""
    loaded = sum((w.spec if w.role == Role.EMBEDDING or w.tied else w).nbytes for w in weights)
    warning = (
        f"The files fit, but this model's embedding is decoded as it loads, and the weights then "
        f"take about {loaded / 1e6:,.1f} MB. With --format int4 nothing grows."
    )
    return [warning] * (loaded > limit)
