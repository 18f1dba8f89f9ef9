"""Lets a kernel start while the one before it ends: Hopper's programmatic dependent launch.

A small matmul spends a third of its time starting and finishing, with the memory bus idle. Launched
with `DeviceProperties.overlap`, it can work out its addresses and prefetch its weights meanwhile:

    previous kernel   | main loop | epilogue |
                                  ^ release_next_kernel
    this kernel                   | prefetch | main loop ...
                                             ^ await_previous_kernel returns

Before `await_previous_kernel` a kernel may neither load nor store. A prefetch is only a hint, so
it is safe even while the weights are being written. On other GPUs both functions do nothing.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.numerics import has_ptx


@triton.jit
def await_previous_kernel() -> None:
    """Wait until the stream's earlier kernels have ended, and their stores are visible."""
    if has_ptx(9, 0):
        tl.extra.cuda.gdc_wait()


@triton.jit
def release_next_kernel() -> None:
    """Let the next kernel start, once every program of this one has come here.

    Call it late. Programs that are placed while the SMs are still full are spread unevenly.
    """
    if has_ptx(9, 0):
        tl.extra.cuda.gdc_launch_dependents()
