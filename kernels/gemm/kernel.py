"""The fused matmul `x @ W.T + bias` over any compute layout, and the kernel that decodes one.

The weight is the left operand, because only that one may come from registers. So a program computes
a tile of the transposed result, and the tokens lie on the side that may be narrow.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import locate
from weightpress.kernels.common.numerics import narrow, widen
from weightpress.kernels.common.words import dot, load_operand, pipelined, protect_operands
from weightpress.kernels.gemm.outliers import add_exceptions, put_exceptions
from weightpress.kernels.gemm.split_k import add_up, hand_in
from weightpress.kernels.gemm.tile_decoder import (
    byte_tiles,
    divisor_tile,
    float_tile,
    load_scales,
    scale_tile,
)
from weightpress.kernels.gemm.tile_loads import Place


@triton.jit
def _activations(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[WIDTH, tokens]. K is None for rows that are padded to whole steps."""
    columns = tl.arange(0, WIDTH)[:, None]
    if K is not None:
        wanted &= columns < K - k
    return load_operand(x_ptr + tl.cast(k, tl.uint32) + (rows + columns), wanted)


@triton.jit
def _route(
    ends_ptr: tl.tensor,
    M: tl.tensor,
    across: tl.tensor,
    EXPERTS: tl.constexpr,
    LISTED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert of a tile of tokens, its first token, and the end of that expert's tokens.

    Tokens past the last end have the expert EXPERTS. A tile past all tokens is empty.
    """
    e = tl.arange(0, LISTED)
    ends = tl.where(e < EXPERTS, tl.load(ends_ptr + e, e < EXPERTS, 0), M)
    starts = tl.load(ends_ptr + e - 1, (e > 0) & (e <= EXPERTS), 0)
    ends = tl.minimum(tl.maximum(ends, 0), M).to(tl.int32)
    starts = tl.minimum(tl.maximum(starts, 0), M).to(tl.int32)
    tiles = tl.where(e <= EXPERTS, tl.cdiv(tl.maximum(ends - starts, 0), TOKENS), 0)
    rest = across - (tl.cumsum(tiles, 0) - tiles)
    here = (rest >= 0) & (rest < tiles)
    first = tl.sum(tl.where(here, starts + rest * TOKENS, 0))
    return tl.sum(tl.where(here, e, 0)), first, tl.sum(tl.where(here, ends, 0))


@triton.jit(
    do_not_specialize=["M", "pitch", "columns", "octets", "stored", "steps"],
    do_not_specialize_on_alignment=["bias_ptr", "counters_ptr", "ends_ptr"],
)
def multiply(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,  # [M], or [steps, M] if X_BLOCKS; None for float activations
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    parts_ptr: tl.tensor,  # see `splits`
    counters_ptr: tl.tensor,
    M: tl.tensor,
    pitch: tl.tensor,  # of x, in units of 16 bytes
    ends_ptr: tl.tensor,  # where each expert's tokens end, or None for one weight
    columns: tl.tensor,  # no fewer than the tiles of tokens; None if one is always enough
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    exceptions_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    places_ptr: tl.tensor,  # the column of y for each row, if only the first `stored` have weights
    N: tl.tensor,  # of one expert. Each starts a fragment of the weight
    octets: tl.tensor,  # K / 8, or None if x has whole steps
    stored: tl.tensor,
    steps: tl.tensor,
    DECODER: tl.constexpr,
    EXPERTS: tl.constexpr,
    LISTED: tl.constexpr,  # a power of two above EXPERTS
    X_BLOCKS: tl.constexpr,
    INDEX: tl.constexpr,  # reaches across the TOKENS rows of x that one program reads
    STAGES: tl.constexpr,  # given to the loop, it also covers loads that feed no dot
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,  # at most `steps`
    LATE: tl.constexpr,  # whether each step's product is scaled, instead of its weights
) -> None:
    X: tl.constexpr = x_ptr.dtype.element_ty
    tile, split = locate(tl.program_id(0), SPLITS)
    down, across = tile, tl.zeros_like(tile)
    if columns is not None:
        down, across = locate(tile, columns)
    token, UNIT = tl.arange(0, TOKENS)[None, :], 128 // X.primitive_bitwidth
    first, last, left, right = down * (ROWS // 16), (stored - 1) >> 4, across * TOKENS, M
    if ends_ptr is not None:
        expert, left, right = _route(ends_ptr, M, across, EXPERTS, LISTED, TOKENS)
        if left >= right:
            return
        if expert == EXPERTS:
            lines = (down * ROWS + tl.arange(0, ROWS))[:, None]
            blank = narrow(tl.zeros((ROWS, TOKENS), tl.float32), y_ptr.dtype.element_ty)
            unrouted = (lines < N) & (left + token < right)
            tl.store(y_ptr + (left + token).to(tl.int64) * N + lines, blank, unrouted)
            return
        first += expert * tl.cdiv(N, 16)
        if bias_ptr is not None:
            bias_ptr += expert * N
    m = left + token
    wanted = m < right
    x_ptr += left.to(tl.int64) * pitch * UNIT
    rows = token.to(INDEX) * pitch * UNIT
    K = None if octets is None else octets * 8

    # Sums of int8 products are exact, so they stay integers unless a scale comes in between.
    WHOLE: tl.constexpr = tl.int8 == X and DECODER.GROUP == 0
    total = tl.zeros((ROWS, TOKENS), tl.int32 if WHOLE else tl.float32)
    begin, end = steps * split // SPLITS, steps * (split + 1) // SPLITS
    if places_ptr is not None:
        end = tl.where(first <= last, end, begin + 1)
    # Wide tiles of bytes are bound by shared memory, through which Triton's pipeliner would pass
    # their scales. Loaded a step ahead, these stay in registers.
    AHEAD: tl.constexpr = DECODER.quad is not None and DECODER.GROUP == 128 and TOKENS >= 128
    if AHEAD:
        coming = load_scales(scales_ptr, Place(first, last, begin, steps), 0, DECODER, ROWS)
    # If the loop might not run, ptxas waits for each tensor-core instruction before the next.
    tl.assume(begin < end)
    for step in pipelined(begin, end, num_stages=STAGES):
        protect_operands()
        place = Place(first, last, step, steps)
        words = DECODER.fetch(codes_ptr, masks_ptr, starts_ptr, place, ROWS, DECODER.WORDS, STAGES)
        if LATE:
            w = float_tile(words, None, zeros_ptr, place, DECODER, X)
            x = _activations(x_ptr, rows, wanted, step * 128, K, 128)
            scales = scale_tile(load_scales(scales_ptr, place, 0, DECODER, ROWS), DECODER, TOKENS)
            total = tl.fma(dot(w, x, tl.zeros_like(total)), scales, total)
        elif DECODER.quad is None:
            w = float_tile(words, scales_ptr, zeros_ptr, place, DECODER, X)
            total = dot(w, _activations(x_ptr, rows, wanted, step * 128, K, 128), total)
        else:
            if AHEAD:
                following = Place(first, last, tl.minimum(step + 1, steps - 1), steps)
                loaded, coming = coming, load_scales(scales_ptr, following, 0, DECODER, ROWS)
            tiles = byte_tiles(words, zeros_ptr, place, DECODER, X)
            for i in tl.static_range(len(tiles)):
                k = step * 128 + i * (128 // len(tiles))
                x = _activations(x_ptr, rows, wanted, k, None, 128 // len(tiles))
                if WHOLE:
                    total = dot(tiles[i], x, total)
                else:
                    # This also keeps fp8 sums out of the tensor cores' short accumulator.
                    empty = tl.zeros((ROWS, TOKENS), tl.int32 if tl.int8 == X else tl.float32)
                    part = dot(tiles[i], x, empty).to(tl.float32)
                    factor = tl.full((1, 1), 1, tl.float32)
                    if DECODER.GROUP > 0:
                        if not AHEAD:
                            loaded = load_scales(scales_ptr, place, i, DECODER, ROWS)
                        factor *= scale_tile(loaded, DECODER, TOKENS)
                    if X_BLOCKS:
                        factor *= tl.load(x_scales_ptr + tl.cast(step, tl.int64) * M + m, wanted)
                    total = tl.fma(part, factor, total)

    if exceptions_ptr is not None:
        total = add_exceptions(
            total,
            exceptions_ptr,
            x_ptr + rows,
            wanted,
            16 * first,
            stored,
            steps,
            begin,
            end,
            ends_ptr is None,
        )
    y = total.to(tl.float32)
    if DECODER.GROUP == 0 and scales_ptr is not None:
        y *= scale_tile(
            load_scales(scales_ptr, Place(first, last, 0, 1), 0, DECODER, ROWS), DECODER, TOKENS
        )
    if x_scales_ptr is not None and not X_BLOCKS:
        y *= tl.load(x_scales_ptr + m, wanted) * DECODER.UNIT
    elif DECODER.UNIT != 1:
        y *= DECODER.UNIT
    if divisors_ptr is not None:
        y *= divisor_tile(divisors_ptr, Place(first, last, 0, 1), ROWS, TOKENS)

    if SPLITS > 1:
        parts_ptr += tile.to(tl.int64) * (SPLITS * ROWS * TOKENS)
        if not hand_in(y, parts_ptr, counters_ptr + tile, split, right - left, SPLITS):
            return
        y = add_up(parts_ptr, right - left, ROWS, TOKENS, SPLITS)

    n = (down * ROWS + tl.arange(0, ROWS))[:, None]
    column = n
    if places_ptr is not None:
        y, column = tl.where(n < stored, y, 0.0), tl.load(places_ptr + n, n < N, 0)
    if bias_ptr is not None:
        y += widen(tl.load(bias_ptr + column, n < N))
    y = narrow(y, y_ptr.dtype.element_ty)
    tl.store(y_ptr + m.to(tl.int64) * N + column, y, (n < N) & wanted)


@triton.jit(do_not_specialize=["N", "stored", "steps"])
def expand(
    out_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    exceptions_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    places_ptr: tl.tensor,
    order_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stored: tl.tensor,
    steps: tl.tensor,
    DECODER: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    down, step = locate(tl.program_id(0), steps)
    place = Place(down * (ROWS // 16), (stored - 1) >> 4, step, steps)
    words = DECODER.fetch(codes_ptr, masks_ptr, starts_ptr, place, ROWS, DECODER.WORDS, 0)
    if DECODER.GROUP == 0 and scales_ptr is not None:
        w = float_tile(words, scales_ptr, zeros_ptr, place, DECODER, tl.float32)
        w *= scale_tile(load_scales(scales_ptr, place, 0, DECODER, ROWS), DECODER, 128)
        w = narrow(w, DTYPE)
    elif divisors_ptr is not None:
        w = float_tile(words, scales_ptr, zeros_ptr, place, DECODER, tl.float32, divisors_ptr)
        w = narrow(w, DTYPE)
    elif DECODER.wide is not None:
        w = narrow(float_tile(words, scales_ptr, zeros_ptr, place, DECODER, tl.float32), DTYPE)
    else:
        w = float_tile(words, scales_ptr, zeros_ptr, place, DECODER, DTYPE)

    n, k = (down * ROWS + tl.arange(0, ROWS))[:, None], (step * 128 + tl.arange(0, 128))[None, :]
    if exceptions_ptr is not None:
        cell = down * ROWS // 128 * steps + step
        w = put_exceptions(w, exceptions_ptr, cell, cell, n, k)
    row = n
    if places_ptr is not None:
        w, row = tl.where(n < stored, w, tl.zeros_like(w)), tl.load(places_ptr + n, n < N, 0)
    if order_ptr is not None:
        k = tl.load(order_ptr + k)
    tl.store(out_ptr + row.to(tl.int64) * K + k, w, (n < N) & (k < K))
