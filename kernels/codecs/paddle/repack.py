"""Moves 4-bit codes from Paddle's packed [K/2, N] input into one of its layouts."""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.kernels.codecs.paddle.layout import PaddleParams, store_fields, way_column, ways
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate
from weightpress.kernels.common.launch import cdiv, index_type, launch


@triton.jit
def arrange_tiles(
    pairs: Matrix,
    cells_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    per_row: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    BIAS: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    down, across = locate(tl.program_id(0).to(INDEX), per_row)
    top, left = down * ROWS, across * WIDTH
    n = (top + tl.arange(0, ROWS))[:, None]
    fields: tl.tuple = ()
    j = tl.arange(0, WIDTH // ways(LAYOUT, BITS))
    for way in tl.static_range(ways(LAYOUT, BITS)):
        k = (left + way_column(j, way, LAYOUT, BITS))[None, :]
        pair = tl.load(entry(pairs, n, k >> 1), (n < N) & (k < K))
        fields += (((pair.to(tl.int32) >> 4 * (j & 1)[None, :]) + BIAS) & 0xF,)
    store_fields(cells_ptr, fields, top, left, N, K, LAYOUT, BITS)


def arranger(scheme: PaddleParams, pairs: torch.Tensor) -> Job[torch.Tensor]:
    """The job that stores `pairs`: int8 [N, K/2], with each even column in a low nibble."""
    N, K = pairs.shape[0], 2 * pairs.shape[1]

    def run(config: Config) -> torch.Tensor:
        out, per_row = pairs.new_empty(K // 2, N), cdiv(K, config["WIDTH"])
        launch(
            arrange_tiles,
            cdiv(N, config["ROWS"]) * per_row,
            (as_matrix(pairs), scheme.cells(out), N, K, per_row),
            INDEX=index_type(N * K, [pairs]),
            **scheme.constants,
            **config,
        )
        return out

    def space() -> list[Config]:
        return combinations(ROWS=(32, 64, 128), WIDTH=(64, 128), num_warps=(4, 8))

    rule = {"ROWS": 64, "WIDTH": 64, "num_warps": 4}
    return Job(scheme.problem("arrange", pairs), pairs.device, rule, space, run, [arrange_tiles])
