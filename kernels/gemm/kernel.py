"""The fused matmul, and a kernel that dequantizes a whole weight with the same tile decoders.

The package's docstring draws the grid and the layout of a block.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import locate
from weightpress.kernels.common.numerics import narrow
from weightpress.kernels.common.overlap import await_previous_kernel, release_next_kernel
from weightpress.kernels.common.words import dot, load_operand, pipelined_range, protect_operands
from weightpress.kernels.gemm import tile_decoder
from weightpress.kernels.gemm.epilogue import scale_rows, store_tile
from weightpress.kernels.gemm.outliers import add_outliers, insert_outliers
from weightpress.kernels.gemm.split_k import reduce_partials, store_partial
from weightpress.kernels.gemm.tile_decoder import float_tile
from weightpress.kernels.gemm.tile_loads import CodePtrs, TileCoord
from weightpress.kernels.gemm.tile_params import load_scales, scale_tile


@triton.jit
def _load_x(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    m_mask: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load the [WIDTH, tokens] tile of x.T at column `k`. K is None if it needs no mask."""
    columns = tl.arange(0, WIDTH)[:, None]
    if K is not None:
        m_mask &= columns < K - k
    return load_operand(x_ptr + tl.cast(k, tl.uint32) + (rows + columns), m_mask)


