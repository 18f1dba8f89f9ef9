"""The experts of a layer in one compute layout: their rows in turn, in whole row blocks."""

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from weightpress.backends import without_autocast
from weightpress.bits import cdiv
from weightpress.errors import InputError
from weightpress.prepared import Prepared, require_alike
from weightpress.quant import slicing
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec


class Stack:
    """Weights as `grouped_linear` wants them. Get one from `stack`."""

    def __init__(self, rows: Prepared, experts: int, N: int) -> None:
        self._rows, self.shape = rows, torch.Size((experts, N, rows.shape[1]))
        self.format, self.dtype = rows.format, rows.dtype
        self.device, self.nbytes = rows.device, rows.nbytes

    def to(self, device: torch.device | str | int) -> "Stack":
        return Stack(self._rows.to(device), *self.shape[:2])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> Prepared:
        """A copy of one expert."""
        N = self.shape[1]
        return self._rows.narrow(0, range(len(self))[operator.index(expert)] * padded(N), N)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stack":
        return Stack(copy.deepcopy(self._rows, memo), *self.shape[:2])

    def __reduce__(self) -> tuple[Any, ...]:
        return stack, ([self[expert] for expert in range(len(self))],)

    def __repr__(self) -> str:
        weights = Spec(tuple(self.shape), self.dtype)
        return f"Stack({self.format}, {weights}, {self.nbytes} bytes on {self.device})"


def padded(N: int) -> int:
    """The rows that an expert takes in a stack: N, rounded up to a row block of 16."""
    return 16 * cdiv(N, 16)


def stack(experts: Iterable[Prepared]) -> Stack:
    """Put weights of one shape and kind together. Each keeps its codes and scales."""
    experts = require_alike(experts, 0, "stack")
    return stack_quantized(experts[0], [[expert._quantized()] for expert in experts])


@without_autocast
def stack_quantized(like: Prepared, experts: Sequence[Sequence[QuantizedWeight]]) -> Stack:
    """Stack experts, each given as parts to join along N. `like` gives the format and dtype."""
    heights = {sum(part.N for part in parts) for parts in experts}
    if len(heights) > 1 or not (N := min(heights)):
        raise InputError(f"stack needs experts with one N above 0, got N = {sorted(heights)}")
    if any(part.stored < part.N for parts in experts for part in parts):
        raise InputError("stack cannot hold pruned rows; store these experts in bitmask")
    rows: list[QuantizedWeight] = []
    for parts in experts:
        rows += [*parts, *[slicing.cut_rows(parts[0], 0, 1)] * (-N % 16)]
    return Stack(like._from_edit(slicing.join_rows(rows)), len(experts), N)
