"""Rounds a block of up to 128 columns in turn, moving each one's error onto the later ones.

Rows are independent. A program keeps the whole block of ROWS rows in registers, and one launch
serves all rows of all experts.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.bits import cdiv
from weightpress.kernels.common.launch import launch
from weightpress.kernels.common.rounding import constants, nearest
from weightpress.quant.elements import ElementType

_BLOCK = tl.constexpr(128)


@triton.jit(do_not_specialize=["width", "N"])
def solve_block(
    out_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    coupling_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    previous_ptr: tl.tensor,
    width: tl.tensor,
    N: tl.tensor,
    KIND: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(N, ROWS)
    first = (tl.program_id(0) // tiles).to(tl.int64) * width  # of the expert's columns
    n, k = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS), tl.arange(0, _BLOCK)
    inside = n < N
    offsets = (first + k[None, :]) * N + n[:, None]
    w = tl.load(columns_ptr + offsets, inside[:, None] & (k[None, :] < width), 0.0)

    j = tl.zeros((), tl.int32)
    while j < width:
        at = (first + j) * N + n
        wanted = tl.sum(tl.where(k[None, :] == j, w, 0.0), 1)
        step = tl.load(steps_ptr + at, inside, 0.0)
        scaled = tl.math.div_rn(wanted, step)
        if zeros_ptr is None:
            level = nearest(scaled, KIND, LOW, HIGH)
        else:
            zero = tl.load(zeros_ptr + at, inside, 0.0)
            level = nearest(scaled + zero, KIND, LOW, HIGH) - zero
        level = tl.where((step == 0) | (level == 0), 0.0, level)
        if previous_ptr is not None:
            wanted = tl.load(previous_ptr + at, inside, 0.0)
        change = level * step - wanted
        tl.store(out_ptr + 2 * at - n, level, inside)
        tl.store(out_ptr + 2 * at - n + N, tl.where(change == 0, 0.0, change), inside)
        coupling = tl.load(coupling_ptr + (first + j) * width + k, k < width, 0.0)
        w += change[:, None] * coupling[None, :]
        j += 1


def job(
    element: ElementType,
    columns: torch.Tensor,
    coupling: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor | None,
    previous: torch.Tensor | None,
) -> Job[torch.Tensor]:
    """The job of `calibration.solver.inner_loops.solve_block`. Tensors must be contiguous."""
    experts, width, N = columns.shape

    def solve(config: Config) -> torch.Tensor:
        out = columns.new_empty(experts, width, 2, N)
        args = (out, columns, coupling, steps, zeros, previous, width, N)
        launch(solve_block, experts * cdiv(N, config["ROWS"]), args, **constants(element), **config)
        return out

    def space() -> list[Config]:
        return combinations(ROWS=(4, 8, 16), num_warps=(1, 2))

    problem = Problem(f"calibration.solve.{element.name}", columns.dtype, experts * N, 128)
    return Job(problem, columns.device, {"ROWS": 4, "num_warps": 1}, space, solve, [solve_block])
