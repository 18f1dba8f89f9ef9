"""Looks up bf16 rows in the compute layout of `lossless`, which a tied output head shares."""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.bits import cdiv
from weightpress.kernels.common.addressing import locate
from weightpress.kernels.common.launch import launch
from weightpress.kernels.gemm.outliers import insert_outliers
from weightpress.specs import Tensors


@triton.jit(do_not_specialize=["N", "k_tiles"])
def gather_rows(
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    codes_ptr: tl.tensor,  # bytes, as are the next two
    nibbles_ptr: tl.tensor,  # None if the weight is stored as plain bf16
    bases_ptr: tl.tensor,
    outliers_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k_tiles: tl.tensor,
    STEPS: tl.constexpr,  # K tiles for each program
) -> None:
    token, part = locate(tl.program_id(0), tl.cdiv(k_tiles, STEPS))
    index = tl.load(indices_ptr + token).to(tl.int64)
    n, k = tl.minimum(tl.maximum(index, 0), N - 1), part * (128 * STEPS) + tl.arange(0, 128 * STEPS)
    block, row = (n >> 4) * k_tiles + (k >> 7), n & 15
    # A vector has a word in each quad of each plane (see `kernels/gemm/__init__.py`), and
    # one word of nibbles.
    vector = row * 16 + (k >> 1 & 3) * 4 + (k >> 5 & 3)
    quad, byte = k >> 4 & 1, (k >> 2 & 2) + (k & 1)
    codes_ptr += block * (4096 if nibbles_ptr is None else 2048) + quad * 1024 + vector * 4 + byte
    if nibbles_ptr is None:
        high = tl.load(codes_ptr + 2048, k < K).to(tl.int32)
    else:
        nibbles = tl.load(nibbles_ptr + block * 1024 + vector * 4 + byte, k < K)
        nibble = nibbles.to(tl.int32) >> 4 * quad
        base = tl.load(bases_ptr + block * 16 + (row & 3) * 4 + (row >> 2), k < K)
        high = (nibble & 7) + base | (nibble & 8) << 4
    w = (high << 8 | tl.load(codes_ptr, k < K)).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    if nibbles_ptr is not None:
        first = (n >> 7) * k_tiles + part * STEPS
        last = first + tl.minimum(STEPS, k_tiles - part * STEPS) - 1
        w = insert_outliers(w, outliers_ptr, first, last, n + k * 0, k)
    out_ptrs = out_ptr + token.to(tl.int64) * K + k
    tl.store(out_ptrs, tl.where(index + k * 0 == n, w, tl.zeros_like(w)), k < K)


def job(parts: Tensors, N: int, indices: torch.Tensor, out: torch.Tensor) -> Job[torch.Tensor]:
    """Fill the contiguous `out`. An index outside the table gives zeros."""
    K, k_tiles = out.shape[1], parts["codes"].shape[1]
    planes = [
        parts[n].view(torch.uint8) if n in parts else None for n in ("codes", "masks", "starts")
    ]

    def run(config: Config) -> torch.Tensor:
        args = (out, indices, *planes, parts.get("outliers"), N, K, k_tiles)
        launch(gather_rows, len(indices) * cdiv(k_tiles, config["STEPS"]), args, **config)
        return out

    def space() -> list[Config]:
        return combinations(STEPS=(2, 4, 8), num_warps=(2, 4))

    problem = Problem("lossless.lookup", out.dtype, len(indices), K)
    return Job(problem, out.device, {"STEPS": 4, "num_warps": 4}, space, run, [gather_rows])
