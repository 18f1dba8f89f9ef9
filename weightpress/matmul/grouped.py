"""`grouped_linear` and its operator: a grouped GEMM over all experts of a layer, in one launch.

The rows of x are sorted by expert, and `ends[e]` is where the rows of expert e end.
"""

from functools import partial
from typing import Any, NamedTuple

import torch

from weightpress.backends import Backend, require_backend, resolve_backend
from weightpress.errors import InputError
from weightpress.kernels.gemm.layout import Runner, parse
from weightpress.layouts import for_kernels
from weightpress.matmul import cpu, dispatch, reference
from weightpress.matmul.jobs import matmul_job
from weightpress.matmul.operator import autocast, is_direct
from weightpress.packed import require_tensor
from weightpress.specs import Spec
from weightpress.stacks import Stack, padded


class _GroupedArgs(NamedTuple):
    """The operator's arguments."""

    x: torch.Tensor
    ends: torch.Tensor
    bias: torch.Tensor | None
    tensors: list[torch.Tensor]
    key: str
    N: int
    activations: str | None
    backend: str


def bucket_of(M: int) -> int:
    """M rounded up to a power of two. Even a small M matters: it bounds the active experts."""
    return M and 1 << (M - 1).bit_length()


def _check(args: _GroupedArgs) -> None:
    x, ends, bias, layout = args.x, args.ends, args.bias, parse(args.key)
    device, shape = args.tensors[0].device, (layout.N // padded(args.N), args.N)
    dispatch.check(x, None, device, layout._replace(N=args.N), args.activations)
    if x.ndim != 2:
        raise InputError(f"x must be a matrix, its rows sorted by expert, got {Spec.of(x)}")
    if ends.shape != shape[:1] or ends.dtype not in (torch.int32, torch.int64):
        raise InputError(
            f"offsets must be int32 or int64 [{shape[0]}], where each expert's rows end, "
            f"got {Spec.of(ends)}"
        )
    dispatch.check_bias(bias, *shape)
    dispatch.check_device(device, offsets=ends, bias=bias)


def _multiply(
    x: torch.Tensor,
    ends: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: list[torch.Tensor],
    key: str,
    N: int,
    activations: str | None,
    backend: str,
) -> torch.Tensor:
    ends, bias = ends.contiguous(), None if bias is None else bias.contiguous()
    ends_key = (ends.shape, ends.dtype, ends.device)
    signature = (dispatch.signature_of(x, bias, tensors[0]), ends_key, key, N, activations, backend)
    run = dispatch.runners.get(signature)
    if run is None:
        args = _GroupedArgs(x, ends, bias, tensors, key, N, activations, backend)
        run = dispatch.cache_runner(signature, _make_runner(args))
    if x.is_cpu:  # only there can `ends` be validated without waiting for a device
        reference.expert_ranges(ends, len(x))
    return run(x, bias, tensors, ends)


def _make_runner(args: _GroupedArgs) -> Runner:
    _check(args)
    x, ends, bias, tensors, key, N, activations, backend = args
    layout, bucket = parse(key), bucket_of(len(x))
    if (
        backend == "auto"
        and activations is None
        and x.is_cpu
        and layout.cpu_rows
        and padded(N) % layout.cpu_rows == 0
    ):
        return partial(cpu.multiply_experts, layout, N)
    if resolve_backend(backend, x.device) == "torch" or not x.numel():
        return lambda x, bias, tensors, ends: reference.multiply_experts(
            x, ends, reference.quantized_weight(layout, tensors), N, bias, activations
        )
    if layout.cpu_rows:

        def repacked(x: torch.Tensor, bias: Any, tensors: Any, ends: Any) -> torch.Tensor:
            other, tensors = for_kernels(layout, tensors)
            return _multiply(x, ends, bias, tensors, other.key, N, activations, backend)

        return repacked
    job = partial(matmul_job, x, bias, tensors, layout, activations, bucket, experts=(ends, N))
    return dispatch.tuned_plan((key, N, activations, ends.dtype, bucket), x, bias, job).bind(x)


_operator = torch.library.custom_op("weightpress::grouped_linear", _multiply, mutates_args=())


@_operator.register_fake
def _fake(*arguments: Any) -> torch.Tensor:
    _check(args := _GroupedArgs(*arguments))
    return args.x.new_empty(args.x.shape[0], args.N)


@torch.library.custom_op("weightpress::grouped_gradient", mutates_args=())
def _gradient(
    grad: torch.Tensor, ends: torch.Tensor, tensors: list[torch.Tensor], key: str
) -> torch.Tensor:
    """The gradient of x, with one expert dequantized at a time."""
    grad_x = grad.new_zeros(len(grad), parse(key).K)
    stack = reference.quantized_weight(parse(key), tensors)
    for _, tokens, weight in reference.active_experts(ends, len(grad), stack, grad.shape[1]):
        grad_x[tokens] = grad[tokens] @ reference.decode(weight, grad.dtype)
    return grad_x


@_gradient.register_fake
def _fake_gradient(grad: torch.Tensor, ends: torch.Tensor, tensors: Any, key: str) -> torch.Tensor:
    return grad.new_empty(grad.shape[0], parse(key).K)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    args = _GroupedArgs(*inputs)
    ctx.key, ctx.bias_dtype = args.key, None if args.bias is None else args.bias.dtype
    ctx.save_for_backward(args.ends, *args.tensors)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    (ends, *tensors), grad_x, grad_bias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        grad_x = _gradient(grad, ends, tensors, ctx.key)
    if ctx.needs_input_grad[2]:
        tokens = torch.arange(grad.shape[0], device=grad.device)
        sums = grad.new_zeros(len(ends) + 1, grad.shape[1], dtype=torch.float32)
        sums = sums.index_add(0, (tokens[:, None] >= ends).sum(1), grad.float())
        grad_bias = sums[:-1].to(ctx.bias_dtype)
    return grad_x, None, grad_bias, [None] * len(tensors), None, None, None, None


_operator.register_autograd(_backward, setup_context=_setup_context)


def grouped_linear(
    x: torch.Tensor,
    experts: Stack,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activations: str | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """`linear` for each expert on its rows of `x`, which end at `offsets[expert]`.

    `offsets` may have one more entry in front, where the first expert's rows begin. Rows that
    belong to no expert give zeros.
    """
    if not isinstance(experts, Stack):
        raise InputError(f"grouped_linear needs what stack returns, got {type(experts).__name__}")
    if not (isinstance(x, torch.Tensor) and isinstance(offsets, torch.Tensor)):
        require_tensor(x, "x")
        require_tensor(offsets, "offsets")
    if not (bias is None or isinstance(bias, torch.Tensor)):
        require_tensor(bias, "bias")
    rows, (count, N, _) = experts._rows, experts.shape
    dispatch.check_activations(rows._layout, activations)
    weight = rows._tensors, rows._key, N, activations, require_backend(backend)
    if offsets.shape != (count + 1,):
        return run(x, offsets, bias, *weight)
    y = run(x, offsets[1:], bias, *weight)
    if offsets.is_cpu and not torch.compiler.is_compiling():
        reference.expert_ranges(offsets, len(x))
    # The first expert has also taken the rows before its own. Only the device knows how many.
    before = torch.arange(y.shape[0], device=y.device) < offsets[0]
    return y.masked_fill(before[:, None], 0)


def run(
    x: torch.Tensor, ends: torch.Tensor, bias: torch.Tensor | None, *weight: Any
) -> torch.Tensor:
    """Call the operator, or go around the dispatcher. The arguments are a `_GroupedArgs`."""
    x = autocast(x)
    y: torch.Tensor = (_multiply if is_direct(x, bias) else _operator)(x, ends, bias, *weight)
    return y
