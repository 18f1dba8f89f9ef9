"""Prunes a weight, and moves those that are left to make up for the rest.

The objective is SparseGPT's. The method is ADMM with a mask that tightens gradually (Boža, 2024),
which needs only large products, and revisits its earlier choices.
"""

import torch

from weightpress.calibration.solver.hessian import cholesky
from weightpress.planning.pruning import TWO_OF_FOUR

_ITERATIONS, _TIGHTENING = 24, 16


def _mask(sizes: torch.Tensor, amount: float | str, reached: float) -> torch.Tensor:
    """Which of one matrix's `sizes` to keep, when `reached` of the `amount` is pruned."""
    if amount == TWO_OF_FOUR:
        fours = sizes.reshape(-1, 4)
        sizes = fours.scatter(1, fours.topk(2, sorted=False).indices, torch.inf)
    flat = sizes.flatten()
    count = round(reached * (0.5 if isinstance(amount, str) else amount) * len(flat))
    dropped = flat.topk(count, largest=False, sorted=False).indices
    return torch.ones_like(flat, dtype=torch.bool).scatter_(0, dropped, False)


def prune(
    weights: torch.Tensor, hessians: torch.Tensor, heights: list[int], amount: float | str
) -> torch.Tensor:
    """`weights` [experts, N, K] pruned, for damped `hessians`.

    The rows of all experts are those of matrices with these `heights`. Each loses the `amount`.
    """
    norms = hessians.diagonal(dim1=1, dim2=2).sqrt()[:, None]
    correlations, w = hessians / norms / norms.mT, weights * norms
    goal = w @ correlations
    correlations.diagonal(dim1=1, dim2=2).add_(1)
    inverse, dual = torch.cholesky_inverse(cholesky(correlations)), torch.zeros_like(w)
    for step in range(1, _ITERATIONS + 1):
        wanted = w + dual
        if step <= _TIGHTENING:
            parts = wanted.abs().flatten(0, 1).split_with_sizes(heights)
            masks = [_mask(part, amount, (step / _TIGHTENING) ** 3) for part in parts]
            keep = torch.cat(masks).view_as(w)
        sparse = wanted.where(keep, 0)
        dual = wanted - sparse
        w = (goal + sparse - dual) @ inverse
    return (w + dual).where(keep, 0) / norms
