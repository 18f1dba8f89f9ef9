"""Looks up and reduces bags of rows of a `rowwise` table, in one launch."""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.bits import cdiv
from weightpress.kernels.codecs.rowwise import stored_row
from weightpress.kernels.common.launch import launch, next_power_of_2
from weightpress.kernels.common.numerics import narrow, widen
from weightpress.specs import Tensors


@triton.jit
def _wide(x: tl.tensor) -> tl.tensor:
    return x if x.dtype == tl.float64 else widen(x)


@triton.jit(do_not_specialize=["N", "kept", "num_offsets", "num_indices"])
def reduce_bags(
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    mapping_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    kept: tl.tensor,  # the rows that the table stores
    num_offsets: tl.tensor,
    num_indices: tl.tensor,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,  # the unrolling of the loop over a bag
) -> None:
    """Reduce WIDTH columns of one bag, in fp32 or wider. A pruned row counts as zeros."""
    blocks = tl.cdiv(K, WIDTH)
    bag = (tl.program_id(0) // blocks).to(tl.int64)
    k = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)
    start = tl.maximum(tl.load(offsets_ptr + bag).to(tl.int64), 0)
    has_next = bag + 1 < num_offsets
    end = tl.where(has_next, tl.load(offsets_ptr + bag + 1, has_next), num_indices)
    end = tl.minimum(end.to(tl.int64), num_indices)

    result = _wide(tl.zeros((WIDTH,), out_ptr.dtype.element_ty))
    i = start
    while i < end:
        # The unrolled loads overlap. The sum keeps the order of the bag whatever STEP is.
        for j in tl.static_range(STEP):
            inside = i + j < end
            index = tl.load(indices_ptr + i + j, inside)
            slot, stored = stored_row(mapping_ptr, index, inside, N, kept)
            length = tl.where(stored, K, 0)
            x = _wide(tl.load(table_ptr + slot.to(tl.int64) * K + k, k < length, 0.0))
            if weights_ptr is not None:
                x *= _wide(tl.load(weights_ptr + i + j, inside, 0.0))
            if MODE == "max":
                larger = tl.where((x > result) | (x != x), x, result)
                result = tl.where(inside, tl.where(i + j == start, x, larger), result)
            else:
                result += x
        i += STEP

    if MODE == "max":
        result += 0.0  # turns -0.0 into +0.0, so that the order of equal zeros cannot show
    elif MODE == "mean":
        count = tl.maximum(end - start, 1).to(result.dtype)
        result = result / count if result.dtype == tl.float64 else tl.math.div_rn(result, count)
    if result.dtype != tl.float64:
        result = narrow(result, out_ptr.dtype.element_ty)
    tl.store(out_ptr + bag * K + k, result, k < K)


def job(
    tensors: Tensors,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
    mode: str,
    out: torch.Tensor,
) -> Job[torch.Tensor]:
    """The job that fills `out`, a row to a bag. Every tensor must be contiguous."""
    table, mapping = tensors["weight"], tensors["mapping"]
    bags, K = out.shape

    def run(config: Config) -> torch.Tensor:
        width = min(next_power_of_2(K), 256 * config["num_warps"])
        args = (out, table, mapping, indices, offsets, weights)
        sizes = (len(mapping), K, len(table), len(offsets), len(indices))
        launch(reduce_bags, bags * cdiv(K, width), args + sizes, MODE=mode, WIDTH=width, **config)
        return out

    def space() -> list[Config]:
        return combinations(STEP=(2, 4, 8), num_warps=(1, 2, 4))

    problem = Problem(f"rowwise.bag.{mode}", out.dtype, len(mapping), K, next_power_of_2(bags))
    return Job(problem, out.device, {"STEP": 4, "num_warps": 1}, space, run, [reduce_bags])
