"""Searches a block's scales for the least weighted squared error.

1. Each group maps its extreme, or its range, to each of `multipliers`, rounds, and fits a step and
   any offset to those codes by least squares. The best fit wins, and of equals the first.
2. The block's largest step and offset give `d` and `m`. Each group then tries the factors on either
   side of its fit. This is repeated for each of `stretches`, and the block's best wins.
3. The codes are rounded again, against the scales as they are stored.

A weight's error counts by its column's importance, or else a little more if it is large. The
kernel gives the same bytes, so every sum adds neighbours in pairs. A group is a *column* of `x`.
"""

from itertools import product
from typing import Any

import torch

from weightpress.formats.gguf.blocks import Scales, raised_by
from weightpress.quant.elements import IQ4
from weightpress.quant.gguf_blocks import BlockType, multipliers, stretches

Tensor = torch.Tensor


def _sum(x: Tensor) -> Tensor:
    while len(x) > 1:
        x = x[::2] + x[1::2]
    return x[0]


def _reciprocal(x: Tensor) -> Tensor:
    return (torch.ones_like(x) / x).masked_fill_(x.abs() < 2.0**-100, 0)


def _extreme(x: Tensor, dim: int) -> Tensor:
    """The value of the largest magnitude, or +0.0."""
    low, high = x.amin(dim), x.amax(dim)
    return high.where(high > -low, low) + 0.0


def _nearest(block: BlockType, scaled: Tensor) -> Tensor:
    if block.m is None:
        return block.element.nearest(scaled)
    return scaled.clamp_(0, (1 << block.element.bits) - 1).round_()


def _fit_steps(block: BlockType, u: Tensor, w: Tensor) -> Tensor:
    best, gain, wu = torch.zeros_like(u[0]), torch.zeros_like(u[0]), w * u
    for multiplier in multipliers(block):
        q = _nearest(block, u * multiplier)
        uq = _sum(wu * q)
        step = uq / _sum((w * q).mul_(q))
        better = step * uq > gain
        best, gain = step.where(better, best), (step * uq).where(better, gain)
    return best


