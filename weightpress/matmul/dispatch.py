"""Runs a matmul on real tensors: checks them, and picks the reference or a tuned plan.

A plan is filed under all that the checks depend on, so a call that finds one skips them.
"""

import functools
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
    from weightpress.kernels.linear import Weight

Tensors = list[torch.Tensor]  # a layout's, in the order of its `names`
Runner = Callable[[torch.Tensor, torch.Tensor | None, Tensors], torch.Tensor]

# The elements that each kind of activations can meet.
ACTIVATIONS = {"int8": ("int4", "int8"), "fp8": ("int4", "fp8"), "fp8-block": ("int4", "fp8")}
# How far a right schedule may be from the reference, in the norm of a row.
_TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1.5e-3, torch.float32: 1e-4}
_LARGEST_BUCKET = 8192

_runners: dict[tuple[Any, ...], Runner] = {}


@functools.lru_cache(maxsize=4096)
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


def multiply(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: Tensors,
    key: str,
    activations: str | None,
    backend: str,
) -> torch.Tensor:
    shape, device = x.shape, x.device
    if x.is_cuda and device.index != torch._C._cuda_getDevice():
        with launching_on(device):
            return multiply(x, bias, tensors, key, activations, backend)
    if len(shape) == 2:
        (M, K), (pitch, stride) = shape, x.stride()
    elif shape and (K := shape[-1]) and x.is_contiguous():
        M, pitch, stride = shape.numel() // K, K, 1
    else:
        check(x, bias, tensors[0].device, parse(key), activations)
        matrix = x.reshape(shape[:-1].numel(), shape[-1])
        y = multiply(matrix, bias, tensors, key, activations, backend)
        return y.view(*shape[:-1], y.shape[1])

    bucket = bucket_of(M)
    regular = stride == 1 and not ((K | pitch) & 7 or x.data_ptr() & 15 or pitch >> 22)
    case: tuple[Any, ...] = (key, activations, backend, tensors[0].device, device)
    case += (x.dtype, K, bucket, regular)
    if bias is not None:
        bias = bias.contiguous()
        case += (bias.dtype, bias.shape, bias.device)
    run = _runners.get(case)
    if run is None:
        layout = parse(key)
        check(x, bias, tensors[0].device, layout, activations)
        if resolve_backend(backend, device) == "triton" and M and K and layout.stored:
            job, right, runner = matmul_job(x, bias, tensors, layout, activations, bucket, regular)
            run = runner(choose(job, right))
        else:
            run = _reference(layout, activations)
        _runners[case] = run
    return run(x, bias, tensors)


def _contents(layout: Layout, tensors: Tensors) -> Contents:
    return contents_of(layout, dict(zip(layout.names, tensors, strict=True)))


def _reference(layout: Layout, activations: str | None) -> Runner:
    return lambda x, bias, parts: reference.multiply(x, _contents(layout, parts), bias, activations)


def for_kernels(layout: Layout) -> tuple["Weight", Callable[[Tensors], list[Any]]]:
    """The layout, and the function that puts None in the place of each part that it lacks."""
    from weightpress.kernels.linear import Weight

    places = [layout.names.index(name) if name in layout.names else None for name in PARTS]
    return Weight(*layout), lambda tensors: [None if i is None else tensors[i] for i in places]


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
        limit, finite = (
            max(_TOLERANCES[y.dtype], 8e-3 * bool(activations)),
            wanted.isfinite().all(1),
        )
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
) -> tuple[Job[torch.Tensor], Checker, Callable[[Config], Runner]]:
    """The kernels' job, its checker, and the function that makes a configuration reusable."""
    from weightpress.kernels import linear, schedules

    weight, spread = for_kernels(layout)
    product = linear.Product(weight, x.dtype, activations)
    task = product.task(bucket)
    runners: dict[tuple[Any, ...], Runner] = {}

    def runner(config: Config) -> Runner:
        if (name := tuple(config.items())) not in runners:
            plan = linear.Plan(product, config, bucket, regular)
            runners[name] = lambda x, bias, tensors: plan(x, bias, spread(tensors))
        return runners[name]

    right = checker(
        lambda config: runner(config)(x, bias, tensors),
        lambda: _reference(layout, activations)(x, bias, tensors),
        activations,
    )
    name = problem_name("linear", layout, activations)
    job = Job(
        Problem(name, x.dtype, layout.stored, layout.K, bucket),
        x.device,
        schedules.rule(task),
        lambda: schedules.space(task),
        lambda config: runner(config)(x, bias, tensors),
        product.sources,
    )
    return job, right, runner


def decode(tensors: Tensors, key: str, dtype: torch.dtype, backend: str) -> torch.Tensor:
    """The dense weight, which a gradient needs."""
    layout, device = parse(key), tensors[0].device
    if resolve_backend(backend, device) == "torch" or not (layout.K and layout.stored):
        return reference.decode(_contents(layout, tensors), dtype)
    from weightpress.kernels import linear

    weight, spread = for_kernels(layout)
    with launching_on(device):
        return linear.decode(weight, spread(tensors), dtype)
