"""Copies activations that the matmul cannot read in place, and quantizes them to 8 bits."""

import triton
import triton.language as tl

from weightpress.kernels.common.addressing import locate
from weightpress.kernels.common.numerics import from_e4m3, narrow, nearest_integer, to_e4m3, widen


@triton.jit
def _scale(largest: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale and its inverse, from the bits of the largest magnitude. A NaN stays one."""
    MOST: tl.constexpr = 127.0 if KIND == "int8" else 448.0
    largest = tl.maximum(largest, 27 << 23).to(tl.float32, bitcast=True)  # 2**-100
    return tl.math.div_rn(largest, MOST), tl.math.div_rn(MOST, largest)


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    return widen(x).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit(do_not_specialize=["M", "pitch", "steps", "shares"])
def stage(
    x_ptr: tl.tensor,
    staged_ptr: tl.tensor,  # [M, 128 * steps]
    scales_ptr: tl.tensor,  # None: the staged values are scaled back
    M: tl.tensor,
    pitch: tl.tensor,  # the distance between rows of x, in units of UNIT elements
    stride: tl.tensor,
    order_ptr: tl.tensor,  # the column of x for each staged one; K for none
    K: tl.tensor,
    steps: tl.tensor,
    shares: tl.tensor,  # programs to a token
    UNIT: tl.constexpr,
    KIND: tl.constexpr,  # "int8", "fp8" or None
    BLOCKS: tl.constexpr,  # a scale for each step, not for the whole token
    SHUFFLE: tl.constexpr,  # see weight_tile.Bytes
    WIDTH: tl.constexpr,
) -> None:
    m, share = locate(tl.program_id(0), shares)
    x_ptr += m.to(tl.int64) * pitch * UNIT
    staged_ptr += m.to(tl.int64) * steps * 128
    lane = tl.arange(0, WIDTH)
    if KIND is not None and not BLOCKS:
        # Each of a token's programs finds its scale for itself, which saves a launch.
        largest, done = tl.zeros((WIDTH,), tl.int32), tl.zeros((), tl.int64)
        while done < K:
            values = tl.load(x_ptr + (done + lane) * stride, done + lane < K, 0.0)
            largest = tl.maximum(largest, _magnitude(values))
            done += WIDTH
        scale, inverse = _scale(tl.max(largest, 0), KIND)
        if scales_ptr is not None:
            tl.store(scales_ptr + m, scale, share == 0)

    start = share * WIDTH
    while start < steps * 128:
        k, inside = start + lane, start + lane < steps * 128
        source = k if order_ptr is None else tl.load(order_ptr + k, inside, K)
        x = tl.load(x_ptr + source.to(tl.int64) * stride, source < K, 0.0)
        if KIND is not None:
            wide = tl.reshape(widen(x), WIDTH // 128, 128)
            if BLOCKS:
                scale, inverse = _scale(tl.max(_magnitude(wide), 1, keep_dims=True), KIND)
                if scales_ptr is not None:
                    step = (start // 128 + tl.arange(0, WIDTH // 128))[:, None]
                    tl.store(scales_ptr + step.to(tl.int64) * M + m, scale, step < steps)
            code = nearest_integer(wide * inverse) if KIND == "int8" else to_e4m3(wide * inverse)
            if scales_ptr is None:
                value = code.to(tl.float32) if KIND == "int8" else from_e4m3(code)
                x = tl.reshape(narrow(value * scale, x_ptr.dtype.element_ty), WIDTH)
            else:
                code = tl.reshape(code.to(staged_ptr.dtype.element_ty), WIDTH // 32, 2, 2, 4, 2)
                code = tl.permute(code, 0, SHUFFLE[1], SHUFFLE[2], SHUFFLE[3], SHUFFLE[4])
                x = tl.reshape(code, WIDTH)
        tl.store(staged_ptr + k, x, inside)
        start += shares * WIDTH
