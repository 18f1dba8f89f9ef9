"""Searches the scales of groups [groups, weights], by the steps of `formats/gguf/search.py`."""

import triton
import triton.language as tl

from weightpress.kernels.codecs.extremes import absmax_bits, from_bits
from weightpress.kernels.common.addressing import repeat
from weightpress.kernels.common.numerics import nearest_integer, widen
from weightpress.kernels.common.rounding import nearest, table_index
from weightpress.quant.elements import IQ4

_IQ4_LEVELS = tl.constexpr(IQ4.levels)


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    """Adds neighbours in pairs, so that no layout changes the order."""
    for _ in tl.static_range(5):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2), 2)
    return x


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 2.0**-100, 0.0, tl.math.div_rn(1.0, x))


@triton.jit
def _extreme(x: tl.tensor) -> tl.tensor:
    low, high = tl.min(x, 1, keep_dims=True), tl.max(x, 1, keep_dims=True)
    found = tl.where(high > -low, high, low)
    return tl.where(found == 0, 0.0, found)


@triton.jit
def _nearest(scaled: tl.tensor, T: tl.constexpr) -> tl.tensor:
    LOW: tl.constexpr = 0.0 if T.M else -(2.0 ** (T.BITS - 1))
    if T.IQ4:
        level = nearest(scaled, "iq4", -127.0, 113.0)
    else:
        level = nearest(scaled, "int", LOW, LOW + 2.0**T.BITS - 1)
    return level


