"""Makes H = XᵀX safe to invert, however few or odd the tokens in X, and factors it."""

import torch

_DAMPING = 0.2


def strip_width(K: int) -> int:
    """H is symmetric, so products take it in strips, and skip what lies beyond the diagonal."""
    return max(K // 12, 96)


def typical_diagonal(hessians: torch.Tensor) -> torch.Tensor:
    """The mean of each diagonal as [experts, 1, 1], but for a few huge channels. Never 0."""
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    live = diagonal.masked_fill(diagonal == 0, torch.nan)
    typical = diagonal.fmin(100 * live.nanquantile(0.5, 1, keepdim=True)).mean(1)
    return typical.masked_fill(typical == 0, 1)[:, None, None]


def damped(hessians: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
    """H [experts, K, K] over its typical diagonal entry, with a little added to that diagonal.

    The fewer `tokens` [experts] there are for K columns, the more is added, so that the solver does
    not fit their accidents. An H of zeros becomes a multiple of the identity.
    """
    result = hessians / typical_diagonal(hessians)
    diagonal = result.diagonal(dim1=1, dim2=2).mul_(1 + _DAMPING / 10).add_(_DAMPING)
    if tokens is not None:
        diagonal += (diagonal.shape[1] / tokens.clamp(min=1)[:, None]).square() / 4
    return result


def cholesky(hessians: torch.Tensor) -> torch.Tensor:
    """The lower factor of each damped H. Where rounding defeats that, the diagonal grows."""
    factors, failed = torch.linalg.cholesky_ex(hessians)
    for growth in (0.1, 1.0, float(hessians.shape[1])):  # the last makes the diagonal dominant
        if not failed.any():
            break
        extra = hessians.diagonal(dim1=1, dim2=2) * growth * (failed != 0)[:, None]
        factors, failed = torch.linalg.cholesky_ex(hessians + extra.diag_embed())
    lower: torch.Tensor = factors
    return lower


def output_errors(difference: torch.Tensor, hessians: torch.Tensor) -> torch.Tensor:
    """The squared output of each row of `difference` [experts, N, K], flattened."""
    total, K = difference.new_zeros(difference.shape[:2]), hessians.shape[1]
    for left in range(0, K, width := strip_width(K)):
        own = difference[:, :, (strip := slice(left, left + width))]
        above = difference[:, :, :left] @ hessians[:, :left, strip]
        total += above.baddbmm_(own, hessians[:, strip, strip], beta=2).mul_(own).sum(2)
    return total.flatten()
