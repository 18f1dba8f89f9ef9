"""Copies activations that the matmul cannot read in place, and quantizes them to 8 bits."""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import locate
from weightpress.kernels.common.numerics import from_e4m3, narrow, nearest_integer, to_e4m3, widen
from weightpress.kernels.common.overlap import await_previous_kernel, release_next_kernel


@triton.jit
def _scale(amax: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale and its inverse, from the bits of the largest magnitude. NaN propagates."""
    QMAX: tl.constexpr = 127.0 if KIND == "int8" else 448.0
    amax = tl.maximum(amax, 27 << 23).to(tl.float32, bitcast=True)  # 2**-100
    return tl.math.div_rn(amax, QMAX), tl.math.div_rn(QMAX, amax)


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x| in fp32. As integers they keep their order, with NaN the largest."""
    return widen(x).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit(do_not_specialize=["M", "stride_m", "k_tiles", "per_token"])
def copy_activations(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [M, 128 * k_tiles]
    scales_ptr: tl.tensor,  # None: quantized values are dequantized again, and stored as floats
    M: tl.tensor,
    stride_m: tl.tensor,  # in units of UNIT elements
    stride_k: tl.tensor,
    perm_ptr: tl.tensor,  # the column of x for each column of the copy; K for padding
    K: tl.tensor,
    k_tiles: tl.tensor,
    per_token: tl.tensor,  # the programs that share a token
    UNIT: tl.constexpr,
    KIND: tl.constexpr,  # "int8", "fp8" or None
    BLOCK_SCALES: tl.constexpr,  # a scale for each K tile, not for the whole token
    X_ORDER: tl.constexpr,  # see `TileDecoder`
    WIDTH: tl.constexpr,
) -> None:
    """Copy x to rows of whole K tiles, permuting its columns and quantizing it as asked."""
    await_previous_kernel()
    release_next_kernel()  # the matmul prefetches its weights meanwhile
    m, part = locate(tl.program_id(0), per_token)
    x_ptr += m.to(tl.int64) * stride_m * UNIT
    out_ptr += m.to(tl.int64) * k_tiles * 128
    lane = tl.arange(0, WIDTH)
    if KIND is not None and not BLOCK_SCALES:
        # Each of a token's programs computes the scale for itself, which saves a launch.
        amax, done = tl.zeros((WIDTH,), tl.int32), tl.zeros((), tl.int64)
        while done < K:
            values = tl.load(x_ptr + (done + lane) * stride_k, done + lane < K, 0.0)
            amax = tl.maximum(amax, _magnitude(values))
            done += WIDTH
        scale, inverse = _scale(tl.max(amax, 0), KIND)
        if scales_ptr is not None:
            tl.store(scales_ptr + m, scale, part == 0)

    start = part * WIDTH
    while start < k_tiles * 128:
        k, inside = start + lane, start + lane < k_tiles * 128
        source = k if perm_ptr is None else tl.load(perm_ptr + k, inside, K)
        x = tl.load(x_ptr + source.to(tl.int64) * stride_k, source < K, 0.0)
        if KIND is not None:
            wide = tl.reshape(widen(x), WIDTH // 128, 128)
            if BLOCK_SCALES:
                scale, inverse = _scale(tl.max(_magnitude(wide), 1, keep_dims=True), KIND)
                if scales_ptr is not None:
                    k_tile = (start // 128 + tl.arange(0, WIDTH // 128))[:, None]
                    tl.store(scales_ptr + k_tile.to(tl.int64) * M + m, scale, k_tile < k_tiles)
            code = nearest_integer(wide * inverse) if KIND == "int8" else to_e4m3(wide * inverse)
            if scales_ptr is None:
                value = code.to(tl.float32) if KIND == "int8" else from_e4m3(code)
                x = tl.reshape(narrow(value * scale, x_ptr.dtype.element_ty), WIDTH)
            else:
                code = tl.reshape(code.to(out_ptr.dtype.element_ty), WIDTH // 32, 2, 2, 4, 2)
                code = tl.permute(code, 0, X_ORDER[1], X_ORDER[2], X_ORDER[3], X_ORDER[4])
                x = tl.reshape(code, WIDTH)
        tl.store(out_ptr + k, x, inside)
        start += per_token * WIDTH