@triton.jit
def _fit_steps(
    u: tl.tensor, w: tl.tensor, tried_ptr: tl.tensor, TRIES: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    best = tl.zeros((u.shape[0], 1), tl.float32)
    gain, wu = best, w * u
    for i in range(TRIES):
        q = _nearest(u * tl.load(tried_ptr + i), T)
        uq = _sum(wu * q)
        step = tl.math.div_rn(uq, _sum(w * q * q))
        better = step * uq > gain
        best, gain = tl.where(better, step, best), tl.where(better, step * uq, gain)
    return best


@triton.jit
def _round_with(
    u: tl.tensor, low: tl.tensor, high: tl.tensor, top: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    return _nearest((u - low) * tl.math.div_rn(top, tl.maximum(high - low, 2.0**-20)), T)


@triton.jit
def _error(difference: tl.tensor, w: tl.tensor) -> tl.tensor:
    return _sum(w * difference * difference)


@triton.jit
def _fit_lines(
    u: tl.tensor, w: tl.tensor, tried_ptr: tl.tensor, TRIES: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    low, high = tl.min(u, 1, keep_dims=True), tl.max(u, 1, keep_dims=True)
    low = tl.where(low >= 0 if T.FACTOR_BITS else low == 0, 0.0, low)
    wu, total = w * u, _sum(w)
    mean = _sum(wu)
    TOP: tl.constexpr = 2.0**T.BITS - 1
    best = tl.math.div_rn(tl.abs(high - low), TOP)
    least = _error(_round_with(u, low, high, TOP, T) * best + low - u, w)
    for i in range(TRIES):
        q = _round_with(u, low, high, tl.load(tried_ptr + i), T)
        sq, uq, qq = _sum(w * q), _sum(wu * q), _sum(w * q * q)
        determinant = total * qq - sq * sq
        step = tl.math.div_rn(total * uq - mean * sq, determinant)
        offset = tl.math.div_rn(qq * mean - sq * uq, determinant)
        if T.FACTOR_BITS > 0:
            step = tl.where(offset <= 0, step, tl.math.div_rn(uq, qq))
            offset = tl.where(offset <= 0, offset, 0.0)
        error = _error(q * step + offset - u, w)
        better = (error < least) & (step > 0)
        best, low = tl.where(better, step, best), tl.where(better, offset, low)
        least = tl.where(better, error, least)
    return best, low


@triton.jit
def _unit(largest: tl.tensor, factor: tl.tensor) -> tl.tensor:
    d = tl.math.div_rn(largest, factor).to(tl.float16)
    short = tl.abs(d.to(tl.float32)) * (tl.abs(factor) * 1.02) < tl.abs(largest)
    bits = d.to(tl.int16, bitcast=True) + short.to(tl.int16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _by_block(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """From [groups, 1] to [blocks, groups of a block]."""
    return tl.reshape(x, x.shape[0] * T.GROUP // T.SIZE, T.SIZE // T.GROUP)


@triton.jit
def _by_group(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """From [blocks, 1] to [groups, 1]."""
    return repeat(tl.reshape(x, x.shape[0]), T.SIZE // T.GROUP)[:, None]


@triton.jit
def _factors(wanted: tl.tensor, stretch: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """For each group, its block's unit, and the factors below and above its fit."""
    LEAST: tl.constexpr = 0 if T.M else -(1 << T.FACTOR_BITS - 1)
    MOST: tl.constexpr = LEAST + (1 << T.FACTOR_BITS) - 1
    unit = _by_group(_unit(_extreme(_by_block(wanted, T)), stretch * (LEAST if LEAST else MOST)), T)
    below = tl.floor(tl.minimum(tl.maximum(wanted * _reciprocal(unit), LEAST), MOST))
    return unit, below, tl.minimum(below + 1, MOST)


@triton.jit
def _two_levels(
    x: tl.tensor,
    w: tl.tensor,
    inverse: tl.tensor,
    step: tl.tensor,
    offset: tl.tensor,
    stretches_ptr: tl.tensor,
    STRETCHES: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Each group's d, m, a and b, in fp32."""
    best_d, best_m, best_a, best_b, best = step, step, step, step, step
    for t in range(STRETCHES):
        stretch = tl.load(stretches_ptr + t)
        d, below_a, above_a = _factors(step, stretch, T)
        m, below_b, above_b = _factors(offset * -1.0, stretch, T)
        a, b, least = step, step, step
        for i in range(0, 4, 1 if T.M else 2):
            next_a, next_b = (
                tl.where(i < 2, below_a, above_a),
                tl.where(i % 2 == 0, below_b, above_b),
            )
            stored, rest = d * next_a, x + m * next_b
            error = _error((_nearest(rest * _reciprocal(stored), T) * stored - rest) * inverse, w)
            wins = (error < least) | (i == 0)
            a, b = tl.where(wins, next_a, a), tl.where(wins, next_b, b)
            least = tl.where(wins, error, least)
        total = _by_group(_sum(_by_block(least, T)), T)
        wins = (total < best) | (t == 0)
        best_d, best_m = tl.where(wins, d, best_d), tl.where(wins, m, best_m)
        best_a, best_b = tl.where(wins, a, best_a), tl.where(wins, b, best_b)
        best = tl.where(wins, total, best)
    return best_d, best_m, best_a, best_b


@triton.jit
def _first_of_block(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[blocks] in fp16, from what all groups of a block have alike."""
    bits = tl.max(_by_block(x.to(tl.int32, bitcast=True), T), 1)
    return bits.to(tl.float32, bitcast=True).to(tl.float16)


@triton.jit
def quantize(
    weights: tl.tensor,
    importance: tl.tensor,
    tried_ptr: tl.tensor,
    TRIES: tl.constexpr,
    STRETCHES: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """The unsigned codes, each block's d and m, and each group's a and b.

    Those that the type lacks mean nothing.
    """
    x, bits = widen(weights), absmax_bits((weights,))[:, None]
    largest = _by_group(from_bits(tl.max(_by_block(bits, T), 1, keep_dims=True), weights.dtype), T)
    extreme = from_bits(bits, weights.dtype) if T.M else _extreme(x)
    u = x * _reciprocal(extreme)
    w = tl.abs(u) + _sum(tl.abs(u)) * (4 / T.GROUP) + 2.0**-10 if importance is None else importance
    if T.M == 0:
        step = _fit_steps(u, w, tried_ptr, TRIES, T) * extreme
        offset = tl.zeros_like(step)
    else:
        step, offset = _fit_lines(u, w, tried_ptr, TRIES, T)
        step, offset = step * extreme, offset * extreme

    if T.FACTOR_BITS == 0:
        d, m, a, b = (
            _unit(step, tl.full((), 1, tl.float32)),
            offset.to(tl.float16).to(tl.float32),
            step,
            step,
        )
        step, offset = d, m
    else:
        d, m, a, b = _two_levels(
            x, w, _reciprocal(largest), step, offset, tried_ptr + TRIES, STRETCHES, T
        )
        step, offset = d * a, m * b * -1.0
    scaled = (x - offset) * _reciprocal(step)
    if T.IQ4:
        codes = table_index(scaled, _IQ4_LEVELS)
    else:
        codes = nearest_integer(_nearest(scaled, T)) + (0 if T.M else 1 << T.BITS - 1)
    d = tl.where(largest < float("inf"), d, float("inf"))
    return (
        codes,
        _first_of_block(d, T),
        _first_of_block(m, T),
        nearest_integer(a),
        nearest_integer(b),
    )
