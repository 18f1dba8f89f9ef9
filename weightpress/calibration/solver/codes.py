"""Chooses codes on a grid: GPTQ's pass over the columns, and then passes that refine the result.

Weights and levels are transposed, as [experts, K, N].
"""

from collections.abc import Iterator

import torch

from weightpress.backends import Backend
from weightpress.calibration.solver.hessian import cholesky
from weightpress.calibration.solver.inner_loops import BLOCK, BLOCK_ON_CPU, solve_block
from weightpress.calibration.solver.scales import Grid, is_usable


def _rows(tensor: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`tensor[e, index[e]]` for each expert e."""
    if len(tensor) == 1:  # three times as fast
        return tensor.index_select(1, index[0])
    return tensor[torch.arange(len(tensor), device=tensor.device)[:, None], index]


def weights_of(levels: torch.Tensor, grid: Grid) -> torch.Tensor:
    return levels * grid.steps().repeat_interleave(grid.run, 1)[:, : levels.shape[1]]


class ColumnSolver:
    """Takes the columns in falling order of `diag H`. Their groups stay, so files need no g_idx.

    `hessians` are damped, and `keep` is false for the weights that must be 0.
    """

    def __init__(
        self,
        columns: torch.Tensor,
        hessians: torch.Tensor,
        keep: torch.Tensor | None,
        backend: Backend,
    ) -> None:
        self._columns, self._hessians, self._keep, self._backend = columns, hessians, keep, backend
        diagonal = hessians.diagonal(dim1=1, dim2=2)
        self._order = diagonal.argsort(dim=1, descending=True, stable=True)
        self._ordered = _rows(_rows(hessians, self._order).mT, self._order)

    def _blocks(self, grid: Grid) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor | None]]:
        """Each block of the ordered columns, with its weights' steps and zero points."""
        all_steps, width = grid.steps(), BLOCK_ON_CPU if self._columns.is_cpu else BLOCK
        for start in range(0, self._order.shape[1], width):
            block = slice(start, start + width)
            groups = self._order[:, block] // grid.run
            steps = _rows(all_steps, groups)
            if self._keep is not None:
                steps *= _rows(self._keep, self._order[:, block])
            yield block, steps, None if grid.zeros is None else _rows(grid.zeros, groups)

    def _restore(self, blocks: list[torch.Tensor]) -> torch.Tensor:
        return _rows(torch.cat(blocks, 1), self._order.argsort(dim=1))

    def solve(self, grid: Grid, refit: bool) -> tuple[Grid, torch.Tensor]:
        """The levels, and the grid that they are on."""
        levels = self.compensate(grid)
        grid = self.refit(levels, grid) if refit else grid
        return grid, self.descend(levels, grid)

    def compensate(self, grid: Grid) -> torch.Tensor:
        """GPTQ: round each column, and let the later ones make up for its error."""
        # With H = R Rᵀ for an upper R, the upper Cholesky factor of H⁻¹ is R⁻¹.
        upper = cholesky(self._ordered.flip(1, 2)).flip(1, 2)
        identity = torch.ones_like(upper[:1, 0]).diag_embed()
        coupling = torch.linalg.solve_triangular(upper, identity, upper=True)
        coupling /= coupling.diagonal(dim1=1, dim2=2).clone()[:, :, None]
        w, found, element = _rows(self._columns, self._order), [], grid.scheme.element
        for block, steps, zeros in self._blocks(grid):
            inner, later = coupling[:, block, block], slice(block.stop, None)
            result = solve_block(element, w[:, block], inner, steps, zeros, None, self._backend)
            w[:, later].baddbmm_(coupling[:, block, later].mT, result[:, :, 1])
            found.append(result[:, :, 0])
        return self._restore(found)

    def descend(self, levels: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Coordinate descent: give each column in turn its best levels, all others being fixed."""
        current = _rows(weights_of(levels, grid), self._order)
        residual, found = _rows(self._columns, self._order) - current, []
        for block, steps, zeros in self._blocks(grid):
            inner, previous = self._ordered[:, block, block], current[:, block]
            diagonal = inner.diagonal(dim1=1, dim2=2)
            best = previous + self._ordered[:, block] @ residual / diagonal[:, :, None]
            coupling = -inner / diagonal[:, None]
            element = grid.scheme.element
            result = solve_block(element, best, coupling, steps, zeros, previous, self._backend)
            residual[:, block] -= result[:, :, 1]
            found.append(result[:, :, 0])
        return self._restore(found)

    def refit(self, levels: torch.Tensor, grid: Grid) -> Grid:
        """Give each group in turn the scale that suits its levels best. No rows may share one."""
        residual, scales = self._columns - weights_of(levels, grid), grid.scales.clone()
        for index, start in enumerate(range(0, levels.shape[1], grid.run)):
            span, stored = slice(start, start + grid.run), scales[:, index : index + 1]
            held, hessians = levels[:, span], self._hessians[:, span]
            slope = (held * (hessians @ residual)).sum(1, keepdim=True)
            curvature = (held * (hessians[:, :, span] @ held)).sum(1, keepdim=True)
            before = grid.steps(stored)
            refitted = grid.store(before + slope / curvature)
            change = grid.steps(refitted) - before
            gains = is_usable((before + change) * before.sign())
            gains &= change * curvature * change < 2 * change * slope
            stored.copy_(refitted.where(gains, stored))
            residual[:, span] -= held * change.where(gains, 0)
        return grid._replace(scales=scales)
