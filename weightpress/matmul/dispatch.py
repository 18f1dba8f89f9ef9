"""Runs a matmul on real tensors: checks them, and picks the reference or a tuned plan.

A call is filed under all that the checks and the launch depend on, so the next one like it skips
them. Its plan, which holds the compiled kernels, is shared by all M of a bucket.
"""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from weightpress.autotune.lookup import choose
from weightpress.autotune.search import Checker
from weightpress.autotune.space import Config, Job, Problem
from weightpress.backends import launching_on, resolve_backend
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Spec
from weightpress.layouts.arrange import contents_of
from weightpress.layouts.contents import Contents
from weightpress.layouts.layout import PARTS, Layout, parse
from weightpress.matmul import reference

if TYPE_CHECKING:
    from weightpress.kernels.linear import Plan, Product

Tensors = list[torch.Tensor]  # a layout's, in the order of its `names`
# Takes x, the bias, the weight's tensors, and the experts' ends if there are any.
Runner = Callable[[torch.Tensor, torch.Tensor | None, Tensors, Any], torch.Tensor]
Planner = Callable[[Config], "Plan"]
Signature = tuple[Any, ...]

# The elements that each kind of activations can meet.
ACTIVATIONS = {"int8": ("int4", "int8"), "fp8": ("int4", "fp8"), "fp8-block": ("int4", "fp8")}
# How far a right schedule may be from the reference, in the norm of a row.
_TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1.5e-3, torch.float32: 1e-4}
_LARGEST_BUCKET = 8192
_MOST_RUNNERS = 16384

runners: dict[Signature, Runner] = {}
_plans: dict[Signature, "Plan"] = {}


def bucket_of(M: int) -> int:
    return M and min(1 << (M - 1 | 15).bit_length(), _LARGEST_BUCKET)


def check_activations(layout: Layout, activations: str | None) -> None:
    if activations is None:
        return
    if not isinstance(activations, str) or activations not in ACTIVATIONS:
        known = ", ".join(map(repr, ACTIVATIONS))
        raise InputError(f"activations must be one of {known} or None, got {activations!r}")
    if layout.element not in ACTIVATIONS[activations]:
        needed = " or ".join(ACTIVATIONS[activations])
        raise InputError(f"{activations} activations need {needed} weights, got {layout.element}")
    if activations == "fp8-block" and layout.ordered:
        raise InputError(
            "fp8-block activations need weights whose groups are consecutive and aligned"
        )


def check(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    device: torch.device,
    layout: Layout,
    activations: str | None,
) -> None:
    if not x.ndim or x.shape[-1] != layout.K or x.dtype not in FLOATS:
        raise InputError(
            f"a weight of shape {[layout.N, layout.K]} needs x to be [..., {layout.K}] in "
            f"bfloat16, float16 or float32, got {Spec.of(x)}"
        )
    if bias is not None and (bias.shape != (layout.N,) or bias.dtype not in FLOATS):
        raise InputError(f"bias must be a float tensor [{layout.N}], got {Spec.of(bias)}")
    for role, tensor in (("x", x), ("bias", bias)):
        if tensor is not None and tensor.device != device:
            raise InputError(f"{role} must be on {device} like the weight, got {tensor.device}")
    check_activations(layout, activations)


def signature_of(x: torch.Tensor, bias: torch.Tensor | None, tensors: Tensors) -> Signature:
    of_bias = None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device)
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, of_bias, tensors[0].device


def remember(signature: Signature, run: Runner) -> Runner:
    if len(runners) >= _MOST_RUNNERS:
        runners.clear()
    runners[signature] = run
    return run


def multiply(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: Tensors,
    key: str,
    activations: str | None,
    backend: str,
) -> torch.Tensor:
    signature = (signature_of(x, bias, tensors), key, activations, backend)
    run = runners.get(signature)
    if run is None:
        run = remember(signature, _settle(x, bias, tensors, key, activations, backend))
    return run(x, bias, tensors, None)


def _settle(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: Tensors,
    key: str,
    activations: str | None,
    backend: str,
) -> Runner:
    layout, M = parse(key), x.shape[:-1].numel()
    check(x, bias, tensors[0].device, layout, activations)
    if resolve_backend(backend, x.device) == "torch" or not (M and layout.K and layout.stored):
        return _reference(layout, activations)
    if (x.ndim != 2 and not x.is_contiguous()) or (bias is not None and not bias.is_contiguous()):

        def as_matrix(x: torch.Tensor, bias: Any, tensors: Tensors, _: None) -> torch.Tensor:
            bias = None if bias is None else bias.contiguous()
            y = multiply(x.reshape(M, layout.K), bias, tensors, key, activations, backend)
            return y.view(*x.shape[:-1], layout.N)

        return as_matrix
    bucket = bucket_of(M)
    job = functools.partial(matmul_job, x, bias, tensors, layout, activations, bucket)
    return bound(tuned_plan((key, activations, bucket), x, bias, job), x, layout)