def _fit_lines(block: BlockType, u: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """Steps and offsets. Factors are not negative, so with them no offset is above 0."""
    low, high = u.amin(0) + 0.0, u.amax(0)
    low = low.clamp(max=0) if block.factors else low
    wu, total = w * u, _sum(w)
    mean = _sum(wu)

    def round_with(multiplier: float) -> Tensor:
        span = (high - low).clamp_(min=2.0**-20)
        return _nearest(block, (u - low).mul_(torch.full_like(span, multiplier) / span))

    def error_of(q: Tensor, step: Tensor, offset: Tensor) -> Tensor:
        difference = (q * step).add_(offset).sub_(u)
        return _sum((w * difference).mul_(difference))

    top = (1 << block.element.bits) - 1
    best = (high - low).abs() / torch.full_like(low, top)
    least = error_of(round_with(top), best, low)
    for multiplier in multipliers(block):
        q = round_with(multiplier)
        sq, uq, qq = _sum(wq := w * q), _sum(wu * q), _sum(wq * q)
        determinant = total * qq - sq * sq
        step, offset = (total * uq - mean * sq) / determinant, (qq * mean - sq * uq) / determinant
        if block.factors:
            step, offset = step.where(offset <= 0, uq / qq), offset.where(offset <= 0, 0)
        error = error_of(q, step, offset)
        better = (error < least) & (step > 0)
        best, low, least = (
            step.where(better, best),
            offset.where(better, low),
            error.where(better, least),
        )
    return best, low


def _unit(largest: Tensor, factor: Tensor) -> Tensor:
    """`largest / factor` in fp16. A subnormal that falls far short becomes the next one."""
    d = (largest / factor).half()
    short = d.float().abs() * (factor.abs() * 1.02) < largest.abs()
    return (d.view(torch.int16) + short).view(torch.float16)


def _factors(block: BlockType, wanted: Tensor, stretch: float) -> tuple[Tensor, list[Tensor]]:
    """Each block's fp16 unit [blocks, 1], and the factors below and above what each group wants."""
    least = 0 if block.m else -(1 << block.factor_bits - 1)
    most, wanted = least + (1 << block.factor_bits) - 1, wanted.view(-1, block.size // block.group)
    unit = _unit(_extreme(wanted, 1), wanted.new_full((1,), stretch) * (least or most))[:, None]
    below = (wanted * _reciprocal(unit.float())).clamp_(least, most).floor_()
    return unit, [below.to(torch.int8), (below + 1).clamp_(max=most).to(torch.int8)]


def _choices(
    block: BlockType, steps: Tensor, offsets: Tensor | None, stretch: float
) -> list[Scales]:
    """The stored scales near the fit. They differ only in their factors."""
    if not block.factors:
        d = _unit(steps, steps.new_full((1,), stretch))[:, None]
        return [Scales(d, None if offsets is None else offsets.half()[:, None])]
    d, near = _factors(block, steps, stretch)
    if offsets is None:
        return [Scales(d, None, a) for a in near]
    m, others = _factors(block, -offsets, stretch)
    return [Scales(d, m, a, b) for a, b in product(near, others)]


def _scaled(x: Tensor, scales: Scales) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less the offsets, the steps, and their quotient."""
    steps, offsets = scales.steps().flatten(), scales.offsets()
    x = x if offsets is None else x - offsets.flatten()
    return x, steps, x * _reciprocal(steps)


def _better(
    best: tuple[Tensor, Scales] | None, error: Tensor, scales: Scales
) -> tuple[Tensor, Scales]:
    """The lesser errors, with their scales. Errors of groups choose only the factors."""
    if best is None:
        return error, scales
    wins = error < best[0]
    tables: Any = (
        new.where(wins, old) if new is not old and new is not None and old is not None else old
        for new, old in zip(scales, best[1], strict=True)
    )
    return error.where(wins, best[0]), Scales(*tables)


def quantize(block: BlockType, x: Tensor, importance: Tensor | None) -> tuple[Tensor, Scales]:
    """`x` and any `importance` are fp32 [blocks, weights]."""
    largest, groups = x.abs().amax(1, keepdim=True), block.size // block.group
    x, inverse = (
        x.reshape(-1, block.group).T.contiguous(),
        _reciprocal(largest).expand(-1, groups).flatten(),
    )
    extreme = _extreme(x, 0) if block.m is None else x.abs().amax(0)
    u = x * _reciprocal(extreme)
    if importance is None:
        w = u.abs() + _sum(u.abs()) * (4 / block.group) + 2.0**-10
    else:
        w = importance.reshape(-1, block.group).T.contiguous()
    if block.m is None:
        steps, offsets = _fit_steps(block, u, w) * extreme, None
    else:
        steps, offsets = (fit * extreme for fit in _fit_lines(block, u, w))

    best = None
    for stretch in stretches(block, importance is not None):
        own = None
        for choice in _choices(block, steps, offsets, stretch):
            rest, stored, scaled = _scaled(x, choice)
            difference = (_nearest(block, scaled) * stored).sub_(rest).mul_(inverse)
            own = _better(own, _sum((w * difference).mul_(difference)).view(-1, groups), choice)
        assert own is not None
        best = _better(best, _sum(own[0].T)[:, None], own[1])
    assert best is not None
    scales = best[1]._replace(d=best[1].d.masked_fill(~largest.isfinite(), torch.inf))

    scaled = _scaled(x, best[1])[2].nan_to_num_()
    if block.element is IQ4:
        codes = IQ4.to_codes(scaled)
    else:
        codes = _nearest(block, scaled).add_(raised_by(block) * (block.m is None)).to(torch.uint8)
    return codes.T.reshape(-1, block.size), scales
