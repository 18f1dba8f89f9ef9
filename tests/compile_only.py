"""Compiles what a case launches for named targets, with no GPU, and prints a JSON report.

It runs as a process of its own, because Triton's interpreter and compiler cannot share one.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests import compile_cases

TARGETS = {f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 89, 90, 100, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


class NamedTarget:
    """As much of a driver as compiling takes."""

    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return TARGETS[self.name]

    def get_current_device(self):
        return list(TARGETS).index(self.name)

    def get_current_stream(self, device):
        return 0


def stack_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def compile_case(case, arguments, target, whole_space):
    triton.runtime.driver.set_active(NamedTarget(target))
    kernels = []

    def compile_instead(function, grid):
        def run(*args, **kwargs):
            kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
            spills = stack_bytes(kernel.asm["cubin"]) if target == "sm_90" else None
            kernels.append({"name": kernel.name, "spill_bytes": spills})
            for tensor in args:
                if isinstance(tensor, torch.Tensor):
                    tensor.zero_()  # a launcher may read a total back

        return run

    JITFunction.__getitem__ = compile_instead
    for job in getattr(compile_cases, case)(*arguments):
        for config in job.candidates() if whole_space else [job.rule]:
            job.run(config)
    return kernels


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = {"kernels": compile_case(**json.loads(line))}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)
