"""A matmul as the tuner sees it: its candidate configurations, and the check of their output."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from weightpress.autotune.search import Checker
from weightpress.autotune.space import Config, Job, Problem
from weightpress.kernels.gemm.layout import ComputeLayout
from weightpress.matmul import reference

if TYPE_CHECKING:
    from weightpress.kernels.gemm.launcher import GemmPlan

# A job, its checker, and the function that gives a configuration's plan.
Tunable = tuple[Job[torch.Tensor], Checker, Callable[[Config], "GemmPlan"]]

# The largest relative error, in the norm of a row of y, that a configuration may have.
_TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1.5e-3, torch.float32: 1e-4}


def matmul_job(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: list[torch.Tensor],
    layout: ComputeLayout,
    activations: str | None,
    bucket: int,
    aligned: bool = True,
    experts: tuple[torch.Tensor, int] | None = None,
) -> Tunable:
    """For a stack, `experts` is (ends, N of one expert). `GemmPlan` explains `aligned`."""
    from weightpress.kernels.gemm import configs, launcher

    ends, N = experts or (None, layout.N)
    spec = launcher.GemmSpec(layout, x.dtype, activations, 0 if ends is None else len(ends), N)
    problem = spec.problem(bucket)
    # cuBLAS adds a bias only in the dtype of x, and casting it would be a second rounding.
    other_bias = bias is not None and bias.dtype != x.dtype
    fused_only = configs.can_decode_first(problem) and other_bias
    problem = problem._replace(may_decode=False) if fused_only else problem
    plans = functools.cache(lambda *items: launcher.GemmPlan(spec, dict(items), bucket, aligned))

    def plan(config: Config) -> "GemmPlan":
        return plans(*config.items())

    def expected(dtype: torch.dtype) -> torch.Tensor:
        weight = reference.quantized_weight(layout, tensors)
        if ends is None:
            return reference.multiply(x.to(dtype), weight, bias, activations)
        return reference.multiply_experts(x.to(dtype), ends, weight, N, bias, activations)

    name = f"linear.{layout}" if ends is None else f"grouped{len(ends)}.{layout}"
    name += ".asymmetric" * layout.has_zeros + f".{activations}" * bool(activations)
    name += ".fused" * fused_only
    # The candidates depend on the number of K tiles, which the padding of `perm` may raise.
    K = 128 * layout.k_tiles if layout.permuted else layout.K
    job = Job(
        Problem(name, x.dtype, problem.rows, K, bucket),
        x.device,
        configs.default_config(problem),
        lambda: configs.search_space(problem),
        lambda config: plan(config).bind(x)(x, bias, tensors, ends),
        spec.sources,
    )
    limit = max(_TOLERANCES[x.dtype], 8e-3 * bool(activations))
    return job, _checker(job, expected, limit), plan


def _checker(
    job: Job[torch.Tensor], expected: Callable[[torch.dtype], torch.Tensor], limit: float
) -> Checker:
    """Compare with the reference for weights rounded to the dtype of x, and for fp32 weights.

    Either may match, because a kernel that scales sums never rounds the weights.
    """
    rows = functools.cache(lambda dtype: expected(dtype).double()[None].flatten(0, -2))

    def near(y: torch.Tensor, wanted: torch.Tensor) -> bool:
        finite = wanted.isfinite().all(1)
        errors = (y.double().view_as(wanted) - wanted)[finite].norm(dim=1)
        return bool((errors <= limit * wanted[finite].norm(dim=1)).all())

    def right(config: Config) -> bool:
        y = job.run(config)
        return near(y, rows(y.dtype)) or near(y, rows(torch.float32))

    return right