def tuned_plan(
    case: Signature,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    make_job: Callable[[bool], tuple[Job[torch.Tensor], Checker, Planner]],
) -> "Plan":
    """`make_job` is told whether x is regular, as `Plan` defines it."""
    K = x.shape[-1]
    pitch, stride = x.stride() if x.ndim == 2 else (K, 1)
    regular = stride == 1 and not ((K | pitch) & 7 or x.data_ptr() & 15 or pitch >> 22)
    case += (x.device, x.dtype, regular, None if bias is None else bias.dtype)
    if case not in _plans:
        with launching_on(x.device):
            job, right, planner = make_job(regular)
            _plans[case] = planner(choose(job, right))
    return _plans[case]


def planner_of(product: "Product", bucket: int, regular: bool) -> Planner:
    from weightpress.kernels.linear import Plan

    plan = functools.cache(lambda *items: Plan(product, dict(items), bucket, regular))
    return lambda config: plan(*config.items())


def bound(plan: "Plan", like: torch.Tensor, layout: Layout) -> Runner:
    return plan.bind(like, _spreader(layout))


def _spreader(layout: Layout) -> Callable[[Any], tuple[Any, ...]]:
    """From a layout's tensors and then a None, to all of PARTS."""
    names = layout.names
    return operator.itemgetter(*(names.index(name) if name in names else -1 for name in PARTS))


def _contents(layout: Layout, tensors: Tensors) -> Contents:
    return contents_of(layout, dict(zip(layout.names, tensors, strict=True)))


def _reference(layout: Layout, activations: str | None) -> Runner:
    def run(x: torch.Tensor, bias: Any, tensors: Tensors, _: None) -> torch.Tensor:
        return reference.multiply(x, _contents(layout, tensors), bias, activations)

    return run


def problem_name(operation: str, layout: Layout, activations: str | None) -> str:
    return (
        f"{operation}.{layout}"
        + ".asymmetric" * layout.zeros
        + f".{activations}" * bool(activations)
    )


def checker(
    run: Callable[[Config], torch.Tensor],
    reference: Callable[[], torch.Tensor],
    activations: str | None,
) -> Checker:
    expected = functools.cache(lambda: reference().double()[None].flatten(0, -2))

    def right(config: Config) -> bool:
        y, wanted = run(config), expected()
        limit = max(_TOLERANCES[y.dtype], 8e-3 * bool(activations))
        finite = wanted.isfinite().all(1)
        errors = (y.double().view_as(wanted) - wanted)[finite].norm(dim=1)
        return bool((errors <= limit * wanted[finite].norm(dim=1)).all())

    return right


def matmul_job(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: Tensors,
    layout: Layout,
    activations: str | None,
    bucket: int,
    regular: bool = True,
) -> tuple[Job[torch.Tensor], Checker, Planner]:
    """The kernels' job, its checker, and the function that gives a configuration's plan."""
    from weightpress.kernels import linear, schedules

    product = linear.Product(linear.Weight(*layout), x.dtype, activations)
    task, planner = product.task(bucket), planner_of(product, bucket, regular)
    name = problem_name("linear", layout, activations)
    job = Job(
        Problem(name, x.dtype, layout.stored, layout.K, bucket),
        x.device,
        schedules.rule(task),
        lambda: schedules.space(task),
        lambda config: bound(planner(config), x, layout)(x, bias, tensors, None),
        product.sources,
    )
    expected = functools.partial(_reference(layout, activations), x, bias, tensors, None)
    return job, checker(job.run, expected, activations), planner


def decode(tensors: Tensors, key: str, dtype: torch.dtype, backend: str) -> torch.Tensor:
    """The dense weight, which a gradient needs."""
    layout, device = parse(key), tensors[0].device
    if resolve_backend(backend, device) == "torch" or not (layout.K and layout.stored):
        return reference.decode(_contents(layout, tensors), dtype)
    from weightpress.kernels import linear

    return linear.decode(linear.Weight(*layout), _spreader(layout)((*tensors, None)), dtype)
