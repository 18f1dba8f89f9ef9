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

    It holds nothing until `limit` gives it room. What does not fit is computed every time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._keys: list[object] = []
        self._products: list[torch.Tensor] = []  # those beyond `_keys` are memory to use again
        self._room, self._at, self._recording = 0, 0, False
        self._unsolved: set[int] = set()

    def limit(self, room: int) -> Self:
        """Let an empty tape hold at most `room` bytes."""
        self._room = room
        if sum(product.nbytes for product in self._products) > room:
            self._products = []
        return self

    def erase(self) -> None:
        """Forget the products. Their memory serves the next block, which saves page faults."""
        self._keys = []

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
        at, self._at = self._at, self._at + 1
        if at < len(self._keys) and self._keys[at] == key:
            return self._products[at].clone()  # the block may write to it
        del self._keys[at:]  # this run takes another path
        result = func(*args, **kwargs)
        if self._recording and at == len(self._keys) and self._keep(at, result):
            self._keys.append(key)
        return result

    def _keep(self, at: int, result: torch.Tensor) -> bool:
        def kind(x: torch.Tensor) -> object:
            return x.shape, x.stride(), x.dtype, x.device, x.is_inference()

        if at < len(self._products) and kind(self._products[at]) == kind(result):
            self._products[at].copy_(result)
            return True
        del self._products[at:]
        if fits := sum(x.nbytes for x in (*self._products, result)) <= self._room:
            self._products.append(result.clone())
        return fits
