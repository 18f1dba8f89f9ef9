"""A compute layout's tile decoder: words of codes in, an operand for the tensor cores out."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from weightpress.kernels.common.constants import Constants
from weightpress.kernels.common.numerics import narrow, widen
from weightpress.kernels.common.words import (
    bytes_of,
    e4m3_pair,
    halves,
    multiply_pairs,
    permute,
    scale_pairs,
    smaller_halves,
    twice,
    word,
)
from weightpress.kernels.gemm import dequantize, tile_loads
from weightpress.kernels.gemm.tile_loads import Place, blocks, stack_four

FLOATS = {"bfloat16": tl.bfloat16, "float16": tl.float16, "float32": tl.float32}

_FETCHES = {
    "plain": tile_loads.plain,
    "2:4": tile_loads.two_of_four,
    "bitmask": tile_loads.bitmask,
    "lossless": tile_loads.lossless,
}
# The words of an octet, and the function that widens them.
_ELEMENTS = {
    "int4": (1, dequantize.int4_pair),
    "e2m1": (1, dequantize.e2m1_pair),
    "nf4": (1, None),
    "int8": (2, dequantize.int8_pair),
    "fp8": (2, dequantize.fp8_pair),
    "bfloat16": (4, dequantize.raw_pair),
    "float16": (4, dequantize.raw_pair),
    "float32": (8, dequantize.raw_pair),
}
_WIDE = {"nf4": dequantize.nf4_wide, "float32": dequantize.raw_wide}


class Bytes(NamedTuple):
    """How an element meets 8-bit activations."""

    quad: Any
    # The order of the columns that `quad` gives, as axes of [j, p // 2, p % 2, t, h].
    order: tuple[int, ...]
    unit: float = 1.0  # what 1 in a tile is worth


# By element, activations, and whether there are zero points.
BYTES = {
    ("int8", "int8", False): Bytes(dequantize.byte_quad, (0, 1, 3, 2, 4)),
    ("fp8", "fp8", False): Bytes(dequantize.byte_quad, (0, 1, 3, 2, 4)),
    ("int4", "int8", False): Bytes(dequantize.int4_quad, (0, 2, 3, 4, 1), 1 / 16),
    ("int4", "int8", True): Bytes(dequantize.int4_quad, (0, 2, 3, 4, 1)),
    ("int4", "fp8", False): Bytes(dequantize.int4_e4m3_quad, (0, 4, 3, 1, 2)),
    ("int4", "fp8", True): Bytes(dequantize.int4_subnormal_quad, (0, 2, 3, 4, 1), 2.0**9),
}


@dataclass(frozen=True, eq=False, repr=False)
class Decoder(Constants):
    fetch: Any
    pair: Any  # None where only `wide` will do
    wide: Any  # None if `pair` is exact
    quad: Any  # None for float activations
    WORDS: int  # of an octet
    RAW: Any  # the dtype of codes that are floats already, or None
    GROUP: int  # the columns that share a scale, 8 to 128; or 0 for whole rows
    SCALE: Any  # the scales' dtype, or None
    UNIT: float  # what 1 in a tile is worth
    BYTE: str  # "e8m0" or "e4m3" for scales that are stored as bytes and widened to SCALE; or ""
    FOLDED: bool  # whether those scales carry the power of two that `e2m1_tiny_pair` lacks
    SPLITS_SCALE: bool  # whether `scale_pairs` is exact for these codes and scales


@functools.cache
def decoder(
    storage: str,
    element: str,
    group: int,
    scale: str,
    zeros: bool,
    fast_scales: bool,
    dtype: str,  # of the tiles, unless `activations` makes them bytes
    activations: str | None,
) -> Decoder:
    words, pair = _ELEMENTS[element]
    quad, _, unit = BYTES[element, activations, zeros] if activations else (None, (), 1.0)
    byte = scale if scale in ("e8m0", "e4m3") else ""
    folded = element == "e2m1" and fast_scales and dtype != "float32"
    if folded:
        pair, scale = dequantize.e2m1_tiny_pair, dtype
        if byte == "e4m3":  # the result takes the rest. The products are exact, if subnormal
            unit = 2.0**8 if dtype == "bfloat16" else 2.0**14
    elif byte:
        scale = "float16" if byte == "e4m3" and dtype != "bfloat16" else "bfloat16"
    load = tile_loads.two_nibbles_of_four if (storage, words) == ("2:4", 1) else _FETCHES[storage]
    wide, raw, scales = _WIDE.get(element), FLOATS.get(element), FLOATS.get(scale)
    splits = scale == "float16" and element in ("int4", "fp8")
    return Decoder(load, pair, wide, quad, words, raw, group, scales, unit, byte, folded, splits)


@triton.jit
def _entry_words(
    table_ptr: tl.tensor,
    place: Place,
    slot: tl.tensor,  # which of a step's groups
    LANES: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """[lanes, slots] each: the words that hold the scales or zero points of a lane's two rows.

    Rows share words, because only loads of whole words can be pipelined.
    """
    LINES: tl.constexpr = 4 * SIZE
    SLOTS: tl.constexpr = 128 // GROUP if GROUP > 0 else 1
    if GROUP == 0:
        place = Place(place.first, place.last, 0, 1)
    lane = tl.arange(0, LANES)[:, None]
    table_ptr += lane % 32 // 4 % LINES * SLOTS + slot
    table_ptr += blocks(place, lane // 32).to(tl.int64) * (LINES * SLOTS)
    words: tl.tuple = (word(tl.load(table_ptr)),)
    if SIZE == 4:
        words += (word(tl.load(table_ptr + 8 * SLOTS)),)
    return words


@triton.jit
def _split_rows(words: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    """[lanes, slots, half]: words whose low SIZE bytes are a scale or a zero point."""
    if SIZE == 4:
        upper, lower = words
    elif SIZE == 2:
        upper, lower = words[0], words[0] >> 16
    else:
        byte = tl.arange(0, words[0].shape[0])[:, None] % 32 // 16
        upper, lower = permute(words[0], 0, 0x4440 + byte), permute(words[0], 0, 0x4442 + byte)
    return tl.join(upper, lower)


@triton.jit
def _of_octets(
    table_ptr: tl.tensor,
    place: Place,
    P: tl.constexpr,
    LANES: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """[lanes, 4 or 1, half]: the entry for pair P of each octet."""
    if GROUP == 0 or GROUP == 128:
        slot = tl.zeros((1, 1), tl.int32)
    elif GROUP >= 32:
        slot = tl.arange(0, 128 // GROUP)[None, :]
    else:
        slot = tl.arange(0, 4)[None, :] * (32 // GROUP) + 8 * P // GROUP
    entries = _split_rows(_entry_words(table_ptr, place, slot, LANES, GROUP, SIZE), SIZE)
    if GROUP == 64:
        entries = tl.reshape(tl.permute(tl.join(entries, entries), 0, 1, 3, 2), LANES, 4, 2)
    return entries


@triton.jit
def _byte_scales(
    scales_ptr: tl.tensor, place: Place, P: tl.constexpr, LANES: tl.constexpr, DECODER: tl.constexpr
) -> tl.tensor:
    """As `_of_octets`, from a table whose 16-bit entries each hold the bytes of two slots."""
    both = _of_octets(scales_ptr, place, P, LANES, 2 * DECODER.GROUP, 2)
    if DECODER.BYTE == "e4m3" and DECODER.FOLDED and tl.bfloat16 == DECODER.SCALE:
        both = (e4m3_pair(both, 0, tl.float16) >> 3) + 0x73007300  # as bf16, times 2**118
    elif DECODER.BYTE == "e4m3":
        both = e4m3_pair(both, 0, DECODER.SCALE)
    elif not DECODER.FOLDED:
        both = permute(both, 0, 0x4140)  # exponents of bf16, but 0 stands for the subnormal 2**-127
        both = both * 128 + (0x10001 - smaller_halves(both, 0x10001)) * 64
    elif tl.bfloat16 == DECODER.SCALE:
        both = permute(both, 0, 0x4140) * 128 + 0x3F003F00  # times 2**126
    else:  # as fp16, times 2**14. Up to 98 that gives 0, and every weight would round to 0
        both = permute(both, 0, 0x4140)
        both = both - smaller_halves(both, 98 * 0x10001) << 10
    odd = (32 * tl.arange(0, 4) + 8 * P)[None, :, None] // DECODER.GROUP % 2
    return tl.where(odd == 1, both >> 16, both)


@triton.jit
def _divisors(divisors_ptr: tl.tensor, place: Place, LANES: tl.constexpr) -> tl.tensor:
    return _value(_split_rows(_entry_words(divisors_ptr, place, 0, LANES, 0, 4), 4), tl.float32)


@triton.jit
def divisor_tile(
    divisors_ptr: tl.tensor, place: Place, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """As `scale_tile`, with the reciprocal of each row's divisor."""
    return _by_row(tl.math.div_rn(1.0, _divisors(divisors_ptr, place, 2 * ROWS)), WIDTH)


