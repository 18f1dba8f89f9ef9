"""Plans a diffusers pipeline: a `Plan` for each of its denoisers and text encoders."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from weightpress.errors import NothingToCompressError
from weightpress.planning.components import is_text_encoder
from weightpress.planning.plan import Plan
from weightpress.planning.remarks import idle_patterns
from weightpress.planning.request import Request


class PipelinePlan(NamedTuple):
    plans: dict[str, tuple[Request, Plan]]  # by component, each with the request that it got
    notes: list[str]
    warnings: list[str]


def plan_components(
    pipeline: str, names: Sequence[str], request: Request, plan: Callable[[str, Request], Plan]
) -> PipelinePlan:
    """A component in which nothing can be packed is left as it is, with a note."""
    plans, notes = {}, []
    for name in names:
        own = request if is_text_encoder(name) else replace(request, embeddings=None)
        try:
            plans[name] = own, plan(name, own)
        except NothingToCompressError as error:
            notes.append(f"{error}, so it is left as it is.")
    if not plans:
        why = " ".join(notes) or "It has no denoiser and no text encoder."
        raise NothingToCompressError(f"{pipeline} has nothing to compress. {why}")
    # A pattern may have kept a whole component dense, which then has no plan to show that.
    rest = request.ignore if len(plans) == len(names) else []
    weights = [weight for _, made in plans.values() for weight in made.weights]
    return PipelinePlan(plans, notes, idle_patterns(replace(request, ignore=rest), weights))
