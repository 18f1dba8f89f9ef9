"""Compiles kernels for a named GPU that need not be present, and reads their resource usage."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from weightpress.autotune.targets import Target
from weightpress.kernels.common import launch


class _Driver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target: Target) -> None:
        self.target, self.utils = target, self

    def get_device_properties(self, device: Target) -> dict[str, int]:
        return {"multiprocessor_count": device.processors, "max_shared_mem": device.shared}

    def get_current_target(self) -> Any:
        if self.target.name.startswith("sm_"):
            return GPUTarget("cuda", int(self.target.name[3:]), 32)
        return GPUTarget("hip", self.target.name, 64 if self.target.name.startswith("gfx9") else 32)

    def get_current_device(self) -> Target:
        return self.target  # Triton uses this only as the key of a cache

    def get_current_stream(self, device: Target) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


@contextmanager
def compiling(target: Target) -> Iterator[list[Any]]:
    """Make launches only compile, and list their kernels. The stub driver stays active after."""
    triton.runtime.driver.set_active(_Driver(target))
    kernels: list[Any] = []

    def compile_only(kernel: Any, programs: int, args: tuple[Any, ...], options: Any) -> None:
        kernels.append(kernel.run(*args, grid=(programs,), warmup=True, **options))
        for tensor in args:  # a launcher may read a total or a flag back
            if isinstance(tensor, torch.Tensor) and (tensor.ndim == 1 or tensor.numel() < 1 << 16):
                tensor.fill_(tensor.dtype == torch.int64)

    launch.compile_instead = compile_only
    try:
        yield kernels
    finally:
        launch.compile_instead = None


def current_target() -> Target:
    """The current GPU, for another process to compile for."""
    backend, _, arch = launch.describe_driver().partition(" ")
    return Target(f"sm_{arch}" if backend == "cuda" else arch, *launch.device_properties()[:2])


def build_launcher(kernel: Any) -> None:
    """Fill Triton 3.6's cache of C launchers, which it would else compile at the first launch."""
    if triton.__version__.startswith("3.6.") and "cubin" in kernel.asm:
        from triton.backends.nvidia.driver import CudaLauncher

        with suppress(AssertionError):  # there is no CUDA driver to link with
            CudaLauncher(kernel.src, kernel.metadata)


class Resources(NamedTuple):
    registers: int
    spill_bytes: int
    shared_bytes: int


def resources(kernel: Any) -> Resources:
    if "cubin" in kernel.asm:
        text, names = dump(kernel, "-res-usage"), ("REG", "STACK")
    else:
        text, names = kernel.asm["amdgcn"], (r"\.vgpr_count", r"\.private_segment_fixed_size")
    registers, spills = (int(re.findall(rf"{name}: *(\d+)", text)[0]) for name in names)
    return Resources(registers, spills, kernel.metadata.shared)


def machine_code(kernel: Any) -> dict[str, str]:
    """A compiled kernel's assembly, by the usual suffix of its file."""
    if "cubin" in kernel.asm:
        return {"ptx": kernel.asm["ptx"], "sass": dump(kernel, "-sass")}
    return {"amdgcn": kernel.asm["amdgcn"]}


def dump(kernel: Any, flag: str) -> str:
    """The output of `cuobjdump` with this flag, for a compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
