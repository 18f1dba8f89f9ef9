"""Finds a checkpoint's packed experts, stored one by one or fused in 3-D, and loads them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.reader import Checkpoint
from weightpress.checkpoint.weights import StoredWeight
from weightpress.errors import InputError
from weightpress.prepared import prepare, require_alike
from weightpress.quant import slicing
from weightpress.quant.weight import QuantizedWeight
from weightpress.stacks import Stack, stack_quantized

_NAME = re.compile(r"(.*\bexperts)\.(?:(\d+)\.(\w+)\.weight|(\w+))")
_ORDER = {
    "gate_up_proj": 0,
    "gate_proj": 0,
    "w1": 0,
    "up_proj": 1,
    "w3": 1,
    "down_proj": 2,
    "w2": 2,
}


class ExpertShard(NamedTuple):
    """What one rank holds of a block."""

    experts: Sequence[int]
    rows: Sequence[tuple[int, int]]  # spans of the first projection
    columns: tuple[int, int]  # of the second


class ExpertBlock(NamedTuple):
    """For each expert, the weights whose rows make a projection. One fused weight serves all."""

    name: str
    first: list[list[StoredWeight]]  # gate and up
    down: list[list[StoredWeight]]

    @property
    def weights(self) -> list[StoredWeight]:
        return [weight for parts in (*self.first, *self.down) for weight in parts]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    def require_shapes(self, count: int, hidden: int, inner: int, gated: bool) -> None:
        sides = ((self.first, inner * (1 + gated), hidden), (self.down, hidden, inner))
        for experts, N, K in sides:
            if (held := count_experts(experts)) != count:
                raise InputError(f"the model needs {count} experts, got {held}")
            sharing = count if experts[0][0].stacked else 1
            for parts in experts:
                shapes = [part.matrix.shape for part in parts]
                rows = sum(shape[0] for shape in shapes) // sharing
                if (rows, shapes[0][1]) != (N, K) or len(set(shapes)) > 1:
                    found = ", ".join(f"{part.name} {part.spec}" for part in parts)
                    raise InputError(f"the model needs {[N, K]} of each expert, got {found}")

    def strays(self, checkpoint: Checkpoint) -> list[str]:
        """Its other tensors, but for fused biases and AutoGPTQ's biases of zeros."""
        ours, locations = {weight.name for weight in self.weights}, checkpoint.source.locations
        return [
            name
            for name in checkpoint.weights
            if name.startswith(f"{self.name}.") and name not in ours
            if not name.endswith("_proj_bias")
            if not name.endswith(".bias") or locations[name].read().any()
        ]

    def load(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        backend: Backend,
        share: ExpertShard | None = None,
    ) -> tuple[Stack, Stack]:
        def load(experts: list[list[StoredWeight]], is_first: bool) -> Stack:
            stacked, count = experts[0][0].stacked, count_experts(experts)
            numbers = share.experts if share else range(count)
            held = [experts[0]] if stacked else [experts[number] for number in numbers]
            ready = [
                [prepare(checkpoint.packed(w).to(device), backend=backend) for w in parts]
                for parts in held
            ]
            every = [part for parts in ready for part in parts]
            like = require_alike(every, 0, "a block of experts")[0]
            if stacked:
                N, whole = like.shape[0] // count, like._quantized()
                if share is None and N % 16 == 0:
                    return Stack(like, count, N)
                each = [slicing.cut_rows(whole, n * N, (n + 1) * N) for n in numbers]
            else:
                each = [slicing.join_rows([part._quantized() for part in parts]) for parts in ready]
            return stack_quantized(like, [_cut(contents, share, is_first) for contents in each])

        return load(self.first, True), load(self.down, False)


def count_experts(projection: list[list[StoredWeight]]) -> int:
    """Of a block's `first` or `down`."""
    weight = projection[0][0]
    return weight.spec.shape[0] if weight.stacked else len(projection)


def _cut(
    expert: QuantizedWeight, share: ExpertShard | None, is_first: bool
) -> list[QuantizedWeight]:
    if share is None:
        return [expert]
    if is_first:
        return [slicing.cut_rows(expert, *span) for span in share.rows]
    return [slicing.cut_columns(expert, *share.columns)]


def find_blocks(weights: Iterable[StoredWeight]) -> dict[str, ExpertBlock]:
    """The blocks whose projections are all packed, in a format that a stack can hold."""
    found: dict[str, dict[int, list[tuple[int, StoredWeight]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for weight in weights:
        if (match := _NAME.fullmatch(weight.name)) and (role := match[3] or match[4]) in _ORDER:
            found[match[1]][int(match[2] or 0)].append((_ORDER[role], weight))
    blocks = {}
    for name, experts in found.items():
        listed = [sorted(experts[n], key=lambda pair: pair[0]) for n in sorted(experts)]
        first = [[weight for order, weight in pairs if order < 2] for pairs in listed]
        down = [[weight for order, weight in pairs if order == 2] for pairs in listed]
        block = ExpertBlock(name, first, down)
        if all(w.format and w.format.name != "rowwise" for w in block.weights):
            if not all((*block.first, *block.down)) or max(experts) >= len(experts):
                raise InputError(f"experts {name}: one of them, or a projection of one, is missing")
            blocks[name] = block
    return blocks
