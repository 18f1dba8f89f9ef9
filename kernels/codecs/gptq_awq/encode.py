"""The encoder of `gptq` and `awq`. A program takes one group of ROWS rows, or two groups of 16.

It keeps CHUNKS tiles of WIDTH columns in registers. The rest of a longer group is read twice.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.kernels.codecs.gptq_awq.layout import (
    GptqAwqParams,
    flip_nibbles,
    nibble_of,
    regroup,
)
from weightpress.kernels.codecs.scaled.codec import extremes, from_bits
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate, stack, unstack
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch, power_of_two
from weightpress.kernels.common.numerics import (
    clamp_unsigned,
    difference,
    divide,
    divide_exactly,
    maximum,
    narrow,
    nearest_integer,
    quotient,
    round_to,
    widen,
)
from weightpress.kernels.common.words import held, pair_of, smaller_halves, word


@triton.jit
def _columns(CHUNK: tl.constexpr, WIDTH: tl.constexpr, SHARE: tl.constexpr) -> tl.tensor:
    """[1, WIDTH]: those of a chunk. Of two groups of 16, each chunk has an octet of either."""
    j = tl.arange(0, WIDTH)[None, :]
    return CHUNK * WIDTH + j if SHARE == 1 else CHUNK * 8 + j // 8 * 16 + j % 8


@triton.jit
def _load(
    weight: Matrix,
    n: tl.tensor,
    N: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,  # of the group, if that is inside a tile. From K to there are zeros
    SHARE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """Tiles with a row for each group; and the same with their magnitudes in reverse order."""
    BITS: tl.constexpr = tl.int32 if weight.ptr.dtype.element_ty == tl.float32 else tl.int16
    chunks: tl.tuple = ()
    flipped: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        k = start + _columns(i, WIDTH, SHARE)
        ours = tl.full((1, 1), 1, tl.int1) if end is None else k < end
        pointers = entry(weight, n[:, None], k)
        if WHOLE:
            w = tl.load(pointers)
        else:
            w = tl.load(pointers, (n < N)[:, None] & (k < weight.K) & ours, 0.0)
        chunks += (tl.reshape(w, n.shape[0] * SHARE, WIDTH // SHARE),)
        reverse = tl.where(ours, ~w.to(BITS, bitcast=True), 0).to(BITS)
        flipped += (tl.reshape(reverse, chunks[0].shape),)
    return chunks, flipped


@triton.jit
def _fit_gptq(
    below: tl.tensor,
    above: tl.tensor,
    BITS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    STEPS: tl.constexpr = 2.0**BITS - 1
    depth = from_bits(below, DTYPE)
    scale = tl.math.div_rn(from_bits(above, DTYPE) + depth, STEPS)
    empty = round_to(scale, DTYPE) == 0
    scale = tl.where(empty, 2 / STEPS, scale)
    if SYMMETRIC:
        zero = tl.full(scale.shape, 1 << (BITS - 1), tl.int32)
    else:
        zero = nearest_integer(
            tl.minimum(divide_exactly(tl.where(empty, 1.0, depth), scale), STEPS)
        )
    return scale, zero


@triton.jit
def _fit_awq(
    below: tl.tensor, above: tl.tensor, flipped: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    least = from_bits(flipped ^ ((1 << (DTYPE.primitive_bitwidth - 1)) - 1), DTYPE)
    lo = round_to(tl.where(below > 0, -from_bits(below, DTYPE), least), tl.float16)
    hi = round_to(tl.where(above > 0, from_bits(above, DTYPE), -least), tl.float16)
    extent = round_to(hi - lo, tl.float16)
    extent = tl.where(extent < 168 * 2.0**-24, 168 * 2.0**-24, extent)  # 1e-5. A NaN stays
    scale = round_to(tl.math.div_rn(extent, 15.0), tl.float16)
    return scale, clamp_unsigned(nearest_integer(divide(-lo, scale, tl.float16)), 15)


@triton.jit
def _are_moderate(scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Whether `divide_exactly` needs no boost, and each code times one is normal in DTYPE."""
    LEAST: tl.constexpr = 2.0**-14 if tl.float16 == DTYPE else 2.0**-64
    MOST: tl.constexpr = 2.0**8 if tl.float16 == DTYPE else 2.0**64
    return tl.min(((scale >= LEAST) & (scale <= MOST)).to(tl.int32), 0) == 1