@triton.jit
def _by_row(factors: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Each lane's copy is spread over the columns that the tensor cores give that lane."""
    ROWS: tl.constexpr = factors.shape[0] // 2
    factors = tl.reshape(factors, ROWS // 16, 8, 4, 2)[:, :, :, :, None, None]
    factors = tl.broadcast_to(factors, ROWS // 16, 8, 4, 2, WIDTH // 8, 2)
    return tl.reshape(tl.permute(factors, 0, 3, 1, 4, 2, 5), ROWS, WIDTH)


@triton.jit
def _value(entries: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    if tl.float32 == SCALE:
        scale = entries.to(tl.float32, bitcast=True)
    else:
        scale = widen(halves(entries, SCALE)[0])
    return scale


@triton.jit
def load_scales(
    scales_ptr: tl.tensor,
    place: Place,
    SLOT: tl.constexpr,
    DECODER: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """For `scale_tile`: the scales of one of a step's groups, or of whole rows."""
    SIZE: tl.constexpr = DECODER.SCALE.primitive_bitwidth // 8
    return _entry_words(scales_ptr, place, SLOT, 2 * ROWS, DECODER.GROUP, SIZE)


@triton.jit
def scale_tile(loaded: tl.tuple, DECODER: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, WIDTH] in fp32."""
    entries = _split_rows(loaded, DECODER.SCALE.primitive_bitwidth // 8)
    return _by_row(_value(entries, DECODER.SCALE), WIDTH)


@triton.jit
def float_tile(
    words: tl.tuple,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    place: Place,
    DECODER: tl.constexpr,
    DTYPE: tl.constexpr,
    divisors_ptr: tl.tensor = None,
) -> tl.tensor:
    """[rows, 128]: the weights as `decode` rounds them to DTYPE, but for scales of whole rows.

    Without `scales_ptr` they are the codes less their zero points. `divisors_ptr` needs fp32.
    """
    LANES: tl.constexpr = words[0].shape[0]
    GROUP: tl.constexpr = 0 if scales_ptr is None else DECODER.GROUP
    # Whether everything can stay in pairs. If not, the way leads through fp32.
    SPLIT: tl.constexpr = tl.bfloat16 == DTYPE and GROUP > 0 and DECODER.SPLITS_SCALE
    FITS: tl.constexpr = GROUP == 0 or SPLIT or DECODER.SCALE == DTYPE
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
                zero = _of_octets(zeros_ptr, place, p, LANES, DECODER.GROUP, 1)
            if DECODER.BYTE != "":
                scale = _byte_scales(scales_ptr, place, p, LANES, DECODER)
            elif GROUP > 0:
                scale = _of_octets(
                    scales_ptr, place, p, LANES, GROUP, DECODER.SCALE.primitive_bitwidth // 8
                )
        if DECODER.wide is not None and (tl.float32 == PAIR or not PAIRED):
            low, high = DECODER.wide(words, p)
        else:
            pair = DECODER.pair(words, p, zero, PAIR)
            if SPLIT:
                pair = scale_pairs(pair, _value(scale, DECODER.SCALE))
            elif PAIRED and GROUP > 0:
                pair = multiply_pairs(pair, twice(scale, 0), DTYPE)
            low, high = halves(pair, PAIR)
        both = tl.join(low, high)
        if not PAIRED:
            both = widen(both)
            if GROUP > 0:
                factor = _value(scale, DECODER.SCALE)
                if divisors_ptr is not None:
                    factor = tl.math.div_rn(factor, _divisors(divisors_ptr, place, LANES))
                both *= factor[:, :, :, None]
        pairs += (both,)
    tile = tl.reshape(stack_four(pairs, 0, 1), LANES // 32, 8, 4, 4, 2, 2, 4)  # g, t, j, half, h, p
    tile = tl.reshape(tl.permute(tile, 0, 4, 1, 3, 6, 2, 5), LANES // 2, 128)
    return tile if PAIRED else narrow(tile, DTYPE)


@triton.jit
def byte_tiles(
    words: tl.tuple, zeros_ptr: tl.tensor, place: Place, DECODER: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """The codes of a step as int8 or as the bytes of e4m3, in one tile for each group."""
    LANES: tl.constexpr = words[0].shape[0]
    zero = None if zeros_ptr is None else _of_octets(zeros_ptr, place, 0, LANES, DECODER.GROUP, 1)
    quads = tl.join(DECODER.quad(words, 0, zero), DECODER.quad(words, 1, zero))
    if DECODER.GROUP == 64:
        parts: tl.tuple = tl.split(tl.permute(tl.reshape(quads, LANES, 2, 2, 4), 0, 2, 3, 1))
    elif DECODER.GROUP == 32:
        even, odd = tl.split(tl.permute(tl.reshape(quads, LANES, 2, 2, 4), 0, 3, 1, 2))
        parts = (tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1])
    else:
        parts = (quads,)

    tiles: tl.tuple = ()
    OCTETS: tl.constexpr = 4 // len(parts)
    for i in tl.static_range(len(parts)):
        fields = bytes_of(parts[i], DTYPE)
        # g, t, j, half, quad, byte
        tile = tl.reshape(stack_four(fields, 0, 1), LANES // 32, 8, 4, OCTETS, 2, 2, 4)
        tiles += (tl.reshape(tl.permute(tile, 0, 4, 1, 3, 5, 2, 6), LANES // 2, 32 * OCTETS),)
    return tiles
