"""`linear`, the torch operator `weightpress::linear`, and the fast path for plain eager calls."""

from typing import Any

import torch
from torch.autograd import forward_ad

from weightpress.backends import Backend, require_backend
from weightpress.errors import InputError
from weightpress.kernels.gemm.layout import parse
from weightpress.matmul import dispatch
from weightpress.packed import Packed, require_tensor
from weightpress.prepared import Prepared, prepare

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@torch.library.custom_op("weightpress::linear", mutates_args=())
def _multiply(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: list[torch.Tensor],
    key: str,
    activations: str | None,
    backend: str,
) -> torch.Tensor:
    y = dispatch.multiply(x, bias, tensors, key, activations, backend)
    # If autograd knew of a view, it would forbid changing the result in place.
    fresh: torch.Tensor = torch.ops.aten._unsafe_view(y, y.shape)
    return fresh


_decode = torch.library.custom_op("weightpress::decode", dispatch.decode, mutates_args=())


@_multiply.register_fake
def _fake_multiply(*arguments: Any) -> Any:
    x, bias, tensors, key, activations, _ = arguments
    layout = parse(key)
    dispatch.check(x, bias, tensors[0].device, layout, activations)
    return x.new_empty((*x.shape[:-1], layout.N))


@_decode.register_fake
def _fake_decode(
    tensors: list[torch.Tensor], key: str, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    return tensors[0].new_empty((parse(key).N, parse(key).K), dtype=dtype)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, bias, tensors, ctx.key, _, ctx.backend = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    """The rounding of 8-bit activations passes gradients straight through."""
    tensors, grad_x, grad_bias = list(ctx.saved_tensors), None, None
    if ctx.needs_input_grad[0]:
        grad_x = grad @ _decode(tensors, ctx.key, grad.dtype, ctx.backend)
    if ctx.needs_input_grad[1]:
        grad_bias = grad[None].sum(list(range(grad.ndim)), dtype=torch.float32).to(ctx.bias_dtype)
    return grad_x, grad_bias, [None] * len(tensors), None, None, None


_multiply.register_autograd(_backward, setup_context=_setup_context)


def linear(
    x: torch.Tensor,
    weight: Prepared | Packed,
    bias: torch.Tensor | None = None,
    *,
    activations: str | None = None,
    backend: Backend = "auto",
) -> torch.Tensor:
    """`x @ weight.T + bias`, summed in fp32 and rounded to the dtype of `x`.

    `activations` first rounds each token to "int8" or "fp8", or each 128 of its elements to
    "fp8-block". A `Packed` weight is prepared anew on every call.
    """
    if not isinstance(weight, Prepared):
        if not isinstance(weight, Packed):
            raise InputError(f"linear needs a Prepared weight, got {type(weight).__name__}")
        weight = prepare(weight, backend=backend)
    return call(x, bias, weight._tensors, weight._key, activations, backend)


def call(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: list[torch.Tensor],
    key: str,
    activations: str | None,
    backend: str,
) -> torch.Tensor:
    """`linear` for a layout's tensors and key, which is how the modules hold a weight."""
    if not (isinstance(x, torch.Tensor) and (bias is None or isinstance(bias, torch.Tensor))):
        raise InputError(
            f"x and bias must be tensors, got {type(x).__name__}, {type(bias).__name__}"
        )
    if not (isinstance(backend, str) and (activations is None or isinstance(activations, str))):
        dispatch.check_activations(parse(key), activations)
        require_backend(backend)
    x = autocast(x)
    multiply = dispatch.multiply if is_direct(x, bias) else _multiply
    y: torch.Tensor = multiply(x, bias, tensors, key, activations, backend)
    return y


def autocast(x: torch.Tensor) -> torch.Tensor:
    if torch._C._is_any_autocast_enabled() and x.is_floating_point():
        kind = x.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
    return x


def is_direct(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether a call can skip torch's dispatcher, which costs more than a small matmul."""
    if torch.compiler.is_compiling():
        return False
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise InputError("linear supports neither forward-mode gradients nor torch.func")
    if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return False
    return _is_plain(x) and (bias is None or _is_plain(bias))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read the tensor's memory as it is, and autograd does not track it."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        require_tensor(tensor, "the input of linear")
    tracked = tensor.requires_grad and torch.is_grad_enabled()
    return type(tensor) in _PLAIN and not (tracked or tensor.is_meta or tensor.is_neg())
