"""The tile decoder: words of codes in, the left operand of the tensor cores out.

`make_decoder` picks a layout's loader and conversions, and the matmul takes them as one constexpr.
The jit functions apply the scales and zero points that `tile_params` loads.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.kernels.common.addressing import stack
from weightpress.kernels.common.constants import Constants
from weightpress.kernels.common.numerics import narrow, widen
from weightpress.kernels.common.words import (
    broadcast_half,
    bytes_of,
    multiply_pairs,
    prefetch,
    scale_pairs,
    split_pair,
)
from weightpress.kernels.gemm import bit_planes, dequantize, tile_loads
from weightpress.kernels.gemm.layout import ComputeLayout
from weightpress.kernels.gemm.tile_loads import TileCoord, block_index
from weightpress.kernels.gemm.tile_params import (
    block_scales,
    byte_scales,
    global_scales,
    scale_value,
    vector_params,
)

_FLOATS = {"bfloat16": tl.bfloat16, "float16": tl.float16, "float32": tl.float32}

_LOADERS = {
    "plain": tile_loads.load_plain,
    "2:4": tile_loads.load_2_4,
    "bitmask": tile_loads.load_bitmask,
    "lossless": tile_loads.load_lossless,
}


class _Conversions(NamedTuple):
    """The functions of `dequantize` that serve one element type."""

    pair: Any
    wide: Any = None
    tiny_pair: Any = None  # a cheaper `pair`, for `ComputeLayout.fast_scales`
    short: bool = False  # whether `scale_pairs` may be used: at most 5 significant bits
    # By the kind of 8-bit activations and whether there are zero points, the `TileDecoder`'s
    # (quad, X_ORDER, UNIT).
    quads: Any = None


_BYTES = (dequantize.byte_quad, (0, 1, 3, 2, 4), 1.0)
_INT4_QUADS = {
    ("int8", False): (dequantize.int4_quad, (0, 2, 3, 4, 1), 1 / 16),
    ("int8", True): (dequantize.int4_quad, (0, 2, 3, 4, 1), 1.0),
    ("fp8", False): (dequantize.int4_e4m3_quad, (0, 4, 3, 1, 2), 1.0),
    ("fp8", True): (dequantize.int4_subnormal_quad, (0, 2, 3, 4, 1), 2.0**9),
}
# A new entry of `quant.elements.ELEMENTS` needs a line here to reach the matmul.
_CONVERSIONS = {
    "int4": _Conversions(dequantize.int4_pair, short=True, quads=_INT4_QUADS),
    "e2m1": _Conversions(dequantize.e2m1_pair, tiny_pair=dequantize.e2m1_tiny_pair),
    "nf4": _Conversions(None, wide=dequantize.nf4_wide),
    "iq4": _Conversions(None, wide=dequantize.iq4_wide),
    "int8": _Conversions(dequantize.int8_pair, quads={("int8", False): _BYTES}),
    "fp8": _Conversions(dequantize.fp8_pair, short=True, quads={("fp8", False): _BYTES}),
    "bfloat16": _Conversions(dequantize.raw_pair),
    "float16": _Conversions(dequantize.raw_pair),
    "float32": _Conversions(dequantize.raw_pair, wide=dequantize.raw_wide),
}


@dataclass(frozen=True, eq=False, repr=False)
class TileDecoder(Constants):
    load: Any  # from `tile_loads`. The next three are from `dequantize`
    pair: Any  # None if only `wide` will do
    wide: Any  # None if `pair` is exact
    quad: Any  # None unless the 8-bit tensor cores are used
    X_ORDER: Any  # the order of `quad`'s columns, as a permutation of [j, p // 2, p % 2, t, h]
    UNIT: float  # a power of two that the tiles lack, and that the epilogue multiplies by
    WORDS: int  # of a vector in memory, or for bit planes the bits of a code: what `load` takes
    NARROW: int  # those bits, or 0 for other codes
    RAW: Any  # the dtype of codes that are floats already, or None
    GROUP: int  # the columns that share a scale, 8 to 128; or 0 for whole rows
    SCALE: Any  # the scales' dtype, or None
    BYTE_SCALE: str  # "e8m0" or "e4m3" for scales that are stored as bytes and widened to SCALE
    FOLDED: bool  # whether the scales and UNIT carry the power of two that `tiny_pair` lacks
    SPLITS_SCALE: bool  # whether `scale_pairs` is exact for these codes and scales
    SCALE_BITS: int  # of a stored scale
    ZERO_BITS: int  # of a stored zero point
    CODE_WORDS: int  # of a block in `codes`, or 0 if that varies
    SCALE_WORDS: int  # of a block in `scales`, or 0 for whole rows
    BLOCK: int  # these three are the layout's `block_size`, `has_offsets` and `factor_bits`
    OFFSETS: bool
    FACTOR_BITS: int


# Decoders compare by identity, so layouts that differ only in size must get the same object.
_shared_decoder = functools.cache(TileDecoder)


@functools.cache
def make_decoder(layout: ComputeLayout, dtype: torch.dtype, x_kind: str | None) -> TileDecoder:
    """The decoder for tiles of `dtype`, or for 8-bit tiles if `x_kind` and the layout allow."""
    convert, scale, byte = _CONVERSIONS[layout.element], layout.scale_type, layout.byte_scales
    quad, x_order, unit = None, None, 1.0
    # An 8-bit dot is at least 32 columns deep, and `scale_tile` reads only float scales.
    if convert.quads and layout.group_size not in (8, 16) and not (byte or layout.block_size):
        quad, x_order, unit = convert.quads.get((x_kind, layout.has_zeros), (None, None, 1.0))
    pair, folded = convert.pair, layout.fast_scales and dtype != torch.float32
    if folded:
        pair, scale = convert.tiny_pair, str(dtype).removeprefix("torch.")
        if byte == "e4m3":  # the scales cannot take it all. Products are exact, even if subnormal
            unit = 2.0**8 if dtype == torch.bfloat16 else 2.0**14
    elif byte:
        scale = "float16" if byte == "e4m3" and dtype != torch.bfloat16 else "bfloat16"
    words, raw = layout.element_type.bits // 4, _FLOATS.get(layout.element)
    nibbles = (layout.storage, words) == ("2:4", 1)
    load = tile_loads.load_2_4_nibbles if nibbles else _LOADERS[layout.storage]
    if narrow := layout.narrow_bits:
        load = bit_planes.load_planes
    codes = (load, pair, convert.wide, quad, x_order, unit, narrow or words, narrow, raw)
    splits = scale == "float16" and (convert.short or 0 < narrow <= 6 - layout.has_zeros)
    scales = (layout.group_size, _FLOATS.get(scale), byte, folded, splits and not layout.block_size)
    code_words = {"plain": 64 * layout.bits, "2:4": 128 * words, "lossless": 512, "bitmask": 0}
    scale_bits = 8 if byte else 32 if scale == "float32" else 16
    sizes = (scale_bits, layout.zero_bits, code_words[layout.storage], layout.scale_words)
    blocks = (layout.block_size, layout.has_offsets, layout.factor_bits)
    return _shared_decoder(*codes, *scales, *sizes, *blocks)


@triton.jit
def prefetch_start(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    coord: TileCoord,
    k_tiles: tl.tensor,  # that the program will read, from `coord` on
    DECODER: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,  # of each row block
) -> None:
    """Prefetch what a program reads first: for each lane, a line of codes and one of scales."""
    lane = tl.arange(0, 2 * ROWS * WARPS)
    block, offset = block_index(coord, lane // (32 * WARPS)).to(tl.int64), lane % (32 * WARPS) * 32
    if DECODER.CODE_WORDS > 0:
        within = tl.minimum(offset, k_tiles * DECODER.CODE_WORDS - 1)
        prefetch(codes_ptr + block * DECODER.CODE_WORDS + within, False)
    if DECODER.SCALE_WORDS > 0:
        within = tl.minimum(offset, k_tiles * DECODER.SCALE_WORDS - 1)
        prefetch(scales_ptr + block * DECODER.SCALE_WORDS + within, False)


@triton.jit
def float_tile(
    words: tl.tuple,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    coord: TileCoord,
    DECODER: tl.constexpr,
    DTYPE: tl.constexpr,
    global_scale_ptr: tl.tensor = None,
) -> tl.tensor:
    """Dequantize a K tile to [rows, 128], rounded to DTYPE as `decode` rounds it.

    Scales of whole rows are left to the caller. Without `scales_ptr`, so are those of groups.
    `global_scale_ptr` needs DTYPE to be fp32.
    """
    LANES: tl.constexpr = words[0].shape[0]
    GROUP: tl.constexpr = 0 if scales_ptr is None else DECODER.GROUP
    # PAIRED says that all arithmetic can be done on pairs in DTYPE. Otherwise it is done in fp32.
    SPLIT: tl.constexpr = tl.bfloat16 == DTYPE and GROUP > 0 and DECODER.SPLITS_SCALE
    FITS: tl.constexpr = GROUP == 0 or SPLIT or (DECODER.SCALE == DTYPE and DECODER.BLOCK == 0)
    if DECODER.RAW is not None:
        PAIR: tl.constexpr = DECODER.RAW
    elif tl.float32 != DTYPE and FITS:
        PAIR: tl.constexpr = DTYPE  # type: ignore[no-redef]
    else:
        PAIR: tl.constexpr = tl.float16  # type: ignore[no-redef]
    PAIRED: tl.constexpr = PAIR == DTYPE and FITS and DECODER.pair is not None

    pairs: tl.tuple = ()
    for p in tl.static_range(4):
        if p == 0 or (GROUP > 0 and 8 * p % max(GROUP, 1) == 0):
            zero = None
            if zeros_ptr is not None:
                zero = vector_params(zeros_ptr, coord, p, LANES, DECODER.GROUP, DECODER.ZERO_BITS)
            if DECODER.BLOCK > 0:
                scale, offset = block_scales(scales_ptr, coord, p, LANES, DECODER)
            elif DECODER.BYTE_SCALE != "":
                scale = byte_scales(scales_ptr, coord, p, LANES, DECODER)
            elif GROUP > 0:
                scale = vector_params(scales_ptr, coord, p, LANES, GROUP, DECODER.SCALE_BITS)
        if DECODER.wide is not None and (tl.float32 == PAIR or not PAIRED):
            low, high = DECODER.wide(words, p)
        else:
            if DECODER.OFFSETS:
                pair = dequantize.subnormal_pair(words, p, DECODER.NARROW if DECODER.NARROW else 4)
            elif DECODER.NARROW > 0:
                pair = bit_planes.narrow_pair(words, p, zero, PAIR, DECODER.NARROW)
            else:
                pair = DECODER.pair(words, p, zero, PAIR)
            if SPLIT:
                pair = scale_pairs(pair, scale_value(scale, DECODER.SCALE))
            elif PAIRED and GROUP > 0:
                pair = multiply_pairs(pair, broadcast_half(scale, 0), DTYPE)
            low, high = split_pair(pair, PAIR)
        both = tl.join(low, high)
        if not PAIRED:
            both = widen(both)
            if DECODER.OFFSETS:
                both = tl.fma(both, scale[:, :, :, None], offset[:, :, :, None])
            elif DECODER.BLOCK > 0:
                both *= scale[:, :, :, None]
            elif GROUP > 0:
                factor = scale_value(scale, DECODER.SCALE)
                if global_scale_ptr is not None:
                    factor = tl.math.div_rn(factor, global_scales(global_scale_ptr, coord, LANES))
                both *= factor[:, :, :, None]
        pairs += (both,)
    # [row block, g, t, j, half, h, p] becomes [(row block, half, g), (j, p, t, h)].
    tile = tl.reshape(stack(pairs), LANES // 32, 8, 4, 4, 2, 2, 4)
    tile = tl.reshape(tl.permute(tile, 0, 4, 1, 3, 6, 2, 5), LANES // 2, 128)
    return tile if PAIRED else narrow(tile, DTYPE)


@triton.jit
def byte_tiles(
    words: tl.tuple,
    zeros_ptr: tl.tensor,
    coord: TileCoord,
    DECODER: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """The codes of a K tile as int8 or as the bytes of e4m3, in one tile for each group."""
    LANES: tl.constexpr = words[0].shape[0]
    zero = None
    if zeros_ptr is not None:
        zero = vector_params(zeros_ptr, coord, 0, LANES, DECODER.GROUP, DECODER.ZERO_BITS)
    if DECODER.NARROW > 0:
        words = bit_planes.sign_extend(words, DECODER.NARROW)
    quads = tl.join(DECODER.quad(words, 0, zero), DECODER.quad(words, 1, zero))
    if DECODER.GROUP == 64:
        parts: tl.tuple = tl.split(tl.permute(tl.reshape(quads, LANES, 2, 2, 4), 0, 2, 3, 1))
    elif DECODER.GROUP == 32:
        even, odd = tl.split(tl.permute(tl.reshape(quads, LANES, 2, 2, 4), 0, 3, 1, 2))
        parts = (tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1])
    else:
        parts = (quads,)

    tiles: tl.tuple = ()
    VECTORS: tl.constexpr = 4 // len(parts)
    for i in tl.static_range(len(parts)):
        fields = bytes_of(parts[i], DTYPE)
        # [row block, g, t, j, half, quad, byte] becomes [rows, (j, quad, t, byte)].
        tile = tl.reshape(stack(fields), LANES // 32, 8, 4, VECTORS, 2, 2, 4)
        tiles += (tl.reshape(tl.permute(tile, 0, 4, 1, 3, 5, 2, 6), LANES // 2, 32 * VECTORS),)
    return tiles
