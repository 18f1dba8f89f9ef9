"""Loads the *params* of a K tile: scales, zero points, offsets and factors."""

import triton
import triton.language as tl

from weightpress.kernels.common.numerics import widen
from weightpress.kernels.common.words import (
    e4m3_pair,
    min_u16x2,
    permute,
    split_pair,
    word,
)
from weightpress.kernels.gemm.tile_loads import TileCoord, block_index


@triton.jit
def _load_param_words(
    params_ptr: tl.tensor,
    coord: TileCoord,
    slot: tl.tensor,  # which of the K tile's groups
    LANES: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    STRIDE: tl.constexpr = 0,  # the words of a block, if it holds other params too
) -> tl.tuple:
    """Load the words, each [lanes, slots], that hold the params of a lane's two rows.

    A param has BITS bits. Rows share a word, because Triton pipelines only loads of whole words.
    `layouts/tensor_core/scales.py` has the packing.
    """
    LINES: tl.constexpr = BITS // 2
    SLOTS: tl.constexpr = 128 // GROUP if GROUP > 0 else 1
    lane = tl.arange(0, LANES)[:, None]
    params_ptr += lane % 32 // 4 % LINES * SLOTS + slot
    params_ptr += block_index(coord, lane // 32, GROUP == 0).to(tl.int64) * max(
        STRIDE, LINES * SLOTS
    )
    words: tl.tuple = (word(tl.load(params_ptr)),)
    if BITS == 32:
        words += (word(tl.load(params_ptr + 8 * SLOTS)),)
    return words


