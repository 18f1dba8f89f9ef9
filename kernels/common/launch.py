"""The host side of every launch: the driver, the GPU's properties, and launch options."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy
import torch
import triton
import triton.language as tl

from weightpress.bits import INTEGERS
from weightpress.errors import BackendError

INT32_SAFE = 2**31 - 2**20  # the margin covers lanes of the last program that lie past the end

# `FastLauncher` uses a private interface, which these versions share.
_KNOWN_TRITON = triton.__version__.split(".")[:2] in [["3", minor] for minor in "6789"]
_KNOBS = triton.knobs.runtime

compile_instead: Any = None  # replaces every launch while `offline.compiling` is active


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


def launch(kernel: Any, programs: int, args: tuple[Any, ...], **options: Any) -> Any:
    """Launch on a 1-D grid. FMA fusion is off, because it would change encoded bytes."""
    options["enable_fp_fusion"] = False
    if compile_instead is not None:
        return compile_instead(kernel, programs, args, options)
    # The interpreter computes with numpy, which would warn about lanes that are masked off.
    with numpy.errstate(all="ignore") if triton.knobs.runtime.interpret else nullcontext():
        return kernel[(programs,)](*args, **options)


class FastLauncher:
    """A kernel with fixed options, which from its second launch on skips Triton's dispatch.

    That dispatch takes longer than a small matmul. In return, all launches must agree in what
    Triton specializes on: dtypes, Nones, and the alignment of pointers and integers.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._kernel, self._options = kernel, options
        self._compiled: Any = None  # keeps its code loaded
        self._run: Any = None
        self._header: tuple[Any, ...] = ()
        self._constants: list[Any] = []

    def __call__(self, programs: int, stream: int, args: tuple[Any, ...]) -> None:
        """`stream` is the current one, from `workspace.stream_of`."""
        enter, leave = _KNOBS.launch_enter_hook, _KNOBS.launch_exit_hook
        profiled = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        if self._run is not None and not profiled:
            self._run(programs, 1, 1, stream, *self._header, *args, *self._constants)
            return
        compiled = launch(self._kernel, programs, args, **self._options)
        if isinstance(compiled, triton.compiler.CompiledKernel) and _KNOWN_TRITON:
            self._constants = [self._options[name] for name in self._kernel.arg_names[len(args) :]]
            self._header = (compiled.function, compiled.packed_metadata, None, None, None)
            self._compiled, self._run = compiled, compiled.run


class DeviceProperties(NamedTuple):
    """What a default configuration needs to know of a GPU."""

    processors: int  # SMs, or compute units
    shared: int  # bytes of shared memory for one program
    fp8: bool  # whether `words.dot` multiplies e4m3 without widening it
    wgmma: bool  # whether it is a Hopper, which multiplies a left operand straight from registers
    mma: bool  # whether it is an NVIDIA GPU whose warps multiply 16-bit floats on tensor cores
    overlap: dict[str, bool]  # the launch options for a kernel that uses `overlap`


def device_properties() -> DeviceProperties:
    """The properties of the current device. The interpreter passes for an H100."""
    if triton.knobs.runtime.interpret:
        return DeviceProperties(132, 227 << 10, True, True, True, {})
    driver = triton.runtime.driver.active
    facts = driver.utils.get_device_properties(driver.get_current_device())
    target = driver.get_current_target()
    arch = target.arch if target.backend == "cuda" else 0
    processors, shared = facts["multiprocessor_count"], facts["max_shared_mem"]
    overlap = {"launch_pdl": True} if arch >= 90 else {}
    return DeviceProperties(processors, shared, arch >= 89, arch == 90, arch >= 80, overlap)


def index_type(count: int, tensors: Iterable[torch.Tensor]) -> tl.dtype:
    """The cheapest integer type that can count to `count` and reach every element of `tensors`."""
    for tensor in tensors:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        count = max(count, sum(size * stride for size, stride in axes if size > 1))
    return tl.int32 if count < INT32_SAFE else tl.int64


def integers(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers of the same width. complex128 gives its real parts."""
    if tensor.element_size() == 16:
        tensor = torch.view_as_real(tensor)[..., 0]
    return tensor.view(INTEGERS[tensor.element_size()])


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
