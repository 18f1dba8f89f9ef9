"""The solver's two inner loops: the references, and the choice between them and the kernels.

Weights are transposed, as fp32 [experts, K, N]. A *step* is a scale in fp32, and a *level* is a
code's value less its zero point, so that a weight becomes `level * step`.
"""

from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.ops import run_exact
from weightpress.quant.elements import ElementType

BLOCK = 128  # the most columns that `solve_block` takes
BLOCK_ON_CPU = 32  # which leaves more of the work to matmuls


def _contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def score_scales(
    element: ElementType,
    columns: torch.Tensor,
    importance: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor | None,
    run: int,
    backend: Backend,
) -> torch.Tensor:
    """The squared error of each group of `run` columns, weighted by `importance` [experts, K].

    `steps`, `zeros` and the result are [candidates, experts, groups, N].
    """
    tensors = columns.contiguous(), importance.contiguous(), steps.contiguous(), _contiguous(zeros)
    reference = partial(_score_scales, element, *tensors, run)
    if backend != "triton":
        return reference()
    from weightpress.kernels.calibration.scale_search import job

    return run_exact(job(element, *tensors, run), reference)


def _score_scales(
    element: ElementType,
    columns: torch.Tensor,
    importance: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor | None,
    run: int,
) -> torch.Tensor:
    totals, inverses = torch.zeros_like(steps), torch.ones_like(steps) / steps
    for offset in range(min(run, columns.shape[1])):  # the same column of every group at once
        w, weights = columns[:, offset::run], importance[:, offset::run, None]
        groups = slice(w.shape[1])  # a short last group has ended
        scaled = w * inverses[:, :, groups]
        if zeros is not None:
            scaled += zeros[:, :, groups]
        error = element.nearest(scaled).sub_(scaled).mul_(steps[:, :, groups])
        totals[:, :, groups] += error.mul_(error).mul_(weights)
    return totals


def solve_block(
    element: ElementType,
    columns: torch.Tensor,
    coupling: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor | None,
    previous: torch.Tensor | None,
    backend: Backend,
) -> torch.Tensor:
    """Round the columns in turn. Returns [experts, columns, 2, N]: the levels, and the changes.

    A column's change is its new weights less `previous`, or else less what it was rounded from.
    Each later column k then gains `change * coupling[:, j, k]`. A step of 0 marks a pruned weight.
    """
    dense = columns.contiguous(), coupling.contiguous(), steps.contiguous()
    optional = _contiguous(zeros), _contiguous(previous)
    reference = partial(_solve_block, element, *dense, *optional)
    if backend != "triton":
        return reference()
    from weightpress.kernels.calibration.column_solve import job

    return run_exact(job(element, *dense, *optional), reference)


def _solve_block(
    element: ElementType,
    columns: torch.Tensor,
    coupling: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor | None,
    previous: torch.Tensor | None,
) -> torch.Tensor:
    w, results, pruned = columns.clone(), [], steps == 0

    def split(table: torch.Tensor | None) -> Iterable[Any]:
        """Into columns [experts, 1, N], all at once: making a view costs as much as using it."""
        return repeat(None) if table is None else table[:, :, None].unbind(1)

    tables = w, steps, zeros, pruned if pruned.any() else None, w if previous is None else previous
    gains, each = coupling[..., None].unbind(1), zip(*map(split, tables), strict=False)
    for j, (column, step, zero, dropped, before) in enumerate(each):
        scaled = column / step
        level = element.nearest(scaled) if zero is None else element.nearest(scaled + zero) - zero
        if dropped is not None:
            level.masked_fill_(dropped, 0)
        change = (level * step).sub_(before)
        w[:, j + 1 :].add_(gains[j][:, j + 1 :] * change)
        results += [level, change]
    both = torch.cat(results, 1).add_(0.0)  # which turns -0.0 into 0.0
    return both.view(len(w), -1, 2, w.shape[2])
