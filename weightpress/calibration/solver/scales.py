"""Searches each group's scale and zero point, among those that the format can store."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightpress.backends import Backend
from weightpress.calibration.solver.inner_loops import score_scales
from weightpress.quant.elements import E2M1, FP8, NF4, IntegerType, scale_values
from weightpress.quant.scheme import QParams, Scheme

_CANDIDATES = 17
# The least scale tried, as a share of the one that just holds the group. Narrow codes clip more.
_LEAST = {2: 0.3, 3: 0.45, 4: 0.6, 5: 0.75, 6: 0.85, 7: 0.9, 8: 0.92}
# Uneven levels may fit a group better under a larger scale.
_SPANS = {E2M1: (0.8, 1.8), NF4: (0.7, 1.18), FP8: (1.0, 1.9)}


class Grid(NamedTuple):
    """The values that the weights [experts, N, K] may take. Tables are [experts, groups, N]."""

    scheme: Scheme
    run: int  # the columns in a group
    scales: torch.Tensor  # as stored
    zeros: torch.Tensor | None  # in fp32
    global_scale: torch.Tensor | None  # [experts, 1, N]

    def steps(self, scales: torch.Tensor | None = None) -> torch.Tensor:
        """What stored `scales` stand for, by default the grid's own."""
        scales = self.scales if scales is None else scales
        return _to_steps(self.scheme, scales, self.global_scale)

    def store(self, steps: torch.Tensor) -> torch.Tensor:
        return _to_stored(self.scheme, steps, self.scales.dtype, self.global_scale)


def _to_steps(scheme: Scheme, scales: torch.Tensor, divisor: torch.Tensor | None) -> torch.Tensor:
    steps = scale_values(scales, scheme.byte_scales)
    return steps if divisor is None else steps / divisor


def _to_stored(
    scheme: Scheme, steps: torch.Tensor, dtype: torch.dtype, divisor: torch.Tensor | None
) -> torch.Tensor:
    """The nearest stored scales. They may be 0 or infinite."""
    if scheme.byte_scales == "e8m0":
        return (steps.log2().round() + 127).nan_to_num().clamp(0, 254).to(torch.uint8)
    if divisor is not None:
        return FP8.to_codes(steps * divisor).view(torch.uint8)
    return steps.to(dtype)


def is_usable(steps: torch.Tensor) -> torch.Tensor:
    return (steps > 1e-37) & steps.isfinite()


def _candidates(scheme: Scheme, weight: torch.Tensor) -> QParams:
    """Tables with a leading axis of candidates. The first is that of rounding to nearest."""
    nearest, element = scheme.choose_qparams(weight), scheme.element
    lo, hi = (table.float() for table in scheme.granularity.min_max(weight))
    lo, hi = lo.clamp(max=0), hi.clamp(min=0)
    if scheme.symmetric:
        holding = torch.maximum(hi / element.max, lo / element.min)
    else:
        holding = (hi - lo) / (element.max - element.min)
    if scheme.byte_scales == "e8m0":
        factors = holding.new_tensor([0.5, 1, 2])
    else:
        span = (_LEAST[element.bits], 1.0) if isinstance(element, IntegerType) else _SPANS[element]
        factors = torch.linspace(*span, _CANDIDATES, device=holding.device, dtype=holding.dtype)

    divisor = nearest.global_scale
    scales = _to_stored(scheme, holding * factors[:, None, None], nearest.scales.dtype, divisor)
    usable = is_usable(steps := _to_steps(scheme, scales, divisor))
    scales = torch.cat([nearest.scales[None], scales.where(usable, nearest.scales)])
    if nearest.zeros is None:
        return nearest._replace(scales=scales)
    centred = element.to_codes(((element.min + element.max - (lo + hi) / steps) / 2).nan_to_num())
    zeros = torch.cat([nearest.zeros[None], centred.where(usable, nearest.zeros)])
    return nearest._replace(scales=scales, zeros=zeros)


def search(
    schemes: Sequence[Scheme],
    weights: Sequence[torch.Tensor],
    columns: torch.Tensor,
    importance: torch.Tensor,
    backend: Backend,
) -> Grid:
    """The grid of `weights`, whose rows in turn are those of `columns` [experts, K, N].

    Each weight has its own scheme, and those differ at most in a global scale.
    """
    (experts, K, N), scheme = columns.shape, schemes[0]
    granularity, found = scheme.granularity, list(map(_candidates, schemes, weights))
    run = granularity.group_size(K) or K

    def spread(tables: Sequence[torch.Tensor]) -> torch.Tensor:
        """From each weight's [candidates, *table shape] to [candidates, experts, groups, N]."""
        per_row = [
            torch.stack([granularity.per_row(table, weight.shape) for table in candidates])
            for candidates, weight in zip(tables, weights, strict=True)
        ]
        return torch.cat(per_row, 1).view(len(tables[0]), experts, N, -1).mT

    scales, zeros, divisor = spread([q.scales for q in found]), None, None
    if not scheme.symmetric:
        zeros = spread([q.zeros for q in found if q.zeros is not None]).float()
    if divisors := [q.global_scale.expand(q.weight.shape[0]) for q in found if q.global_scale]:
        divisor = torch.cat(divisors).view(experts, 1, N)
    steps = _to_steps(scheme, scales, divisor)
    errors = score_scales(scheme.element, columns, importance, steps, zeros, run, backend)

    parts = errors.mT.flatten(1, 2).split_with_sizes([len(weight) for weight in weights], 1)
    best = [
        torch.stack([granularity.total(e, weight.shape) for e in part]).nan_to_num(torch.inf)
        for part, weight in zip(parts, weights, strict=True)
    ]
    index = spread([totals.argmin(0, keepdim=True) for totals in best])
    zeros = None if zeros is None else zeros.gather(0, index)[0]
    return Grid(scheme, run, scales.gather(0, index)[0], zeros, divisor)
