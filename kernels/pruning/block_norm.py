"""Kernels of block-norm pruning: score the blocks, select the lowest, and thin those out.

Sizes are compared as *keys*: the bits of a non-negative float, with every NaN just above infinity.
The selection is a radix select, which never sorts and never reads from the device.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate, run_of
from weightpress.kernels.common.launch import cdiv, index_type, launch, power_of_two
from weightpress.kernels.common.numerics import narrow, round_to, widen
from weightpress.kernels.common.scan import starts_of

_RUNS = 8  # to a program of `count_digits`, which ends in atomics that all programs contend for


class Tiling(NamedTuple):
    """An [N, K] matrix cut into blocks, as one kernel argument."""

    N: Any
    K: Any
    per_row: Any
    total: Any


@triton.jit
def _size(x: tl.tensor, SQUARE: tl.constexpr) -> tl.tensor:
    """`abs(x)`, or `x * x` rounded to x's dtype, in the type that sums use."""
    if x.dtype == tl.float64:
        size = x * x if SQUARE else tl.abs(x)
    else:
        wide = widen(x)
        size = round_to(wide * wide, x.dtype) if SQUARE else tl.abs(wide)
    return size


@triton.jit
def _rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return x if tl.float64 == DTYPE else narrow(x, DTYPE)


@triton.jit
def _key(x: tl.tensor, SQUARE: tl.constexpr) -> tl.tensor:
    """The key of `_size(x)`, as int32 or int64."""
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    MAGNITUDE: tl.constexpr = (1 << (WIDTH - 1)) - 1
    INFINITY: tl.constexpr = MAGNITUDE + 1 - (1 << x.dtype.fp_mantissa_width)
    if SQUARE:
        wide = x if WIDTH == 64 else widen(x)
        x = _rounded(wide * wide, x.dtype)
    bits = x.to(tl.core.get_int_dtype(WIDTH, True), bitcast=True)
    return tl.minimum(bits.to(tl.int64 if WIDTH == 64 else tl.int32) & MAGNITUDE, INFINITY + 1)


