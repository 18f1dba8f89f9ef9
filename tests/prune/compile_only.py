"""Compiles the pruning kernels for one named target, with no GPU, and prints what they spill."""

import json
import sys

import torch
import triton
from triton.runtime.jit import JITFunction

from tests.compile_only import NamedTarget, stack_bytes
from weightpress.kernels.block_norm import masker

# dtype, shape, block, zeros, square
CASES = [
    (torch.bfloat16, (4, 4096), (1, 4), 2, True),
    (torch.float16, (4, 4096), (1, 1), 1, True),
    (torch.float32, (9, 1019), (4, 4), 16, False),
    (torch.float64, (9, 1019), (3, 5), 7, True),
    (torch.float32, (128, 128), (64, 64), 100, False),
]


def main(target, full):
    triton.runtime.driver.set_active(NamedTarget(target))
    kernels = {}

    def compile_instead(function, grid):
        def run(*args, **kwargs):
            kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
            if kernel.hash not in kernels:
                spills = stack_bytes(kernel.asm["cubin"]) if target == "sm_90" else 0
                kernels[kernel.hash] = (kernel.name, spills)

        return run

    JITFunction.__getitem__ = compile_instead
    for i, (dtype, shape, block, zeros, square) in enumerate(CASES if full else CASES[:1]):
        job = masker(torch.zeros(shape, dtype=dtype), block, 2, zeros, square)
        for config in job.candidates() if full and i == 0 else [job.rule]:
            job.run(config)
    print(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "True")
