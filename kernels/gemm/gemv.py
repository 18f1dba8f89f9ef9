"""The matmul for up to 8 tokens, in which the warps of one program split K among themselves.

`kernel.py` splits K among programs, which must then meet in global memory, and that takes as long
as reading a small weight. Here a program takes only 16 or 32 rows, so there are enough programs
without it. Its warps work *abreast* on adjacent K tiles, and add up their sums in shared memory:

                  W [N, K], with four warps
        +------+------+------+------+------+------+-
   ROWS |warp 0|warp 1|warp 2|warp 3|warp 0|warp 1| ...
        +------+------+------+------+------+------+-
        |     one pass of the loop  |

Each warp needs its own columns of x, so the dot is a batch of `mma`, not a `wgmma`.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.overlap import await_previous_kernel, release_next_kernel
from weightpress.kernels.common.words import dot, pipelined_range
from weightpress.kernels.gemm.epilogue import scale_rows, store_tile
from weightpress.kernels.gemm.tile_decoder import float_tile, prefetch_start
from weightpress.kernels.gemm.tile_loads import CodePtrs, TileCoord
from weightpress.kernels.gemm.tile_params import load_scales, scale_tile


@triton.jit
def _by_warp(tile: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """[(row block, warp, 16 rows), columns] becomes [warp, rows, columns]."""
    BLOCKS: tl.constexpr = tile.shape[0] // (16 * WARPS)
    tile = tl.permute(tl.reshape(tile, BLOCKS, WARPS, 16, tile.shape[1]), 1, 0, 2, 3)
    return tl.reshape(tile, WARPS, 16 * BLOCKS, tile.shape[3])


@triton.jit
def _batched_dot(w: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + w @ x`, for w [warps, rows, 128] and x [warps, 128, 8].

    For `mma`, Triton gives a lane four adjacent columns, where the blocks give it two pairs that
    lie 8 apart. Renumbering the columns of both operands keeps the weights in their threads.
    """
    WARPS: tl.constexpr = w.shape[0]
    w = tl.permute(tl.reshape(w, WARPS, w.shape[1], 8, 2, 4, 2), 0, 1, 2, 4, 3, 5)
    x = tl.permute(tl.reshape(x, WARPS, 8, 2, 4, 2, 8), 0, 1, 3, 2, 4, 5)
    return dot(tl.reshape(w, WARPS, w.shape[1], 128), tl.reshape(x, WARPS, 128, 8), total)


@triton.jit(
    do_not_specialize=["M", "x_stride", "k_vectors", "stored", "k_tiles"],
    do_not_specialize_on_alignment=["bias_ptr"],
)
def fused_gemv(
    x_ptr: tl.tensor,  # the arguments are those of `fused_matmul`
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,  # these three are None: the storage is "plain"
    starts_ptr: tl.tensor,
    outliers_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    row_map_ptr: tl.tensor,
    N: tl.tensor,
    k_vectors: tl.tensor,
    stored: tl.tensor,
    k_tiles: tl.tensor,  # a multiple of WARPS
    DECODER: tl.constexpr,
    INDEX: tl.constexpr,
    STAGES: tl.constexpr,
    WARPS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,  # 1, 2, 4 or 8, and at least M
    LATE: tl.constexpr,
) -> None:
    """Compute ROWS rows of y.T."""
    tl.static_assert(masks_ptr is None)
    X: tl.constexpr = x_ptr.dtype.element_ty
    first, last = tl.program_id(0) * (ROWS // 16), (stored - 1) >> 4
    start = TileCoord(first, last, 0, k_tiles)
    prefetch_start(codes_ptr, scales_ptr, start, k_tiles, DECODER, ROWS, WARPS)
    await_previous_kernel()

    token = tl.arange(0, TOKENS)[None, None, :]
    column = tl.arange(0, WARPS)[:, None, None] * 128 + tl.arange(0, 128)[None, :, None]
    x_ptr += token.to(INDEX) * x_stride * 8 + column
    acc, end = tl.zeros((WARPS, ROWS, 8), tl.float32), k_tiles
    if row_map_ptr is not None:
        end = tl.where(first <= last, end, WARPS)
    code_ptrs = CodePtrs(codes_ptr, masks_ptr, starts_ptr)
    tl.assume(end > 0)
    for k_tile in pipelined_range(tl.zeros_like(end), end, WARPS, num_stages=STAGES):
        coord = TileCoord(first, last, k_tile, k_tiles, WARPS)
        words = DECODER.load(code_ptrs, coord, ROWS * WARPS, DECODER.WORDS, STAGES)
        w = float_tile(words, None if LATE else scales_ptr, zeros_ptr, coord, DECODER, X)
        mask = token < M
        if k_vectors is not None:
            mask &= column < k_vectors * 8 - k_tile * 128
        # An `mma` takes 8 tokens. Fewer are repeated, which costs no shared memory.
        x = tl.load(x_ptr + k_tile * 128, mask, 0)[:, :, None, :]
        x = tl.reshape(tl.broadcast_to(x, WARPS, 128, 8 // TOKENS, TOKENS), WARPS, 128, 8)
        if LATE:
            scales = scale_tile(
                load_scales(scales_ptr, coord, 0, DECODER, ROWS * WARPS), DECODER, 8
            )
            product = _batched_dot(_by_warp(w, WARPS), x, tl.zeros_like(acc))
            acc = tl.fma(product, _by_warp(scales, WARPS), acc)
        else:
            acc = _batched_dot(_by_warp(w, WARPS), x, acc)
    release_next_kernel()

    y = scale_rows(tl.sum(acc, 0), scales_ptr, global_scale_ptr, start, DECODER)
    m = tl.arange(0, 8)[None, :]
    store_tile(y, y_ptr, bias_ptr, row_map_ptr, tl.program_id(0), m, m < M, N, stored)