@triton.jit
def score_blocks(
    data: Matrix,
    scores_ptr: tl.tensor,
    tiling: Tiling,
    H: tl.constexpr,
    W: tl.constexpr,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    # The order of the additions decides the bits, so each block has one lane to itself.
    DTYPE: tl.constexpr = scores_ptr.dtype.element_ty
    SUM: tl.constexpr = tl.float64 if tl.float64 == DTYPE else tl.float32
    UNROLL: tl.constexpr = min(W & -W, 4)
    block = run_of(tl.program_id(0), BLOCKS, INDEX)
    inside = block < tiling.total
    down, across = locate(block, tiling.per_row)
    top, left = down * H, across * W
    height, width = tl.minimum(tiling.N - top, H), tl.minimum(tiling.K - left, W)
    total = tl.zeros((BLOCKS,), SUM)
    slot = tl.zeros((), INDEX)
    while slot < H * W:
        for step in tl.static_range(UNROLL):
            i, j = slot // W, slot % W + step
            x = tl.load(entry(data, top + i, left + j), inside & (i < height) & (j < width), 0.0)
            total += _size(x, SQUARE)
        slot += UNROLL
    count = (height * width).to(SUM)
    mean = total / count if tl.float64 == SUM else tl.math.div_rn(total, count)
    tl.store(scores_ptr + block, _rounded(mean, DTYPE), inside)


@triton.jit
def _score_keys(
    scores: Matrix,
    run: tl.tensor,
    total: tl.tensor,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The numbers and keys of a run of blocks."""
    block = run.to(INDEX) * RUN + tl.arange(0, RUN)
    if scores.K is None:
        pointers = scores.ptr + block
    else:
        row, k = locate(block, scores.K)
        pointers = entry(scores, row, k)
    return block, _key(tl.load(pointers, block < total, 0.0), SQUARE)


# The select finds the highest key to prune, a digit at a time from the top. Each pass has a row of
# int64: the digits found so far, how many keys lie below them, and a count for each next digit.


@triton.jit(do_not_specialize=["shift"])
def count_digits(
    scores: Matrix,
    total: tl.tensor,
    pass_ptr: tl.tensor,
    shift: tl.tensor,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    DIGIT: tl.constexpr,
) -> None:
    BINS: tl.constexpr = 1 << DIGIT
    prefix = tl.load(pass_ptr)
    counts = tl.zeros((BINS,), tl.int32)
    run = tl.program_id(0).to(INDEX) * RUNS
    end = tl.minimum(run + RUNS, tl.cdiv(total, RUN))
    while run < end:
        block, key = _score_keys(scores, run, total, SQUARE, INDEX, RUN)
        key >>= shift
        running = (block < total) & (key >> DIGIT == prefix.to(key.dtype))
        counts += tl.histogram((key & (BINS - 1)).to(tl.int32), BINS, running)
        run += 1
    tl.atomic_add(pass_ptr + 2 + tl.arange(0, BINS), counts.to(tl.int64), counts > 0, "relaxed")


@triton.jit(do_not_specialize=["count"])
def pick_digit(
    pass_ptr: tl.tensor, next_ptr: tl.tensor, count: tl.tensor, DIGIT: tl.constexpr
) -> None:
    counts = tl.load(pass_ptr + 2 + tl.arange(0, 1 << DIGIT))
    below = tl.load(pass_ptr + 1)
    too_low = below + tl.cumsum(counts, 0) < count
    tl.store(next_ptr, (tl.load(pass_ptr) << DIGIT) + tl.sum(too_low.to(tl.int32), 0))
    tl.store(next_ptr + 1, below + tl.sum(tl.where(too_low, counts, 0), 0))


@triton.jit
def count_ties(
    scores: Matrix,
    total: tl.tensor,
    found_ptr: tl.tensor,
    ties_ptr: tl.tensor,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    block, key = _score_keys(scores, tl.program_id(0), total, SQUARE, INDEX, RUN)
    tied = (block < total) & (key == tl.load(found_ptr).to(key.dtype))
    tl.store(ties_ptr + tl.program_id(0), tl.sum(tied.to(tl.int32), 0))


@triton.jit(do_not_specialize=["count"])
def spare_blocks(
    scores: Matrix,
    total: tl.tensor,
    found_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    spared_ptr: tl.tensor,
    count: tl.tensor,
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    block, key = _score_keys(scores, tl.program_id(0), total, SQUARE, INDEX, RUN)
    limit = tl.load(found_ptr).to(key.dtype)
    # How many of this run's ties are pruned. Only in one run is that neither all nor none.
    quota = count - tl.load(found_ptr + 1) - tl.load(starts_ptr + tl.program_id(0))
    beyond = count - tl.load(found_ptr + 1) - tl.load(starts_ptr + tl.program_id(0) + 1)
    if (quota > 0) & (beyond < 0):
        tied = key == limit
        spared = (key > limit) | (tied & (tl.cumsum(tied.to(tl.int32), 0) > quota.to(tl.int32)))
    else:
        spared = key > limit - (quota <= 0).to(key.dtype)
    tl.store(spared_ptr + block, spared.to(tl.int8), block < total)


@triton.jit
def _slots(
    tiling: Tiling,
    first: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For SLOTS slots from `first` on in each block: block, row, column, and if it has data."""
    lane = tl.arange(0, BLOCKS * SLOTS)
    block = tl.program_id(0).to(first.dtype) * BLOCKS + lane // SLOTS
    slot = first + lane % SLOTS
    down, across = locate(block, tiling.per_row)
    row, k = down * H + slot // W, across * W + slot % W
    real = (block < tiling.total) & (slot < H * W) & (row < tiling.N) & (k < tiling.K)
    return block, row, k, real


@triton.jit
def _slot_keys(
    data: Matrix,
    tiling: Tiling,
    first: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    SQUARE: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """[BLOCKS, SLOTS]. A slot without data counts as NaN."""
    _, row, k, real = _slots(tiling, first, H, W, BLOCKS, SLOTS)
    key = _key(tl.load(entry(data, row, k), real, 0.0), SQUARE)
    DTYPE: tl.constexpr = data.ptr.dtype.element_ty
    NAN: tl.constexpr = (1 << (DTYPE.primitive_bitwidth - 1)) - (1 << DTYPE.fp_mantissa_width) + 1
    return tl.reshape(tl.where(real, key, NAN), BLOCKS, SLOTS)


@triton.jit(do_not_specialize=["zeros"])
def thin_blocks(
    data: Matrix,
    spared_ptr: tl.tensor,  # None if every block is thinned
    mask_ptr: tl.tensor,
    tiling: Tiling,
    zeros: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    WIPE: tl.constexpr,  # zeros is H * W, so the data does not matter
    SQUARE: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    start = tl.zeros((), INDEX)
    if not WIPE:
        # Each block's highest key to prune, a bit at a time. Its first SLOTS keys stay in
        # registers; a larger block reads the rest again for each bit.
        head = _slot_keys(data, tiling, start, H, W, SQUARE, BLOCKS, SLOTS)
        limit = tl.zeros((BLOCKS,), head.dtype)
        quota = tl.zeros((BLOCKS,), INDEX) + zeros  # of the keys that equal the limit
        bit = tl.full((), 1 << (data.ptr.dtype.element_ty.primitive_bitwidth - 2), head.dtype)
        while bit > 0:
            trial = limit | bit
            below = tl.sum((head < trial[:, None]).to(INDEX), 1)
            if H * W > SLOTS:
                rest = start + SLOTS
                while rest < H * W:
                    tail = _slot_keys(data, tiling, rest, H, W, SQUARE, BLOCKS, SLOTS)
                    below += tl.sum((tail < trial[:, None]).to(INDEX), 1)
                    rest += SLOTS
            limit = tl.where(below < zeros, trial, limit)
            quota = tl.where(below < zeros, zeros - below, quota)
            bit >>= 1
    while start < H * W:
        block, row, k, real = _slots(tiling, start, H, W, BLOCKS, SLOTS)
        if WIPE:
            keep = tl.zeros((BLOCKS * SLOTS,), tl.int8)
        else:
            if H * W > SLOTS:
                key = _slot_keys(data, tiling, start, H, W, SQUARE, BLOCKS, SLOTS)
            else:
                key = head
            tied = (key == limit[:, None]).to(INDEX)
            late = (tied != 0) & (tl.cumsum(tied, 1) > quota[:, None])
            keep = tl.reshape(((key > limit[:, None]) | late).to(tl.int8), BLOCKS * SLOTS)
            quota -= tl.sum(tied, 1)
        if spared_ptr is not None:
            keep |= tl.load(spared_ptr + block, real, 0)
        tl.store(mask_ptr + row * tiling.K + k, keep, real)
        start += SLOTS


def _spare(scores: torch.Tensor, count: int, square: bool, config: Config) -> torch.Tensor:
    """int8, shaped like `scores`: 0 for the `count` lowest, ties to the lower index."""
    total, digit = scores.numel(), config["DIGIT"]
    matrix = as_matrix(scores).flat() if scores.is_contiguous() else as_matrix(scores)
    runs = cdiv(total, config["RUN"])
    options = {"SQUARE": square, "INDEX": index_type(total, [scores]), "RUN": config["RUN"]}
    options["num_warps"] = config["num_warps"]

    shifts = range(0, 8 * scores.element_size() - 1, digit)[::-1]
    passes = scores.new_zeros((len(shifts) + 1, 2 + (1 << digit)), dtype=torch.int64).unbind()
    for i, shift in enumerate(shifts):
        args = (matrix, total, passes[i], shift)
        launch(count_digits, cdiv(runs, _RUNS), args, RUNS=_RUNS, DIGIT=digit, **options)
        launch(pick_digit, 1, (passes[i], passes[i + 1], count), DIGIT=digit, num_warps=1)

    ties = scores.new_empty(runs, dtype=torch.int32)
    launch(count_ties, runs, (matrix, total, passes[-1], ties), **options)
    spared = scores.new_empty(scores.shape, dtype=torch.int8)
    launch(
        spare_blocks, runs, (matrix, total, passes[-1], starts_of(ties), spared, count), **options
    )
    return spared


def _space() -> list[Config]:
    return [
        config
        for config in combinations(RUN=(512, 1024, 2048), DIGIT=(5, 8), num_warps=(4, 8))
        if 4 <= config["RUN"] // (32 * config["num_warps"]) <= 8
    ]


def masker(
    data: torch.Tensor, block: tuple[int, int], count: int, zeros: int, square: bool
) -> Job[torch.Tensor]:
    """The job that masks `zeros` elements in each of the `count` lowest blocks. Neither is 0."""
    (N, K), (h, w) = data.shape, block
    grid = (cdiv(N, h), cdiv(K, w))
    tiling = Tiling(N, K, grid[1], grid[0] * grid[1])
    index = index_type(tiling.total * power_of_two(h * w), [data])

    def run(config: Config) -> torch.Tensor:
        if h * w == 1:  # an element is its own score, and a block's fate is the mask
            return _spare(data, count, square, config)
        options = {"H": h, "W": w, "SQUARE": square, "INDEX": index}
        options["num_warps"] = config["num_warps"]
        spared = None
        if count < tiling.total:
            scores, blocks = data.new_empty(grid), config["RUN"] // 4
            args = (as_matrix(data), scores, tiling)
            launch(score_blocks, cdiv(tiling.total, blocks), args, BLOCKS=blocks, **options)
            spared = _spare(scores, count, False, config)
        mask = data.new_empty((N, K), dtype=torch.int8)
        slots = min(power_of_two(h * w), config["RUN"])
        blocks = config["RUN"] // slots
        launch(
            thin_blocks,
            cdiv(tiling.total, blocks),
            (as_matrix(data), spared, mask, tiling, zeros),
            WIPE=zeros == h * w,
            BLOCKS=blocks,
            SLOTS=slots,
            **options,
        )
        return mask

    steps = ("" if count < tiling.total else ".all") + ("" if zeros < h * w else ".wipe")
    problem = Problem(f"block_norm.l{1 + square}.{h}x{w}{steps}", data.dtype, N, K)
    rule = {"RUN": 1024, "DIGIT": 8, "num_warps": 4}
    sources = [score_blocks, count_digits, pick_digit, count_ties, spare_blocks, thin_blocks]
    return Job(problem, data.device, rule, _space, run, sources)
