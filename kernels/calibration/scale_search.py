"""Scores candidate scales by the weighted squared error that each leaves in its group.

A thread owns one row's group under one candidate, and adds its columns up in order, as the
reference does. So the sums have the same bits under every configuration.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.bits import cdiv
from weightpress.kernels.common.launch import launch
from weightpress.kernels.common.rounding import constants, nearest
from weightpress.quant.elements import ElementType


@triton.jit(do_not_specialize=["candidates", "experts", "groups", "run", "K"])
def score_scales(
    errors_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    importance_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    candidates: tl.tensor,
    experts: tl.tensor,
    groups: tl.tensor,
    run: tl.tensor,  # the columns in a group
    K: tl.tensor,
    N: tl.tensor,
    KIND: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # Candidates vary fastest, so that the programs which read the same weights run together.
    program = tl.program_id(0).to(tl.int64)
    candidate, tile, tiles = program % candidates, program // candidates, tl.cdiv(N, ROWS)
    n = tile % tiles * ROWS + tl.arange(0, ROWS)
    group, expert = tile // tiles % groups, tile // tiles // groups
    inside, entry = n < N, ((candidate * experts + expert) * groups + group) * N + n
    step = tl.load(steps_ptr + entry, inside, 1.0)
    inverse = tl.math.div_rn(tl.full((ROWS,), 1.0, tl.float32), step)
    if zeros_ptr is not None:
        zero = tl.load(zeros_ptr + entry, inside, 0.0)

    total = tl.zeros((ROWS,), tl.float32)
    column = expert * K + group * run
    end = tl.minimum(column + run, expert * K + K)
    while column < end:
        scaled = tl.load(columns_ptr + column * N + n, inside, 0.0) * inverse
        if zeros_ptr is not None:
            scaled += zero
        error = (nearest(scaled, KIND, LOW, HIGH) - scaled) * step
        total += error * error * tl.load(importance_ptr + column)
        column += 1
    tl.store(errors_ptr + entry, total, inside)


def job(
    element: ElementType,
    columns: torch.Tensor,
    importance: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor | None,
    run: int,
) -> Job[torch.Tensor]:
    """The job of `calibration.solver.inner_loops.score_scales`. Tensors must be contiguous."""
    (candidates, experts, groups, N), K = steps.shape, columns.shape[1]

    def score(config: Config) -> torch.Tensor:
        errors = torch.empty_like(steps)
        programs = candidates * experts * groups * cdiv(N, config["ROWS"])
        args = (errors, columns, importance, steps, zeros, candidates, experts, groups, run, K, N)
        launch(score_scales, programs, args, **constants(element), **config)
        return errors

    def space() -> list[Config]:
        return combinations(ROWS=(256, 512, 1024), num_warps=(2, 4, 8))

    problem = Problem(f"calibration.search.{element.name}", steps.dtype, experts * N, K)
    default = {"ROWS": 512, "num_warps": 4}
    return Job(problem, steps.device, default, space, score, [score_scales])
