"""The decoder of Paddle's formats, in one pass.

A program takes a tile of ROWS by WIDTH. A tile lies inside one group, so each row has one scale.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.bits import cdiv
from weightpress.kernels.codecs.paddle.layout import PaddleParams, is_transposed, load_codes
from weightpress.kernels.codecs.vectors import launch_tiles
from weightpress.kernels.common.addressing import Matrix, block_indices, entry, locate
from weightpress.kernels.common.numerics import difference, narrow, widen
from weightpress.specs import Tensors


@triton.jit
def decode_tiles(
    out: Matrix,
    packed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    N: tl.tensor,
    per_row: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    BIAS: tl.constexpr,
    GROUP: tl.constexpr,  # 0 for whole rows
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pid_n, pid_k = locate(tl.program_id(0).to(INDEX), per_row)
    n0, k0 = pid_n * ROWS, pid_k * WIDTH
    codes = load_codes(packed_ptr, n0, k0, N, out.K, ROWS, WIDTH, LAYOUT, BITS, BIAS)
    if GROUP > 0:
        scales_ptr += k0 // GROUP * N
    scale_row = block_indices(pid_n, ROWS, INDEX)
    scale = widen(tl.load(scales_ptr + scale_row, scale_row < N))
    values = difference(codes, tl.zeros_like(codes)) * scale[:, None]
    n, k = (n0 + tl.arange(0, ROWS))[:, None], (k0 + tl.arange(0, WIDTH))[None, :]
    tl.store(entry(out, n, k), narrow(values, out.ptr.dtype.element_ty), (n < N) & (k < out.K))


def decoder(params: PaddleParams, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    args = (params.words(tensors["weight"]), tensors["scale"])
    constants = {**params.constants, "GROUP": params.group or 0}

    def run(config: Config) -> torch.Tensor:
        per_row = cdiv(out.shape[1], config["WIDTH"])
        launch_tiles(decode_tiles, out, args, per_row, **constants, **config)
        return out

    def space() -> list[Config]:
        widths = [width for width in (64, 128, 256, 512) if width <= (params.group or width)]
        configs = combinations(ROWS=(16, 32, 64, 128), WIDTH=widths, num_warps=(4, 8))
        return [c for c in configs if 8 <= c["ROWS"] * c["WIDTH"] // (32 * c["num_warps"]) <= 64]

    # If the codes or the output are contiguous along N, take 64 rows: even at 4 bits, they fill
    # a 32-byte sector.
    along_n = params.layout == "sm70" or is_transposed(out)
    width = 64 if along_n else params.group or 256
    default = {"ROWS": 4096 // width, "WIDTH": width, "num_warps": 4}
    return Job(params.problem("decode", out), out.device, default, space, run, [decode_tiles])
