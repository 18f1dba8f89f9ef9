"""Groups the packed weights of a mixture of experts into blocks, one for each layer."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from weightpress.errors import InputError
from weightpress.planning.plan import ModelWeight

_NAME = re.compile(r"(.*\bexperts)\.(?:(\d+)\.(\w+)\.weight|(\w+))")
_GATE, _UP, _DOWN = ("gate_up_proj", "gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")

# For each expert, the weights whose rows make up its matrix; or one stacked weight for them all.
Projection = list[list[ModelWeight]]


class ExpertBlock(NamedTuple):
    name: str
    first: Projection  # gate and up
    down: Projection

    @property
    def weights(self) -> list[ModelWeight]:
        return [weight for parts in (*self.first, *self.down) for weight in parts]

    def require_shapes(self, count: int, hidden: int, inner: int, gated: bool) -> None:
        """Raise unless the weights fit a model with these sizes."""
        sides = ((self.first, inner * (1 + gated), hidden), (self.down, hidden, inner))
        for experts, N, K in sides:
            if (held := count_experts(experts)) != count:
                raise InputError(f"the model needs {count} experts, got {held}")
            per_weight = count if experts[0][0].stacked else 1
            for parts in experts:
                shapes = [part.matrix.shape for part in parts]
                rows = sum(shape[0] for shape in shapes) // per_weight
                if (rows, shapes[0][1]) != (N, K) or len(set(shapes)) > 1:
                    found = ", ".join(f"{part.name} {part.spec}" for part in parts)
                    raise InputError(f"the model needs {[N, K]} of each expert, got {found}")


def count_experts(projection: Projection) -> int:
    weight = projection[0][0]
    return weight.spec.shape[0] if weight.stacked else len(projection)


class _Place(NamedTuple):
    block: str
    expert: int
    kind: str


def _place_of(weight: ModelWeight) -> _Place | None:
    if weight.stacked and weight.parameter:  # files name stacks in many ways, and models in one
        block, _, kind = weight.parameter.rpartition(".")
        place = _Place(block, 0, kind)
    elif match := _NAME.fullmatch(weight.name):
        place = _Place(match[1], int(match[2] or 0), match[3] or match[4])
    else:
        return None
    return place if place.kind in _GATE + _UP + _DOWN else None


def is_one_expert(name: str) -> bool:
    """Whether the tensor is a projection of one expert, under a name that `find_blocks` knows."""
    match = _NAME.fullmatch(name)
    return match is not None and match[3] in _GATE + _UP + _DOWN


def slice_expert(weight: ModelWeight, stack: torch.Tensor) -> torch.Tensor:
    """One expert's `weight` out of a stack [experts, N, K], whose gate rows precede its up rows."""
    place, N = _place_of(weight), weight.spec.shape[0]
    assert place is not None
    return stack[place.expert, -N:] if place.kind in _UP else stack[place.expert, :N]


def find_blocks(weights: Iterable[ModelWeight]) -> dict[str, ExpertBlock]:
    """The blocks whose projections are all packed, in a format that `wp.stack` can hold."""
    found: dict[str, dict[int, dict[str, ModelWeight]]] = defaultdict(lambda: defaultdict(dict))
    for weight in weights:
        if place := _place_of(weight):
            found[place.block][place.expert][place.kind] = weight
    blocks = {}
    for name, experts in found.items():
        first, down = (
            [[experts[n][kind] for kind in kinds if kind in experts[n]] for n in sorted(experts)]
            for kinds in (_GATE + _UP, _DOWN)
        )
        block = ExpertBlock(name, first, down)
        if all(w.format and w.format.name != "rowwise" for w in block.weights):
            if not all((*first, *down)) or max(experts) >= len(experts):
                raise InputError(f"experts {name}: one of them, or a projection of one, is missing")
            blocks[name] = block
    return blocks
