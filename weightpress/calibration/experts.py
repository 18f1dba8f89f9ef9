"""The inputs of each of a block's fused experts: its own tokens, by their routing weights."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from weightpress.calibration.probe import Pair
from weightpress.calibration.settings import Call
from weightpress.calibration.solver.layer import scheme_of
from weightpress.calibration.statistics import token_weights
from weightpress.formats.base import Format
from weightpress.planning.modules import expert_projections, is_batched_experts

_BATCH_BYTES = 1 << 28  # of the weights and Hessians of the experts that are solved together


class Routing:
    """Gathers what a module of experts is called with. `down` is their [experts, N, K]."""

    def __init__(self, module: Any, down: torch.Tensor, seen: list[tuple[Pair, Call]]) -> None:
        count, none = len(down), down.new_zeros(0, 1)
        self._module, parts = module, [_routed(module, count, *item) for item in seen]
        parts = parts or [(down.new_zeros(0, down.shape[1]), none.long(), none)]
        self._x, ids, weights = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        ids = ids.where((weights != 0) & (ids >= 0) & (ids < count), count)
        order, sizes = (
            ids.flatten().argsort(stable=True),
            ids.flatten().bincount(minlength=count + 1),
        )
        self.tokens = sizes[:count]
        self._rows = (order // ids.shape[1]).split_with_sizes(sizes.tolist())
        self._weights = weights.flatten()[order].float().split_with_sizes(sizes.tolist())

    def statistics(self, experts: range, first: torch.Tensor | None) -> tuple[torch.Tensor, float]:
        """The experts' Hessians, and the largest magnitude in their inputs.

        These are of the first projection; or of the second, given the `first` [experts, N, K].
        """
        found, module, largest = [], self._module, self._x.new_zeros(())
        bias = module._parameters.get(f"{expert_projections(module)[0]}_bias")
        for expert in experts:
            x = self._x[self._rows[expert]]
            if first is not None:
                x = torch.nn.functional.linear(
                    x, first[expert], None if bias is None else bias[expert]
                )
                x = _activate(module, x)
            largest = largest.maximum(x.abs().max()) if len(x) else largest
            x = x.float() * token_weights(x.float()) * self._weights[expert][:, None]
            found.append(x.T @ x)
        return torch.stack(found), float(largest)


def _routed(
    module: Any, count: int, pair: Pair, call: Call
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A call's tokens, and for each its experts' ids and weights."""
    x, *routing = (*call.args, *call.kwargs.values())
    if is_batched_experts(module):  # each expert gets every token, and zeros if it is not chosen
        parts = [pair.real(part) for part in x.reshape(count, -1, x.shape[-1])]
        ids = torch.arange(count, device=x.device).repeat_interleave(len(parts[0]))[:, None]
        chosen = (x := torch.cat(parts)).any(1)
        return x[chosen], ids[chosen], torch.ones_like(x[chosen, :1])
    ids, weights = sorted(routing, key=torch.is_floating_point)
    return pair.real(x), pair.real(ids), pair.real(weights)


def _activate(module: Any, x: torch.Tensor) -> Any:
    if is_batched_experts(module):
        gate, up = x.chunk(2, -1)
        x = up * module.act_fn(gate)
    else:
        x = module._apply_gate(x) if module.has_gate else module.act_fn(x)
    return x


def share_scales(format: Format, N: int, K: int) -> bool:
    """Whether a scale spans two experts, in one tensor that holds all of theirs."""
    if (scheme := scheme_of(format)) is None:
        return False
    one, two = (math.prod(scheme.granularity.table_shape((rows, K))) for rows in (N, 2 * N))
    return two != 2 * one or bool(N % (scheme.granularity.rows or 1))


def batches(count: int, N: int, K: int, ranks: int) -> Iterator[range]:
    size = max(min(_BATCH_BYTES // (4 * K * (N + K)), count // ranks), 1)
    return (range(start, min(start + size, count)) for start in range(0, count, size))