@triton.jit
def _split_rows(words: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """Separate a lane's two rows: [lanes, slots, half], with a param in the low BITS bits."""
    if BITS == 32:
        upper, lower = words
    elif BITS == 16:
        upper, lower = words[0], words[0] >> 16
    elif BITS == 4:
        both = words[0] >> word(tl.arange(0, words[0].shape[0])[:, None] % 32 // 8 * 4)
        upper, lower = both & 15, both >> 16 & 15
    else:
        byte = tl.arange(0, words[0].shape[0])[:, None] % 32 // 16
        upper, lower = permute(words[0], 0, 0x4440 + byte), permute(words[0], 0, 0x4442 + byte)
    return tl.join(upper, lower)


@triton.jit
def vector_params(
    params_ptr: tl.tensor,
    coord: TileCoord,
    P: tl.constexpr,
    LANES: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    STRIDE: tl.constexpr = 0,
) -> tl.tensor:
    """[lanes, 4 or 1, half]: the param that applies to pair P of each vector."""
    if GROUP == 0 or GROUP == 128:
        slot = tl.zeros((1, 1), tl.int32)
    elif GROUP >= 32:
        slot = tl.arange(0, 128 // GROUP)[None, :]
    else:
        slot = tl.arange(0, 4)[None, :] * (32 // GROUP) + 8 * P // GROUP
    params = _split_rows(
        _load_param_words(params_ptr, coord, slot, LANES, GROUP, BITS, STRIDE), BITS
    )
    if GROUP == 64:
        params = tl.reshape(tl.permute(tl.join(params, params), 0, 1, 3, 2), LANES, 4, 2)
    return params


@triton.jit
def byte_scales(
    ptr: tl.tensor, coord: TileCoord, P: tl.constexpr, LANES: tl.constexpr, DECODER: tl.constexpr
) -> tl.tensor:
    """As `vector_params`, for scales of one byte, which are widened to DECODER.SCALE.

    The scales of two adjacent groups are stored as one 16-bit param.
    """
    both = vector_params(ptr, coord, P, LANES, 2 * DECODER.GROUP, 16)
    if DECODER.BYTE_SCALE == "e4m3" and DECODER.FOLDED and tl.bfloat16 == DECODER.SCALE:
        both = (e4m3_pair(both, 0, tl.float16) >> 3) + 0x73007300  # as bf16, times 2**118
    elif DECODER.BYTE_SCALE == "e4m3":
        both = e4m3_pair(both, 0, DECODER.SCALE)
    elif not DECODER.FOLDED:
        both = permute(both, 0, 0x4140)  # bf16 exponents, but 0 stands for the subnormal 2**-127
        both = both * 128 + (0x10001 - min_u16x2(both, 0x10001)) * 64
    elif tl.bfloat16 == DECODER.SCALE:
        both = permute(both, 0, 0x4140) * 128 + 0x3F003F00  # times 2**126
    else:  # as fp16, times 2**14. Bytes up to 98 give 0, as all their weights round to 0
        both = permute(both, 0, 0x4140)
        both = both - min_u16x2(both, 98 * 0x10001) << 10
    odd = (32 * tl.arange(0, 4) + 8 * P)[None, :, None] // DECODER.GROUP % 2
    return tl.where(odd == 1, both >> 16, both)


@triton.jit
def global_scales(global_scale_ptr: tl.tensor, coord: TileCoord, LANES: tl.constexpr) -> tl.tensor:
    words = _load_param_words(global_scale_ptr, coord, 0, LANES, 0, 32)
    return scale_value(_split_rows(words, 32), tl.float32)


@triton.jit
def global_scale_tile(
    global_scale_ptr: tl.tensor, coord: TileCoord, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """As `scale_tile`, with the reciprocal of each row's global scale."""
    divisors = global_scales(global_scale_ptr, coord, 2 * ROWS)
    return _broadcast_rows(tl.math.div_rn(1.0, divisors), WIDTH)


@triton.jit
def _broadcast_rows(factors: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Spread each lane's factors for its two rows to a [ROWS, WIDTH] tile.

    A lane's own copy fills the elements that it holds in the accumulator, so no data moves.
    """
    ROWS: tl.constexpr = factors.shape[0] // 2
    factors = tl.reshape(factors, ROWS // 16, 8, 4, 2)[:, :, :, :, None, None]
    factors = tl.broadcast_to(factors, ROWS // 16, 8, 4, 2, WIDTH // 8, 2)
    return tl.reshape(tl.permute(factors, 0, 3, 1, 4, 2, 5), ROWS, WIDTH)


@triton.jit
def scale_value(params: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """The fp32 value of params that are scales."""
    if tl.float32 == SCALE:
        scale = params.to(tl.float32, bitcast=True)
    else:
        scale = widen(split_pair(params, SCALE)[0])
    return scale


@triton.jit
def load_scales(
    ptr: tl.tensor, coord: TileCoord, SLOT: tl.constexpr, DECODER: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Load, for `scale_tile`, the scales of group SLOT of a K tile, or those of whole rows."""
    return _load_param_words(ptr, coord, SLOT, 2 * ROWS, DECODER.GROUP, DECODER.SCALE_BITS)


@triton.jit
def scale_tile(scale_words: tl.tuple, DECODER: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The result of `load_scales` as fp32 [rows, WIDTH]."""
    params = _split_rows(scale_words, DECODER.SCALE_BITS)
    return _broadcast_rows(scale_value(params, DECODER.SCALE), WIDTH)


@triton.jit
def _factor(field: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A word's low nibble, or its low byte with a sign, in fp32."""
    return (field & (1 << BITS) - 1).to(tl.int8).to(tl.float32)


@triton.jit
def block_scales(
    ptr: tl.tensor, coord: TileCoord, P: tl.constexpr, LANES: tl.constexpr, DECODER: tl.constexpr
) -> tl.tuple:
    """As `vector_params`, the fp32 scale and offset of `layouts/tensor_core/block_scales.py`.

    With offsets the scale is raised by 2**24, which `dequantize.subnormal_pair` lacks. Without, the
    offset means nothing.
    """
    BLOCK: tl.constexpr = DECODER.BLOCK
    WORDS: tl.constexpr = DECODER.SCALE_WORDS
    scale = scale_value(vector_params(ptr, coord, P, LANES, BLOCK, 16, WORDS), tl.float16)
    offset = scale
    if DECODER.OFFSETS:
        ptr += 1024 // BLOCK
        offset = scale_value(vector_params(ptr, coord, P, LANES, BLOCK, 16, WORDS), tl.float16)
        scale *= 2.0**24
    if DECODER.FACTOR_BITS > 0:
        SHARED: tl.constexpr = DECODER.GROUP * 16 // DECODER.FACTOR_BITS
        both = vector_params(ptr + 1024 // BLOCK, coord, P, LANES, SHARED, 16, WORDS)
        if DECODER.FACTOR_BITS == 8:
            odd = (32 * tl.arange(0, 4) + 8 * P)[None, :, None] // DECODER.GROUP % 2
            both = tl.where(odd == 1, both >> 8, both)
        if DECODER.OFFSETS:
            BITS: tl.constexpr = DECODER.FACTOR_BITS // 2
            scale *= _factor(both, BITS)
            offset *= _factor(both >> BITS, BITS)
        else:
            scale *= _factor(both, 8)
    return scale, offset
