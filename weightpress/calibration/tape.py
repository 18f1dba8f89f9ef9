"""Keeps the large products of a run through a block, so that the next run need not repeat them.

A block runs once for each of its layers' inputs, every time from its start, and once more when all
are solved. Only pure functions are skipped, so whatever else the block does still happens.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = (functional.linear, functional.scaled_dot_product_attention, torch.addmm)


class Tape(TorchFunctionMode):
    """Within it, one batch's run takes the products that an earlier run has kept.

    It holds at most `room` bytes. What does not fit is computed every time.
    """

    def __init__(self, room: int = 0) -> None:
        super().__init__()
        self._kept: list[tuple[object, torch.Tensor, int]] = []
        self._room, self._at, self._recording = room, 0, False
        self._unsolved: set[int] = set()

    def rewind(self, unsolved: Iterable[torch.Tensor] | None) -> Self:
        """The run adds to the tape until it touches one of `unsolved`. With None, it only reads."""
        self._at, self._recording = 0, unsolved is not None
        self._unsolved = set(map(id, unsolved or ()))
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._recording and self._unsolved:
            for given in (*args, *kwargs.values()):
                parts = given if isinstance(given, list | tuple) else (given,)
                self._recording &= self._unsolved.isdisjoint(map(id, parts))
        if func not in _PRODUCTS or "out" in kwargs:
            return func(*args, **kwargs)
        key = func, [x.shape for x in args if isinstance(x, torch.Tensor)]
        self._at += 1
        if self._at <= len(self._kept):
            expected, kept, version = self._kept[self._at - 1]
            if expected == key and kept._version == version:
                return kept.clone()  # the block may write to it
            del self._kept[self._at - 1 :]  # this run takes another path, or the last one wrote
        result = func(*args, **kwargs)
        fits = self._at == len(self._kept) + 1 and result.nbytes <= self._room
        if self._recording and fits and not result.is_inference():
            self._kept.append((key, result, result._version))
            self._room -= result.nbytes
        return result
