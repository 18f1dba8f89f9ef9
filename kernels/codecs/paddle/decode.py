"""The decoder of Paddle's formats: a tile to a program, inside one group."""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.kernels.codecs.paddle.layout import PaddleParams, is_transposed, load_codes
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate, run_of
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch
from weightpress.kernels.common.numerics import difference, narrow, widen


@triton.jit
def decode_tiles(
    out: Matrix,
    cells_ptr: tl.tensor,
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
    down, across = locate(tl.program_id(0).to(INDEX), per_row)
    top, left = down * ROWS, across * WIDTH
    codes = load_codes(cells_ptr, top, left, N, out.K, ROWS, WIDTH, LAYOUT, BITS, BIAS)
    if GROUP > 0:
        scales_ptr += left // GROUP * N
    owner = run_of(down, ROWS, INDEX)
    scale = widen(tl.load(scales_ptr + owner, owner < N))
    values = difference(codes, tl.zeros_like(codes)) * scale[:, None]
    n, k = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, WIDTH))[None, :]
    tl.store(entry(out, n, k), narrow(values, out.ptr.dtype.element_ty), (n < N) & (k < out.K))


def decoder(scheme: PaddleParams, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    N, K = out.shape

    def run(config: Config) -> torch.Tensor:
        per_row = cdiv(K, config["WIDTH"])
        launch(
            decode_tiles,
            cdiv(N, config["ROWS"]) * per_row,
            (as_matrix(out), scheme.cells(tensors["weight"]), tensors["scale"], N, per_row),
            GROUP=scheme.group or 0,
            INDEX=index_type(N * K, [out]),
            **scheme.constants,
            **config,
        )
        return out

    def space() -> list[Config]:
        widths = [width for width in (64, 128, 256, 512) if width <= (scheme.group or width)]
        configs = combinations(ROWS=(16, 32, 64, 128), WIDTH=widths, num_warps=(4, 8))
        return [c for c in configs if 8 <= c["ROWS"] * c["WIDTH"] // (32 * c["num_warps"]) <= 64]

    # Where either side runs along N, 64 rows make whole sectors even of nibbles.
    tall = scheme.layout == "sm70" or is_transposed(out)
    width = 64 if tall else scheme.group or 256
    rule = {"ROWS": 4096 // width, "WIDTH": width, "num_warps": 4}
    return Job(scheme.problem("decode", out), out.device, rule, space, run, [decode_tiles])
