"""Runs a matmul on real tensors: checks them, and picks the reference or a tuned kernel.

Two caches keep the host's work small. `runners` is keyed by all that the checks and the launch
depend on, so a repeated call skips both. `_plans` holds the compiled kernels, which all M of a
bucket share.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from weightpress.autotune.lookup import choose
from weightpress.backends import launching_on, resolve_backend
from weightpress.errors import InputError
from weightpress.kernels.gemm.layout import ComputeLayout, Runner, parse
from weightpress.layouts import for_kernels
from weightpress.matmul import cpu, reference
from weightpress.matmul.jobs import Tunable, matmul_job
from weightpress.specs import FLOATS, Spec

if TYPE_CHECKING:
    from weightpress.kernels.gemm.launcher import GemmPlan

Signature = tuple[Any, ...]

# The element types of the weights that each kind of activations can be used with.
ACTIVATIONS = {"int8": ("int4", "int8"), "fp8": ("int4", "fp8"), "fp8-block": ("int4", "fp8")}
LARGEST_BUCKET = 8192
_MAX_RUNNERS = 16384

runners: dict[Signature, Runner] = {}
_plans: dict[Signature, "GemmPlan"] = {}


def bucket_of(M: int) -> int:
    """M rounded up to a power of two, at most LARGEST_BUCKET. 0 stays 0."""
    return M and min(1 << (M - 1).bit_length(), LARGEST_BUCKET)


def check_activations(layout: ComputeLayout, activations: str | None) -> None:
    if activations is None:
        return
    if not isinstance(activations, str) or activations not in ACTIVATIONS:
        known = ", ".join(map(repr, ACTIVATIONS))
        raise InputError(f"activations must be one of {known} or None, got {activations!r}")
    if layout.element not in ACTIVATIONS[activations]:
        needed = " or ".join(ACTIVATIONS[activations])
        raise InputError(f"{activations} activations need {needed} weights, got {layout.element}")
    if activations == "fp8-block" and layout.permuted:
        raise InputError(
            "fp8-block activations need weights whose groups are consecutive and aligned"
        )


def check(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    device: torch.device,
    layout: ComputeLayout,
    activations: str | None,
) -> None:
    if not x.ndim or x.shape[-1] != layout.K or x.dtype not in FLOATS:
        raise InputError(
            f"a weight of shape {[layout.N, layout.K]} needs x to be [..., {layout.K}] in "
            f"bfloat16, float16 or float32, got {Spec.of(x)}"
        )
    check_bias(bias, layout.N)
    check_device(device, x=x, bias=bias)
    check_activations(layout, activations)


def check_bias(bias: torch.Tensor | None, *shape: int) -> None:
    if bias is not None and (bias.shape != shape or bias.dtype not in FLOATS):
        raise InputError(f"bias must be a float tensor {list(shape)}, got {Spec.of(bias)}")


def check_device(device: torch.device, **tensors: torch.Tensor | None) -> None:
    for role, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise InputError(f"{role} must be on {device} like the weight, got {tensor.device}")


def signature_of(x: torch.Tensor, bias: torch.Tensor | None, weight: torch.Tensor) -> Signature:
    bias_key = None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device)
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, bias_key, weight.device


def cache_runner(signature: Signature, run: Runner) -> Runner:
    if len(runners) >= _MAX_RUNNERS:
        runners.clear()
    runners[signature] = run
    return run


def multiply(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: list[torch.Tensor],
    key: str,
    activations: str | None,
    backend: str,
) -> torch.Tensor:
    signature = (signature_of(x, bias, tensors[0]), key, activations, backend)
    run = runners.get(signature)
    if run is None:
        run = cache_runner(signature, _make_runner(x, bias, tensors, key, activations, backend))
    return run(x, bias, tensors, None)


def _make_runner(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: list[torch.Tensor],
    key: str,
    activations: str | None,
    backend: str,
) -> Runner:
    layout, M = parse(key), x.shape[:-1].numel()
    check(x, bias, tensors[0].device, layout, activations)
    if backend == "auto" and activations is None and cpu.serves(layout, x, bias):
        return cpu.bind(layout, x)
    if resolve_backend(backend, x.device) == "torch" or not (M and layout.K and layout.stored):
        return lambda x, bias, tensors, _: reference.multiply(
            x, reference.quantized_weight(layout, tensors), bias, activations
        )
    if layout.cpu_rows:

        def repacked(x: torch.Tensor, bias: Any, tensors: Any, _: None) -> torch.Tensor:
            other, tensors = for_kernels(layout, tensors)
            return multiply(x, bias, tensors, other.key, activations, backend)

        return repacked
    if (x.ndim != 2 and not x.is_contiguous()) or (bias is not None and not bias.is_contiguous()):

        def as_matrix(x: torch.Tensor, bias: Any, tensors: Any, _: None) -> torch.Tensor:
            bias = None if bias is None else bias.contiguous()
            y = multiply(x.reshape(M, layout.K), bias, tensors, key, activations, backend)
            return y.view(*x.shape[:-1], layout.N)

        return as_matrix
    bucket = bucket_of(M)
    job = functools.partial(matmul_job, x, bias, tensors, layout, activations, bucket)
    return tuned_plan((key, activations, bucket), x, bias, job).bind(x)


def tuned_plan(
    case: Signature, x: torch.Tensor, bias: torch.Tensor | None, make_job: Callable[[bool], Tunable]
) -> "GemmPlan":
    """The cached plan for a case. `make_job` is told whether x is `aligned`; see `GemmPlan`."""
    K = x.shape[-1]
    stride_m, stride_k = x.stride() if x.ndim == 2 else (K, 1)
    aligned = stride_k == 1 and not ((K | stride_m) & 7 or x.data_ptr() & 15 or stride_m >> 22)
    case += (x.device, x.dtype, aligned, None if bias is None else bias.dtype)
    if case not in _plans:
        with launching_on(x.device):
            job, checker, planner = make_job(aligned)
            _plans[case] = planner(choose(job, checker))
    return _plans[case]


def decode(tensors: list[torch.Tensor], key: str, dtype: torch.dtype, backend: str) -> torch.Tensor:
    """Dequantize a prepared weight to a dense one, which the gradient of x needs."""
    layout, device = parse(key), tensors[0].device
    if resolve_backend(backend, device) == "torch" or not (layout.K and layout.stored):
        return reference.decode(reference.quantized_weight(layout, tensors), dtype)
    from weightpress.kernels.gemm import launcher

    return launcher.decode(*for_kernels(layout, tensors), dtype)
