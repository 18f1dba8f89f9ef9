"""What the user should know about a plan: sizes that are only bounds, and requests in vain."""

from collections.abc import Sequence

from weightpress.formats.base import Format
from weightpress.formats.stacked import Stacked
from weightpress.planning.plan import ModelWeight
from weightpress.planning.request import Request, matches


def unmeasured(format: Format, request: Request) -> list[str]:
    """The notes of a plan that has not read the weights."""
    if format.variable_size:
        return [f"The size of {format.name} depends on the weights; this is an upper bound."]
    if format.sparse and not request.pruning:
        return [f"This takes every layer to be sparse enough for {format.name}."]
    return []


def idle_patterns(request: Request, weights: Sequence[ModelWeight]) -> list[str]:
    idle = [
        f"ignore pattern {pattern.pattern!r} matches no tensor."
        for pattern in request.ignore
        if not any(matches(pattern, weight) for weight in weights)
    ]
    return idle + [
        f"layer pattern {pattern.pattern!r} matches no tensor that is compressed."
        for pattern, _ in request.layers
        if not any(weight.format and matches(pattern, weight) for weight in weights)
    ]


def on_embeddings(request: Request, tables: Sequence[ModelWeight], decoded: bool) -> list[str]:
    """Warnings if the `embeddings` that the user asked for gain less than they would expect."""
    if not request.embeddings or request.free_embeddings:
        return []
    if not any(weight.format for weight in tables):
        reasons = "; ".join(f"{w.name}: {w.reason}" for w in tables[:3]) or "there is none"
        return [f"No embedding or head is compressed ({reasons})."]
    return [
        "`load_model` must decode this model's embedding, so only its file is smaller."
    ] * decoded


def shortfalls(
    format: Format, weights: Sequence[ModelWeight], request: Request, measured: bool
) -> list[str]:
    """Warnings about the `weights` that were meant for `format`, some of which may be dense."""
    warnings = []
    spared = [weight.name for weight in weights if not weight.format]
    if request.pruning and spared:
        warnings.append(
            f"{len(spared)} layers, such as {spared[0]}, were left dense and unpruned, because "
            f"they would grow in {format.name}. Prune more, or use bitmask."
        )
    if len(spared) == len(weights):
        cause = "has too few zeros for" if format.sparse else "would grow in"
        advice = " Prune it first." if format.sparse and not request.pruning else ""
        warnings.append(
            f"There is nothing to gain: every weight {cause} {format.name}, "
            f"so they stay dense.{advice}"
        )
    elif measured or not format.variable_size:
        warnings += _wasted_sparsity(format, weights, request)
    return warnings


def _wasted_sparsity(format: Format, weights: Sequence[ModelWeight], request: Request) -> list[str]:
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
