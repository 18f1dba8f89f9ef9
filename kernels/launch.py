"""The host side of every launch: which driver runs it, on which device, with which options."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import numpy
import torch
import triton
import triton.language as tl

from weightpress.errors import BackendError

Tensors = dict[str, torch.Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
INT32_SAFE = 2**31 - 2**20  # the margin covers lanes of the last program that lie past the end


def require_driver(device: torch.device) -> None:
    """Raise unless Triton can run kernels on tensors of this device."""
    if device.type in ("cpu", "cuda") and triton.knobs.runtime.interpret:
        return
    try:
        served = triton.runtime.driver.active.get_active_torch_device()
    except RuntimeError as error:
        raise BackendError(
            "backend 'triton' needs a GPU, and Triton found no driver. Use backend 'torch', "
            "or set TRITON_INTERPRET=1 to run the kernels slowly on the CPU"
        ) from error
    if served.type != device.type:
        raise BackendError(
            f"backend 'triton' needs tensors on {served.type}, got them on {device}. "
            "Move them, or use backend 'torch'"
        )


def describe_driver() -> str:
    """What runs the kernels, for a bug report."""
    if triton.knobs.runtime.interpret:
        return "interpreter"
    target = triton.runtime.driver.active.get_current_target()
    return f"{target.backend} {target.arch}"


def launch(kernel: Any, programs: int, args: tuple[Any, ...], **options: Any) -> None:
    """Launch on a flat grid. Fusing a multiply into an add would change bytes, so it is off."""
    # The interpreter computes with numpy, which would warn about lanes that are masked off.
    with numpy.errstate(all="ignore") if triton.knobs.runtime.interpret else nullcontext():
        kernel[(programs,)](*args, enable_fp_fusion=False, **options)


def index_type(count: int, tensors: Iterable[torch.Tensor]) -> tl.dtype:
    """The cheapest integer type that can count to `count` and reach every element of `tensors`."""
    for tensor in tensors:
        reach = sum(
            n * step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1
        )
        count = max(count, reach)
    return tl.int32 if count < INT32_SAFE else tl.int64


def integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers; of a 16-byte element, the first of its two."""
    if tensor.element_size() == 16:
        tensor = torch.view_as_real(tensor)[..., 0]
    return tensor.view(_INTEGERS[tensor.element_size()])


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
