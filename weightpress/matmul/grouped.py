"""`grouped_linear` and its operator: every expert of a layer in one launch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from weightpress.autotune.lookup import choose
from weightpress.autotune.search import Checker
from weightpress.autotune.space import Config, Job, Problem
from weightpress.backends import Backend, launching_on, require_backend, resolve_backend
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Spec
from weightpress.layouts.arrange import contents_of
from weightpress.layouts.contents import Contents
from weightpress.layouts.cuts import cut_rows
from weightpress.layouts.layout import parse
from weightpress.matmul import dispatch, reference
from weightpress.matmul.operator import is_plain
from weightpress.packed import require_tensor
from weightpress.stacks import Stack, padded


class Call(NamedTuple):
    """The operator's arguments."""

    x: torch.Tensor
    ends: torch.Tensor
    bias: torch.Tensor | None
    tensors: list[torch.Tensor]
    key: str
    N: int
    activations: str | None
    backend: str


Runner = Callable[[Call], torch.Tensor]
_runners: dict[tuple[Any, ...], Runner] = {}


def bucket_of(M: int) -> int:
    """Even a few rows matter, because they decide how many experts are busy."""
    return M and 1 << (M - 1).bit_length()


def _check(call: Call) -> None:
    x, ends, bias, layout = call.x, call.ends, call.bias, parse(call.key)
    device, shape = call.tensors[0].device, (layout.N // padded(call.N), call.N)
    dispatch.check(x, None, device, layout._replace(N=call.N), call.activations)
    if x.ndim != 2:
        raise InputError(f"x must be a matrix, its rows sorted by expert, got {Spec.of(x)}")
    if ends.shape != shape[:1] or ends.dtype not in (torch.int32, torch.int64):
        raise InputError(
            f"offsets must be int32 or int64 [{shape[0]}], where each expert's rows end, "
            f"got {Spec.of(ends)}"
        )
    if bias is not None and (bias.shape != shape or bias.dtype not in FLOATS):
        raise InputError(f"bias must be a float tensor {list(shape)}, got {Spec.of(bias)}")
    for role, tensor in (("offsets", ends), ("bias", bias)):
        if tensor is not None and tensor.device != device:
            raise InputError(f"{role} must be on {device} like the weight, got {tensor.device}")


def _spans(call: Call) -> list[tuple[int, int]]:
    spans = list(pairwise([0, *call.ends.tolist()]))
    if any(not start <= end <= len(call.x) for start, end in spans):
        raise InputError(f"offsets must rise from 0 to at most {len(call.x)}, got {call.ends}")
    return spans


def _experts(call: Call) -> Iterator[tuple[int, slice, Contents]]:
    """Each that has tokens: its number, those, and its weight."""
    layout = parse(call.key)
    whole = contents_of(layout, dict(zip(layout.names, call.tensors, strict=True)))
    for number, (start, end) in enumerate(_spans(call)):
        if start < end:
            top = number * padded(call.N)
            yield number, slice(start, end), cut_rows(whole, top, top + call.N)


def _reference(call: Call) -> torch.Tensor:
    y = call.x.new_zeros(len(call.x), call.N)
    for number, tokens, weight in _experts(call):
        bias = None if call.bias is None else call.bias[number]
        y[tokens] = reference.multiply(call.x[tokens], weight, bias, call.activations)
    return y


def grouped_job(
    call: Call, bucket: int, regular: bool = True
) -> tuple[Job[torch.Tensor], Checker, Callable[[Config], Runner]]:
    """As `dispatch.matmul_job`."""
    from weightpress.kernels import linear, schedules

    layout = parse(call.key)
    weight, spread = dispatch.for_kernels(layout)
    experts = linear.Experts(len(call.ends), call.N)
    product = linear.Product(weight, call.x.dtype, call.activations, experts)
    task, runners = product.task(bucket), {}

    def runner(config: Config) -> Runner:
        if (name := tuple(config.items())) not in runners:
            plan = linear.Plan(product, config, bucket, regular)
            runners[name] = lambda c: plan(c.x, c.bias, spread(c.tensors), c.ends)
        return runners[name]

    name = dispatch.problem_name(f"grouped{experts.number}", layout, call.activations)
    job = Job(
        Problem(name, call.x.dtype, call.N, layout.K, bucket),
        call.x.device,
        schedules.rule(task),
        lambda: schedules.space(task),
        lambda config: runner(config)(call),
        product.sources,
    )
    return job, dispatch.checker(job.run, partial(_reference, call), call.activations), runner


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
    bias = None if bias is None else bias.contiguous()
    call = Call(x, ends.contiguous(), bias, tensors, key, N, activations, backend)
    _check(call)
    (M, K), (pitch, stride) = x.shape, x.stride()
    regular = stride == 1 and not ((K | pitch) & 7 or x.data_ptr() & 15 or pitch >> 22)
    bucket = bucket_of(M)
    case = (*call[4:], x.device, x.dtype, ends.dtype, bias is None or bias.dtype, bucket, regular)
    with launching_on(x.device):
        if (run := _runners.get(case)) is None:
            run = _reference
            if resolve_backend(backend, x.device) == "triton" and M and K:
                job, right, runner = grouped_job(call, bucket, regular)
                run = runner(choose(job, right))
            _runners[case] = run
        if x.is_cpu:  # where looking costs nothing
            _spans(call)
        return run(call)


_operator = torch.library.custom_op("weightpress::grouped_linear", _multiply, mutates_args=())


@_operator.register_fake
def _fake(*arguments: Any) -> torch.Tensor:
    _check(call := Call(*arguments))
    return call.x.new_empty(call.x.shape[0], call.N)


@torch.library.custom_op("weightpress::grouped_gradient", mutates_args=())
def _gradient(
    grad: torch.Tensor, ends: torch.Tensor, tensors: list[torch.Tensor], key: str
) -> torch.Tensor:
    """Decodes one expert at a time."""
    of_x = grad.new_zeros(len(grad), parse(key).K)
    for _, tokens, weight in _experts(
        Call(grad, ends, None, tensors, key, grad.shape[1], None, "")
    ):
        of_x[tokens] = grad[tokens] @ reference.decode(weight, grad.dtype)
    return of_x


@_gradient.register_fake
def _fake_gradient(grad: torch.Tensor, ends: torch.Tensor, tensors: Any, key: str) -> torch.Tensor:
    return grad.new_empty(grad.shape[0], parse(key).K)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    call = Call(*inputs)
    ctx.key, ctx.bias_dtype = call.key, None if call.bias is None else call.bias.dtype
    ctx.save_for_backward(call.ends, *call.tensors)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    (ends, *tensors), of_x, of_bias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        of_x = _gradient(grad, ends, tensors, ctx.key)
    if ctx.needs_input_grad[2]:
        tokens = torch.arange(grad.shape[0], device=grad.device)
        sums = grad.new_zeros(len(ends) + 1, grad.shape[1], dtype=torch.float32)
        sums = sums.index_add(0, (tokens[:, None] >= ends).sum(1), grad.float())
        of_bias = sums[:-1].to(ctx.bias_dtype)
    return of_x, None, of_bias, [None] * len(tensors), None, None, None, None


_operator.register_autograd(_backward, setup_context=_remember)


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

    `offsets` may also begin with a 0. Rows past the last one give zeros.
    """
    if not isinstance(experts, Stack):
        raise InputError(f"grouped_linear needs what stack returns, got {type(experts).__name__}")
    for role, tensor in (("x", x), ("offsets", offsets), ("bias", x if bias is None else bias)):
        if not isinstance(tensor, torch.Tensor):
            require_tensor(tensor, role)
    rows = experts._rows
    dispatch.check_activations(rows._layout, activations)
    ends = offsets[1:] if offsets.shape == (experts.shape[0] + 1,) else offsets
    arguments = (rows._tensors, rows._key, experts.shape[1], activations, require_backend(backend))
    return run(Call(x, ends, bias, *arguments))


def run(call: Call) -> torch.Tensor:
    x, bias = call.x, call.bias
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        call = call._replace(x=x.to(torch.get_autocast_dtype(x.device.type)))
    if not torch.compiler.is_compiling():
        watched = torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
        if not watched and is_plain(call.x) and (bias is None or is_plain(bias)):
            return _multiply(*call)
    y: torch.Tensor = _operator(*call)
    return y
