"""The GPU as the tuner sees it: a name to file timings under, and a clock."""

import functools
from collections.abc import Callable

import torch

# Set in a process that compiles ahead for a GPU, so that look-up follows that GPU's tables.
compiling_for: str | None = None


@functools.cache
def name(device: torch.device) -> str | None:
    """The model name of a real GPU. Where kernels are interpreted or emulated, `compiling_for`."""
    import triton

    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return compiling_for
    return torch.cuda.get_device_name(device)


def capturing() -> bool:
    """Whether a CUDA graph is being captured, which leaves no way to time or check a kernel."""
    return torch.cuda.is_current_stream_capturing()


def time_us(call: Callable[[], object]) -> float:
    """The median time of a call on the current GPU, with L2 cleared before each."""
    import triton

    return 1000 * float(triton.testing.do_bench(call, warmup=5, rep=40, return_mode="median"))
