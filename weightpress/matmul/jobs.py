"""A matmul as the tuner sees it: its candidates, and how to tell that one is right."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from weightpress.autotune.search import Checker
from weightpress.autotune.space import Config, Job, Problem
from weightpress.layouts.tensor_core.layout import PARTS, ComputeLayout
from weightpress.matmul import reference

if TYPE_CHECKING:
    from weightpress.kernels.gemm.launcher import GemmPlan

Tensors = list[torch.Tensor]  # a layout's, in the order of its `names`
# Takes x, the bias, the weight's tensors, and the experts' ends if there are any.
Runner = Callable[[torch.Tensor, torch.Tensor | None, Tensors, Any], torch.Tensor]
# A job, its checker, and the function that gives a configuration's plan.
Tunable = tuple[Job[torch.Tensor], Checker, Callable[[Config], "GemmPlan"]]

# How far a right schedule may be from the reference, in the norm of a row.
_TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1.5e-3, torch.float32: 1e-4}


def spreader(layout: ComputeLayout) -> Callable[[Any], tuple[Any, ...]]:
    """From a layout's tensors and then a None, to all of PARTS."""
    names = layout.names
    return operator.itemgetter(*(names.index(name) if name in names else -1 for name in PARTS))


def matmul_job(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: Tensors,
    layout: ComputeLayout,
    activations: str | None,
    bucket: int,
    regular: bool = True,
    experts: tuple[torch.Tensor, int] | None = None,
) -> Tunable:
    """`experts` are their ends and their N. `GemmPlan` explains `regular`."""
    from weightpress.kernels.gemm import configs, launcher

    ends, N = experts or (None, layout.stored)
    stacked = None if ends is None else launcher.Experts(len(ends), N)
    product = launcher.Product(
        launcher.LayoutParams(**layout._asdict()), x.dtype, activations, stacked
    )
    task, spread = product.task(bucket), spreader(layout)
    # cuBLAS adds a bias only in the dtype of x, and casting it would be a second rounding.
    other_bias = bias is not None and bias.dtype != x.dtype
    fused_only = configs.can_decode_first(task) and other_bias
    task = task._replace(may_decode=False) if fused_only else task
    plans = functools.cache(lambda *items: launcher.GemmPlan(product, dict(items), bucket, regular))

    def plan(config: Config) -> "GemmPlan":
        return plans(*config.items())

    def expected(dtype: torch.dtype) -> torch.Tensor:
        weight = reference.contents(layout, tensors)
        if ends is None:
            return reference.multiply(x.to(dtype), weight, bias, activations)
        return reference.multiply_experts(x.to(dtype), ends, weight, N, bias, activations)

    name = f"linear.{layout}" if ends is None else f"grouped{len(ends)}.{layout}"
    name += ".asymmetric" * layout.zeros + f".{activations}" * bool(activations)
    name += ".fused" * fused_only
    # The candidates depend on the steps, and moved columns may take more of those than K does.
    K = 128 * layout.steps if layout.permuted else layout.K
    job = Job(
        Problem(name, x.dtype, N, K, bucket),
        x.device,
        configs.default_config(task),
        lambda: configs.space(task),
        lambda config: plan(config).bind(x, spread)(x, bias, tensors, ends),
        product.sources,
    )
    limit = max(_TOLERANCES[x.dtype], 8e-3 * bool(activations))
    return job, _checker(job, expected, limit), plan


def _checker(
    job: Job[torch.Tensor], expected: Callable[[torch.dtype], torch.Tensor], limit: float
) -> Checker:
    """A schedule that scales sums is nearer to the weights in fp32 than to the rounded ones."""
    rows = functools.cache(lambda dtype: expected(dtype).double()[None].flatten(0, -2))

    def near(y: torch.Tensor, wanted: torch.Tensor) -> bool:
        finite = wanted.isfinite().all(1)
        errors = (y.double().view_as(wanted) - wanted)[finite].norm(dim=1)
        return bool((errors <= limit * wanted[finite].norm(dim=1)).all())

    def right(config: Config) -> bool:
        y = job.run(config)
        return near(y, rows(y.dtype)) or near(y, rows(torch.float32))

    return right
