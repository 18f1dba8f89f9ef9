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


SHARED = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}


class NamedTarget:
    """As much of a driver as compiling takes."""

    def __init__(self, name):
        self.name, self.utils = name, self

    def get_device_properties(self, device):
        return {"multiprocessor_count": 132, "max_shared_mem": SHARED[self.name] << 10}

    def get_current_target(self):
        return TARGETS[self.name]

    def get_current_device(self):
        return list(TARGETS).index(self.name)

    def get_current_stream(self, device):
        return 0


def dump(cubin, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True
        )


def stack_bytes(cubin):
    return int(re.search(r"STACK:(\d+)", dump(cubin, "-res-usage"))[1])


def main_loop(kernel):
    """The machine instructions of the shortest loop that uses the tensor cores."""
    lines = re.findall(
        r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([^;]*);", dump(kernel.asm["cubin"], "-sass")
    )
    code = {int(address, 16): text.strip() for address, text in lines}
    jumps = [
        (int(m[1], 16), end)
        for end, text in code.items()
        if (m := re.match(r"BRA.* 0x(\w+)", text))
    ]
    loops = [[text for at, text in code.items() if start <= at <= end] for start, end in jumps]
    return min(
        (loop for loop in loops if any("MMA." in text for text in loop)), key=len, default=[]
    )


def compile_case(case, arguments, target, whole_space):
    triton.runtime.driver.set_active(NamedTarget(target))
    kernels = []

    def compile_instead(function, grid):
        def run(*args, **kwargs):
            kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
            spills = stack_bytes(kernel.asm["cubin"]) if target == "sm_90" else None
            assert kernel.metadata.shared <= SHARED[target] << 10, (kernel.metadata.shared, kwargs)
            loop = main_loop(kernel) if (target, kernel.name) == ("sm_90", "multiply") else None
            kernels.append({"name": kernel.name, "spill_bytes": spills, "loop": loop})
            for tensor in args:
                if isinstance(tensor, torch.Tensor) and tensor.numel() < 1 << 16:
                    tensor.fill_(tensor.dtype == torch.int64)  # a launcher may read a total back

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