@triton.jit
def _find_expert(
    ends_ptr: tl.tensor, M: tl.tensor, pid_m: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For tile `pid_m`: its expert, its first token, and the end of that expert's tokens.

    Each expert starts a new tile. Tokens past the last end get the expert number EXPERTS, and a
    tile past all tokens gets an empty range.
    """
    e = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
    ends = tl.where(e < EXPERTS, tl.load(ends_ptr + e, e < EXPERTS, 0), M)
    starts = tl.load(ends_ptr + e - 1, (e > 0) & (e <= EXPERTS), 0)
    ends = tl.minimum(tl.maximum(ends, 0), M).to(tl.int32)
    starts = tl.minimum(tl.maximum(starts, 0), M).to(tl.int32)
    tiles = tl.where(e <= EXPERTS, tl.cdiv(tl.maximum(ends - starts, 0), TOKENS), 0)
    local_tile = pid_m - (tl.cumsum(tiles, 0) - tiles)
    here = (local_tile >= 0) & (local_tile < tiles)
    first = tl.sum(tl.where(here, starts + local_tile * TOKENS, 0))
    return tl.sum(tl.where(here, e, 0)), first, tl.sum(tl.where(here, ends, 0))


@triton.jit(
    do_not_specialize=["M", "x_stride", "m_tiles", "splits", "k_vectors", "stored", "k_tiles"],
    do_not_specialize_on_alignment=["bias_ptr", "counters_ptr", "ends_ptr"],
)
def fused_matmul(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,  # [M], or [k_tiles, M] if X_BLOCK_SCALES; None for float x
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # this and the counters are the workspace of `split_k`
    counters_ptr: tl.tensor,
    M: tl.tensor,
    x_stride: tl.tensor,  # between rows of x, in units of 16 bytes
    ends_ptr: tl.tensor,  # where each expert's tokens end, or None for one weight
    m_tiles: tl.tensor,  # of the grid; None if one is enough for every M of the bucket
    splits: tl.tensor,  # at most `k_tiles`; None if K is not split
    codes_ptr: tl.tensor,  # from here to `row_map_ptr`, see `layout.TENSOR_NAMES`
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    outliers_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    row_map_ptr: tl.tensor,
    N: tl.tensor,  # of one expert. Each expert starts a new row block
    k_vectors: tl.tensor,  # K / 8, or None if the rows of x are whole K tiles
    stored: tl.tensor,
    k_tiles: tl.tensor,
    DECODER: tl.constexpr,
    EXPERTS: tl.constexpr,
    X_BLOCK_SCALES: tl.constexpr,
    INDEX: tl.constexpr,  # an integer type wide enough for offsets within TOKENS rows of x
    STAGES: tl.constexpr,  # num_stages. Set on the loop, it also covers loads that feed no dot
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    LATE: tl.constexpr,  # whether to scale each K tile's product, instead of its weights
) -> None:
    """Compute one [ROWS, TOKENS] tile of y.T, or one split of that tile along K."""
    X: tl.constexpr = x_ptr.dtype.element_ty
    tile, begin, end = tl.program_id(0), tl.zeros_like(k_tiles), k_tiles
    if splits is not None:
        tile, split = locate(tile, splits)
        begin, end = locate(k_tiles * split, splits)[0], locate(k_tiles * (split + 1), splits)[0]
    pid_n, pid_m = tile, tl.zeros_like(tile)
    if m_tiles is not None:
        pid_n, pid_m = locate(tile, m_tiles)
    token, UNIT = tl.arange(0, TOKENS)[None, :], 128 // X.primitive_bitwidth
    first, last = pid_n * (ROWS // 16), (stored - 1) >> 4  # row blocks, as in `TileCoord`
    if ends_ptr is None and TOKENS <= 64:  # wider tiles do not wait for memory
        start = TileCoord(first, last, begin, k_tiles)
        tile_decoder.prefetch_start(codes_ptr, scales_ptr, start, end - begin, DECODER, ROWS, 1)
    await_previous_kernel()

    m_start, m_end = pid_m * TOKENS, M
    if ends_ptr is not None:
        expert, m_start, m_end = _find_expert(ends_ptr, M, pid_m, EXPERTS, TOKENS)
        if m_start >= m_end:
            return
        if expert == EXPERTS:  # unrouted tokens give zeros
            n_range = (pid_n * ROWS + tl.arange(0, ROWS))[:, None]
            zeros = narrow(tl.zeros((ROWS, TOKENS), tl.float32), y_ptr.dtype.element_ty)
            unrouted = (n_range < N) & (m_start + token < m_end)
            tl.store(y_ptr + (m_start + token).to(tl.int64) * N + n_range, zeros, unrouted)
            return
        first += expert * tl.cdiv(N, 16)
        if bias_ptr is not None:
            bias_ptr += expert * N
    m = m_start + token
    m_mask = m < m_end
    x_ptr += m_start.to(tl.int64) * x_stride * UNIT
    rows = token.to(INDEX) * x_stride * UNIT
    K = None if k_vectors is None else k_vectors * 8

    # Sums of int8 products are exact, so they stay integers unless a scale comes in between.
    INT_ACC: tl.constexpr = tl.int8 == X and DECODER.GROUP == 0
    acc = tl.zeros((ROWS, TOKENS), tl.int32 if INT_ACC else tl.float32)
    if row_map_ptr is not None:  # a tile of pruned rows runs the loop only once
        end = tl.where(first <= last, end, begin + 1)
    # Wide 8-bit tiles are bound by shared memory, through which Triton's pipeliner would pass the
    # scales. Loaded by hand one K tile ahead, the scales stay in registers.
    PRELOAD: tl.constexpr = DECODER.quad is not None and DECODER.GROUP == 128 and TOKENS >= 128
    if PRELOAD:
        first_coord = TileCoord(first, last, begin, k_tiles)
        next_scales = load_scales(scales_ptr, first_coord, 0, DECODER, ROWS)
    code_ptrs = CodePtrs(codes_ptr, masks_ptr, starts_ptr)
    # If the loop might not run, ptxas waits for each tensor-core instruction before the next.
    tl.assume(begin < end)
    for k_tile in pipelined_range(begin, end, 1, num_stages=STAGES):
        protect_operands()
        coord = TileCoord(first, last, k_tile, k_tiles)
        words = DECODER.load(code_ptrs, coord, ROWS, DECODER.WORDS, STAGES)
        if LATE:
            w = float_tile(words, None, zeros_ptr, coord, DECODER, X)
            x = _load_x(x_ptr, rows, m_mask, k_tile * 128, K, 128)
            scales = scale_tile(load_scales(scales_ptr, coord, 0, DECODER, ROWS), DECODER, TOKENS)
            acc = tl.fma(dot(w, x, tl.zeros_like(acc)), scales, acc)
        elif DECODER.quad is None:
            w = float_tile(words, scales_ptr, zeros_ptr, coord, DECODER, X)
            acc = dot(w, _load_x(x_ptr, rows, m_mask, k_tile * 128, K, 128), acc)
        else:
            if PRELOAD:
                next_coord = TileCoord(first, last, tl.minimum(k_tile + 1, k_tiles - 1), k_tiles)
                scale_words = next_scales
                next_scales = load_scales(scales_ptr, next_coord, 0, DECODER, ROWS)
            tiles = tile_decoder.byte_tiles(words, zeros_ptr, coord, DECODER, X)
            for i in tl.static_range(len(tiles)):
                k = k_tile * 128 + i * (128 // len(tiles))
                x = _load_x(x_ptr, rows, m_mask, k, None, 128 // len(tiles))
                if INT_ACC:
                    acc = dot(tiles[i], x, acc)
                else:
                    # Starting from zero also keeps long fp8 sums out of the tensor cores'
                    # accumulator, which has fewer bits than fp32.
                    empty = tl.zeros((ROWS, TOKENS), tl.int32 if tl.int8 == X else tl.float32)
                    product = dot(tiles[i], x, empty).to(tl.float32)
                    factor = tl.full((1, 1), 1, tl.float32)
                    if DECODER.GROUP > 0:
                        if not PRELOAD:
                            scale_words = load_scales(scales_ptr, coord, i, DECODER, ROWS)
                        factor *= scale_tile(scale_words, DECODER, TOKENS)
                    if X_BLOCK_SCALES:
                        factor *= tl.load(x_scales_ptr + tl.cast(k_tile, tl.int64) * M + m, m_mask)
                    acc = tl.fma(product, factor, acc)
    release_next_kernel()

    if outliers_ptr is not None:
        x_rows, top = x_ptr + rows, 16 * first
        acc = add_outliers(
            acc, outliers_ptr, x_rows, m_mask, top, stored, k_tiles, begin, end, ends_ptr is None
        )

    row_coord = TileCoord(first, last, 0, k_tiles)
    y = scale_rows(acc.to(tl.float32), scales_ptr, global_scale_ptr, row_coord, DECODER)
    if x_scales_ptr is not None and not X_BLOCK_SCALES:
        y *= tl.load(x_scales_ptr + m, m_mask)
    if splits is not None:
        partials_ptr += tile.to(tl.int64) * (splits * ROWS * TOKENS)
        if not store_partial(y, partials_ptr, counters_ptr + tile, split, m_end - m_start, splits):
            return
        y = reduce_partials(partials_ptr, m_end - m_start, splits, ROWS, TOKENS)
    store_tile(y, y_ptr, bias_ptr, row_map_ptr, pid_n, m, m_mask, N, stored)


@triton.jit(do_not_specialize=["N", "stored", "k_tiles"])
def dequantize_weight(
    out_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    outliers_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    row_map_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stored: tl.tensor,
    k_tiles: tl.tensor,
    DECODER: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write ROWS rows of one K tile to the dense [N, K], in their original positions."""
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    pid_n, k_tile = locate(tl.program_id(0), k_tiles)
    coord = TileCoord(pid_n * (ROWS // 16), (stored - 1) >> 4, k_tile, k_tiles)
    words = DECODER.load(CodePtrs(codes_ptr, masks_ptr, starts_ptr), coord, ROWS, DECODER.WORDS, 0)
    if DECODER.GROUP == 0 and scales_ptr is not None:
        w = float_tile(words, scales_ptr, zeros_ptr, coord, DECODER, tl.float32)
        w *= scale_tile(load_scales(scales_ptr, coord, 0, DECODER, ROWS), DECODER, 128)
        w = narrow(w, DTYPE)
    elif global_scale_ptr is not None:
        w = float_tile(words, scales_ptr, zeros_ptr, coord, DECODER, tl.float32, global_scale_ptr)
        w = narrow(w, DTYPE)
    elif DECODER.wide is not None:
        w = narrow(float_tile(words, scales_ptr, zeros_ptr, coord, DECODER, tl.float32), DTYPE)
    else:
        w = float_tile(words, scales_ptr, zeros_ptr, coord, DECODER, DTYPE)

    n = (pid_n * ROWS + tl.arange(0, ROWS))[:, None]
    k = (k_tile * 128 + tl.arange(0, 128))[None, :]
    if outliers_ptr is not None:
        cell = pid_n * ROWS // 128 * k_tiles + k_tile
        w = insert_outliers(w, outliers_ptr, cell, cell, n, k)
    row = n
    if row_map_ptr is not None:
        w, row = tl.where(n < stored, w, tl.zeros_like(w)), tl.load(row_map_ptr + n, n < N, 0)
    if perm_ptr is not None:
        k = tl.load(perm_ptr + k)
    tl.store(out_ptr + row.to(tl.int64) * K + k, w, (n < N) & (k < K))
