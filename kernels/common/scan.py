"""An exclusive prefix sum, which turns a sparse format's counts into offsets."""

import torch
import triton
import triton.language as tl

from weightpress.kernels.common.launch import launch

_BLOCK = 4096


@triton.jit(do_not_specialize=["total"])
def scan_counts(
    counts_ptr: tl.tensor, starts_ptr: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # There is one count to thousands of weights, so each program can afford to add up all the
    # blocks before its own, and none waits for another.
    first = tl.program_id(0) * BLOCK
    earlier = tl.zeros((BLOCK,), tl.int64)
    block = first
    while block > 0:
        block -= BLOCK
        earlier += tl.load(counts_ptr + block + tl.arange(0, BLOCK))
    i = first + tl.arange(0, BLOCK)
    counts = tl.load(counts_ptr + i, i < total, 0)
    tl.store(starts_ptr + i, tl.sum(earlier, 0) + (tl.cumsum(counts, 0) - counts), i <= total)


def exclusive_sum(counts: torch.Tensor) -> torch.Tensor:
    """The exclusive prefix sum of int32 `counts` (each below 2**19), then their total: int64."""
    total = counts.numel()
    starts = counts.new_empty(total + 1, dtype=torch.int64)
    launch(scan_counts, total // _BLOCK + 1, (counts, starts, total), BLOCK=_BLOCK, num_warps=16)
    return starts