@triton.jit
def _gptq_codes(
    w: tl.tensor, scale: tl.tensor, zero: tl.tensor, BITS: tl.constexpr, MODERATE: tl.constexpr
) -> tl.tensor:
    MOST: tl.constexpr = (1 << BITS) - 1
    code = clamp_unsigned(nearest_integer(divide_exactly(widen(w), scale, MODERATE)) + zero, MOST)
    # GPTQ's second rounding moves a code of up to four bits only if the stored scale is subnormal.
    if BITS == 8 or not MODERATE:
        total = round_to(scale * difference(code, zero), w.dtype) + zero.to(tl.float32) * scale
        again = nearest_integer(divide_exactly(total, round_to(scale, w.dtype), MODERATE))
        again = clamp_unsigned(again, MOST)
        code = again if MODERATE else tl.where(tl.abs(total) < float("inf"), again, code)
    return code


@triton.jit
def _awq_units(w: tl.tensor, scale: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Units with their nibbles in the order of `nibble_of`, made two weights at a time."""
    half = widen(w) if w.dtype == tl.float16 else widen(narrow(widen(w), tl.float16))
    # Beside 1536 one ulp is 1, so the addition rounds, and the bits count in steps of one.
    bits = (narrow(quotient(half, scale, tl.float16), tl.float16) + 1536).to(tl.int16, bitcast=True)
    least = 0x6600 - zero
    bits = maximum(bits, tl.broadcast_to(least.to(tl.int16), bits.shape))
    codes, least = unstack(tl.reshape(bits, w.shape[0], w.shape[1] // 8, 8)), word(least) * 0x10001
    units = (0 - least) * 0x1111
    for i in tl.static_range(4):
        units += smaller_halves(pair_of(codes[2 * i], codes[2 * i + 1]), least + 0xF000F) << 4 * i
    return units


@triton.jit
def _units(
    chunks: tl.tuple,
    scale: tl.tensor,
    zero: tl.tensor,
    rows: tl.tensor,  # which of them exist
    width: tl.tensor,  # how many of the columns do, or None if that does not matter
    BITS: tl.constexpr,
    RULE: tl.constexpr,  # "awq", or for `gptq` "moderate" or "any"
) -> tl.tensor:
    """[units, rows]."""
    ROWS: tl.constexpr = rows.shape[0]
    SHARE: tl.constexpr = scale.shape[0] // ROWS
    WIDTH: tl.constexpr = chunks[0].numel // ROWS
    UNIT: tl.constexpr = 4 if BITS == 8 else 8
    shifts = BITS * tl.arange(0, UNIT)[None, None, :]
    places = tl.where(shifts == 0, 1, held(1).to(tl.int32) << shifts)  # one multiply-add to a field
    parts: tl.tuple = ()
    for i in tl.static_range(len(chunks)):
        if RULE == "awq":
            part = _awq_units(chunks[i], scale[:, None], zero[:, None])
            part = tl.reshape(part, ROWS, WIDTH // UNIT)
            if width is not None:
                part = tl.where(rows[:, None], part, 0)
        else:
            fields = _gptq_codes(chunks[i], scale[:, None], zero[:, None], BITS, RULE == "moderate")
            fields = tl.reshape(fields, ROWS, WIDTH)
            if width is not None:
                fields = tl.where(rows[:, None] & (_columns(i, WIDTH, SHARE) < width), fields, 0)
            part = tl.sum(tl.reshape(fields, ROWS, WIDTH // UNIT, UNIT) * places, 2)
        parts += (part,)
    units = tl.reshape(stack(parts), ROWS, SHARE, WIDTH // UNIT // SHARE, len(chunks))
    return tl.reshape(tl.permute(units, 1, 3, 2, 0), units.numel // ROWS, ROWS).to(tl.uint32)


@triton.jit
def _store(
    codes: Matrix,
    chunks: tl.tuple,
    scale: tl.tensor,
    zero: tl.tensor,
    top: tl.tensor,
    N: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,  # at most K
    BITS: tl.constexpr,
    AWQ: tl.constexpr,
    PADDED: tl.constexpr,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    UNIT: tl.constexpr = 4 if BITS == 8 else 8
    RUNS: tl.constexpr = chunks[0].numel // ROWS * len(chunks) // 32
    n, width = top + tl.arange(0, ROWS), end - start if PADDED else None
    if AWQ:
        units = _units(chunks, scale, zero, n < N, width, BITS, "awq")
    elif _are_moderate(scale, chunks[0].dtype):
        units = _units(chunks, scale, zero, n < N, width, BITS, "moderate")
    else:
        units = _units(chunks, scale, zero, n < N, width, BITS, "any")

    if AWQ:
        rows = unstack(tl.reshape(units, 4 * RUNS, ROWS // 8, 8))
        words = flip_nibbles(
            (rows[0], rows[2], rows[4], rows[6], rows[1], rows[3], rows[5], rows[7])
        )
        k = (start + 8 * tl.arange(0, 4 * RUNS))[:, None]
        place = (top >> 3) + tl.arange(0, ROWS // 8)
        place = tl.multiple_of(tl.max_contiguous(place, ROWS // 8), 1)[None, :]
        for j in tl.static_range(8):
            inside = None if WHOLE else (k + j < end) & (place < codes.K)
            tl.store(entry(codes, k + j, place), words[j // 2 + j % 2 * 4], inside)
    else:
        units = tl.permute(tl.reshape(units, RUNS, 32 // UNIT, ROWS), 0, 2, 1)
        words = regroup(unstack(units), BITS * UNIT, 32)
        k = (start + 32 * tl.arange(0, RUNS))[:, None]
        for j in tl.static_range(BITS):
            inside = None if WHOLE else (k + 32 * j // BITS < end) & (n < N)[None, :]
            tl.store(entry(codes, (k >> 5) * BITS + j, n[None, :]), words[j], inside)


@triton.jit
def _store_zeros(
    zeros: Matrix,
    zero: tl.tensor,  # [rows, groups]
    exists: tl.tensor,
    top: tl.tensor,
    group: tl.tensor,
    known: tl.tensor,
    BITS: tl.constexpr,
    AWQ: tl.constexpr,
    LOWERED: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = 32 if BITS == 3 else 32 // BITS  # the fewest that fill whole words
    WORDS: tl.constexpr = COUNT * BITS // 32
    if BITS == 3:
        zero = (zero - LOWERED) & 7
    zero = tl.reshape(tl.where(exists, zero, 0), zero.shape[0] // COUNT, COUNT, zero.shape[1])
    j = tl.arange(0, COUNT)[None, :, None]
    for i in tl.static_range(WORDS):
        bit = (nibble_of(j) if AWQ else j) * BITS - 32 * i
        shifted = tl.where(bit < 0, zero >> (-bit & 31), zero << (bit & 31))
        packed = tl.sum(tl.where((bit > -BITS) & (bit < 32), shifted, 0), 1)
        if BITS != 3:
            packed -= LOWERED * (0xFFFFFFFF // ((1 << BITS) - 1))
        place = ((top // COUNT + tl.arange(0, zero.shape[0])) * WORDS + i)[:, None]
        tl.store(entry(zeros, group, place), packed, known & (place < zeros.K))


@triton.jit
def encode_tiles(
    weight: Matrix,
    codes: Matrix,
    zeros: Matrix,
    scales: Matrix,
    group_index_ptr: tl.tensor,
    N: tl.tensor,
    across: tl.tensor,
    AWQ: tl.constexpr,
    LOWERED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    PADDED: tl.constexpr,
    EVEN: tl.constexpr,  # whether groups end where tiles do
    WHOLE: tl.constexpr,  # whether the weight does too
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    HELD: tl.constexpr = WIDTH * CHUNKS
    SHARE: tl.constexpr = 2 if GROUP == 16 else 1
    LONG: tl.constexpr = GROUP == 0 or GROUP > HELD
    down, column = locate(tl.program_id(0).to(INDEX), across)
    top, start = down * ROWS, column * (GROUP * SHARE)
    n, end = top + tl.arange(0, ROWS), start + (GROUP * SHARE if GROUP > 0 else weight.K)
    stop, cut = tl.minimum(end, weight.K), None if EVEN else end

    chunks, flipped = _load(weight, n, N, start, cut, SHARE, WIDTH, CHUNKS, WHOLE)
    below, above = extremes(chunks, SYMMETRIC)
    least = extremes(flipped, True)[1]
    if LONG:
        k = start + HELD
        while k < stop:
            more, flipped = _load(weight, n, N, k, cut, SHARE, WIDTH, CHUNKS, WHOLE)
            lower, higher = extremes(more, SYMMETRIC)
            below, above = tl.maximum(below, lower), tl.maximum(above, higher)
            least = tl.maximum(least, extremes(flipped, True)[1])
            k += HELD
    if AWQ:
        if LONG:  # zeros fill a short last group
            least = tl.where(stop < end, (1 << (DTYPE.primitive_bitwidth - 1)) - 1, least)
        scale, zero = _fit_awq(below, above, least, DTYPE)
    else:
        scale, zero = _fit_gptq(below, above, BITS, SYMMETRIC, DTYPE)

    _store(codes, chunks, scale, zero, top, N, start, stop, BITS, AWQ, PADDED, WHOLE, ROWS)
    if LONG:
        k = start + (stop - start - 1) // HELD * HELD  # backwards, from what is still in L2
        while k > start:
            more = _load(weight, n, N, k, cut, SHARE, WIDTH, CHUNKS, WHOLE)[0]
            _store(codes, more, scale, zero, top, N, k, stop, BITS, AWQ, PADDED, WHOLE, ROWS)
            k -= HELD

    group, exists = (column * SHARE + tl.arange(0, SHARE))[None, :], (n < N)[:, None]
    known = group * GROUP < weight.K
    stored = tl.reshape(narrow(scale, scales.ptr.dtype.element_ty), ROWS, SHARE)
    tl.store(entry(scales, group, n[:, None]), stored, exists & known)
    _store_zeros(
        zeros, tl.reshape(zero, ROWS, SHARE), exists, top, group, known, BITS, AWQ, LOWERED
    )
    if group_index_ptr is not None:
        k = tl.where(down == 0, start, stop)
        while k < stop:
            listed = k + tl.arange(0, HELD)
            tl.store(group_index_ptr + listed, listed // GROUP if GROUP > 0 else 0, listed < stop)
            k += HELD


def _rule(scheme: GptqAwqParams, K: int) -> Config:
    ragged = K % 16 != 0  # narrow loads leave a thread the registers for only half as many weights
    if not 0 < scheme.group <= 128:
        return {"ROWS": 32, "WIDTH": 64, "CHUNKS": 2 if ragged else 4, "num_warps": 8}
    # The fewer threads share a group, the fewer repeat the work on its scale.
    if scheme.group <= 32:
        return {"ROWS": 128, "WIDTH": 16, "CHUNKS": 2, "num_warps": 4}
    chunks = power_of_two(scheme.group // 32)
    return {"ROWS": 32 if ragged else 64, "WIDTH": 32, "CHUNKS": chunks, "num_warps": 4}


def _space(rule: Config) -> list[Config]:
    reach = rule["WIDTH"] * rule["CHUNKS"]
    configs = [
        {**rule, **c} for c in combinations(ROWS=(32, 64, 128, 256), num_warps=(2, 4, 8, 16))
    ]
    return [c for c in configs if 16 <= c["ROWS"] * reach // (32 * c["num_warps"]) <= 64]


def encoder(
    scheme: GptqAwqParams, weight: torch.Tensor, allocate: Callable[[], Tensors]
) -> Job[Tensors]:
    N, K = weight.shape
    span = max(scheme.group, 32) if scheme.group else K
    across = cdiv(K, span)

    def run(config: Config) -> Tensors:
        tensors = allocate()
        stored = [as_matrix(tensors[name]) for name in ("qweight", "qzeros", "scales")]
        reach = config["WIDTH"] * config["CHUNKS"]
        launch(
            encode_tiles,
            cdiv(N, config["ROWS"]) * across,
            (as_matrix(weight), *stored, tensors.get("g_idx"), N, across),
            SYMMETRIC=scheme.symmetric,
            PADDED=bool(N % 8 or K % 32),
            EVEN=span % reach == 0,
            WHOLE=not (span % reach or K % span or N % config["ROWS"]),
            INDEX=index_type(N * K + scheme.group, [weight]),
            **scheme.constants,
            **config,
        )
        return tensors

    problem, rule = scheme.problem("encode", weight), _rule(scheme, K)
    return Job(problem, weight.device, rule, lambda: _space(rule), run, [encode_tiles])
