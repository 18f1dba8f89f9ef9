"""Tensor parallelism: one rank's shard of a layer that an engine has fused and split."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.errors import InputError
from weightpress.matmul.operator import call
from weightpress.nn.linear import Linear
from weightpress.prepared import Prepared, cat


def cut_columns(whole: Prepared, start: int, length: int) -> tuple[Prepared, tuple[int, int]]:
    """A shard along K, widened to whole 2:4 groups, and the columns added on each side."""
    unit = 4 if whole._layout.storage == "2:4" else 1
    left, right = start % unit, -(start + length) % unit
    if length == whole.shape[1]:
        return whole, (0, 0)
    return whole.narrow(1, start - left, left + length + right), (left, right)


def _share_perm(parts: Sequence[Prepared]) -> bool:
    """Whether all parts permute their columns alike. If not, joined groups would be tiny."""
    first, *others = (part._parts.get("perm") for part in parts)
    if first is None:
        return all(perm is None for perm in others)
    return all(perm is not None and torch.equal(perm, first) for perm in others)


class JoinedLinear(torch.nn.Module):
    """A fused layer, such as QKV: one launch if its parts can be concatenated, else one for each.

    `margins` are the columns that `cut_columns` added, for which x is padded with zeros.
    """

    def __init__(
        self,
        parts: Sequence[Prepared],
        activations: Sequence[str | None],
        margins: tuple[int, int],
        backend: Backend,
    ) -> None:
        super().__init__()
        if len(parts) > 1 and len(set(activations)) == 1 and _share_perm(parts):
            with contextlib.suppress(InputError):
                parts = [cat(parts)]
        pairs = zip(parts, activations, strict=False)
        layers = (Linear(part, activations=kind, backend=backend) for part, kind in pairs)
        self.parts: Any = torch.nn.ModuleList(layers)
        self.margins = margins

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.margins != (0, 0):
            x = torch.nn.functional.pad(x, self.margins)
        if len(self.parts) > 1:
            y = torch.cat([part(x) for part in self.parts], -1)
            return y if bias is None else y + bias
        part = self.parts[0]
        tensors = [getattr(part, name) for name in part._names]
        return call(x, bias, tensors, part._key, part.activations, part.backend)
