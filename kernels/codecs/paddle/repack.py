"""Repacks 4-bit codes from Paddle's [K/2, N] input into one of its layouts, in one pass.

A program takes a tile of ROWS by WIDTH codes.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.bits import cdiv
from weightpress.kernels.codecs.paddle.layout import PaddleParams, store_fields, way_column, ways
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate
from weightpress.kernels.common.launch import index_type, launch


@triton.jit
def repack_tiles(
    pairs: Matrix,
    packed_ptr: tl.tensor,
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
    pid_n, pid_k = locate(tl.program_id(0).to(INDEX), per_row)
    n0, k0 = pid_n * ROWS, pid_k * WIDTH
    n = (n0 + tl.arange(0, ROWS))[:, None]
    fields: tl.tuple = ()
    j = tl.arange(0, WIDTH // ways(LAYOUT, BITS))
    for way in tl.static_range(ways(LAYOUT, BITS)):
        k = (k0 + way_column(j, way, LAYOUT, BITS))[None, :]
        pair = tl.load(entry(pairs, n, k >> 1), (n < N) & (k < K))
        fields += (((pair.to(tl.int32) >> 4 * (j & 1)[None, :]) + BIAS) & 0xF,)
    store_fields(packed_ptr, fields, n0, k0, N, K, LAYOUT, BITS)


def repacker(params: PaddleParams, pairs: torch.Tensor) -> Job[torch.Tensor]:
    """The job that repacks `pairs`: int8 [N, K/2], with each even column in a low nibble."""
    N, K = pairs.shape[0], 2 * pairs.shape[1]
    index = index_type(N * K, [pairs])

    def run(config: Config) -> torch.Tensor:
        out, per_row = pairs.new_empty(K // 2, N), cdiv(K, config["WIDTH"])
        args = (as_matrix(pairs), params.words(out), N, K, per_row)
        programs = cdiv(N, config["ROWS"]) * per_row
        launch(repack_tiles, programs, args, INDEX=index, **params.constants, **config)
        return out

    def space() -> list[Config]:
        return combinations(ROWS=(32, 64, 128), WIDTH=(64, 128), num_warps=(4, 8))

    default = {"ROWS": 64, "WIDTH": 64, "num_warps": 4}
    return Job(params.problem("repack", pairs), pairs.device, default, space, run, [repack_tiles])
