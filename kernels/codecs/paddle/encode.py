"""The encoder of Paddle's formats. A program takes one group, or all, of each of a few rows.

It reads them once if they fit in its registers. Otherwise it sweeps them twice, the second time
backwards, to start with what the first left in L2.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.kernels.codecs.paddle.layout import (
    PaddleParams,
    is_transposed,
    store_fields,
    way_column,
    ways,
)
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate, run_of
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch, power_of_two
from weightpress.kernels.common.numerics import maximum, narrow, nearest_integer, round_to, widen

_HELD = 64  # the weights that a thread can keep
_LONGEST = 16 * 32 * _HELD


@triton.jit
def _load(
    weight: Matrix,
    n: tl.tensor,
    left: tl.tensor,
    N: tl.tensor,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tuple:
    """WIDTH columns of rows `n`, as one tile for each way."""
    chunk: tl.tuple = ()
    j = tl.arange(0, WIDTH // ways(LAYOUT, BITS))
    for way in tl.static_range(ways(LAYOUT, BITS)):
        k = (left + way_column(j, way, LAYOUT, BITS))[None, :]
        chunk += (tl.load(entry(weight, n[:, None], k), (n < N)[:, None] & (k < weight.K), 0.0),)
    return chunk


@triton.jit
def _raise_to(high: tl.tensor, chunk: tl.tuple) -> tl.tensor:
    """The running maximum of magnitudes, as bits, among which NaN and infinity are the largest."""
    for way in tl.static_range(len(chunk)):
        high = maximum(high, chunk[way].to(tl.int16, bitcast=True) & 0x7FFF)
    return high


@triton.jit
def _factors(
    largest: tl.tensor, scale: tl.tensor, METHOD: tl.constexpr, BITS: tl.constexpr
) -> tl.tuple:
    """[rows, 1] each: the numbers with which `_quantize` turns weights into codes."""
    if METHOD == "divide":
        factors: tl.tuple = (scale[:, None],)
    elif METHOD == "reciprocal":
        # Two finite factors stand in for an infinite one, so that a weight of 0 gives code 0.
        factor = tl.math.div_rn(1.0, scale)[:, None]
        finite = factor < float("inf")
        factors = (tl.where(finite, 1.0, 2.0**64), 0.0, tl.where(finite, factor, 2.0**88))
    else:
        # With 11-bit significands, w / scale and w * most / largest either are ties or lie 2**-19
        # of their size from one. Paddle's own roundings move no tie, and ours add up to 2**-22. So
        # a factor too large by 2**-21 sends ties away from zero and changes nothing else.
        MOST: tl.constexpr = (1 << (BITS - 1)) - 1
        divisor = scale if METHOD == "scale" else largest
        boost = tl.where(divisor < 2.0**-64, 2.0**64, 1.0)  # keeps the factor finite
        factor = tl.math.div_rn(
            (1 + 2.0**-21) * (1 if METHOD == "scale" else MOST), divisor * boost
        )
        # Over a divisor of 0, any weight saturates, and a nudge gives 0 / 0 its code.
        factor = tl.where(divisor == 0, 2.0**88, factor)
        if BITS == 8:
            nudge = tl.where(divisor == 0, 2.0**-80, 0.0)
        elif METHOD == "scale":
            nudge = tl.where(divisor == 0, -1.0, 0.0)
            boost = tl.where(divisor == 0, 0.0, boost)
        else:
            nudge = tl.zeros_like(divisor)
        factors = (boost[:, None], nudge[:, None], factor[:, None])
    return factors


@triton.jit
def _quantize(
    chunk: tl.tuple, factors: tl.tuple, METHOD: tl.constexpr, BITS: tl.constexpr, BIAS: tl.constexpr
) -> tl.tuple:
    """The fields of each way."""
    MOST: tl.constexpr = (1 << (BITS - 1)) - 1.0
    fields: tl.tuple = ()
    for way in tl.static_range(len(chunk)):
        w = widen(chunk[way])
        if METHOD == "divide":
            ratio = tl.where(factors[0] == 0, MOST, tl.math.div_rn(w, factors[0]))
        else:
            ratio = tl.fma(w, factors[0], factors[1]) * factors[2]
        ratio = tl.clamp(ratio, -MOST, MOST)
        if METHOD == "divide" or METHOD == "reciprocal":
            # Setting the last bit moves a tie away from zero, and no other number past a tie.
            ratio = (ratio.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
        code = nearest_integer(ratio)
        fields += (code + BIAS if BIAS > 0 else code & ((1 << BITS) - 1),)
    return fields


@triton.jit
def encode_strips(
    weight: Matrix,
    cells_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    N: tl.tensor,
    per_row: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    BIAS: tl.constexpr,
    METHOD: tl.constexpr,
    SIGNED_ZERO: tl.constexpr,  # whether a row of zeros has its first weight for a scale
    GROUP: tl.constexpr,  # 0 for whole rows
    CHUNKS: tl.constexpr,  # of WIDTH columns, held in registers; 0 to sweep whole rows twice
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    down, group = locate(tl.program_id(0).to(INDEX), per_row)
    top, start = down * ROWS, group * GROUP
    n = top + tl.arange(0, ROWS)

    high = tl.zeros((ROWS, WIDTH // ways(LAYOUT, BITS)), tl.int16)
    chunks: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        chunks += (_load(weight, n, start + i * WIDTH, N, WIDTH, LAYOUT, BITS),)
        high = _raise_to(high, chunks[i])
    swept = tl.zeros_like(start)
    if CHUNKS == 0:
        while swept * WIDTH < weight.K:
            high = _raise_to(high, _load(weight, n, swept * WIDTH, N, WIDTH, LAYOUT, BITS))
            swept += 1

    SCALE: tl.constexpr = scales_ptr.dtype.element_ty
    largest = widen(tl.max(high, 1).to(tl.int16).to(weight.ptr.dtype.element_ty, bitcast=True))
    scale = round_to(tl.math.div_rn(largest, (1 << (BITS - 1)) - 1.0), SCALE)
    factors = _factors(largest, scale, METHOD, BITS)

    for i in tl.static_range(CHUNKS):
        fields = _quantize(chunks[i], factors, METHOD, BITS, BIAS)
        store_fields(cells_ptr, fields, top, start + i * WIDTH, N, weight.K, LAYOUT, BITS)
    if CHUNKS == 0:
        while swept > 0:
            swept -= 1
            chunk = _load(weight, n, swept * WIDTH, N, WIDTH, LAYOUT, BITS)
            fields = _quantize(chunk, factors, METHOD, BITS, BIAS)
            store_fields(cells_ptr, fields, top, swept * WIDTH, N, weight.K, LAYOUT, BITS)

    owner = run_of(down, ROWS, INDEX)
    if SIGNED_ZERO:
        first = tl.load(entry(weight, owner, start), owner < N)
        scale = tl.where(largest == 0, widen(first), scale)
    tl.store(scales_ptr + group * N + owner, narrow(scale, SCALE), owner < N)


def _method(scheme: PaddleParams, rounding: str) -> str:
    """Paddle's w / scale (by a factor; in full for fp32 scales), w * (1 / scale) or w / a * B."""
    if rounding == "cpu":
        return "divide" if scheme.layout == "plain" else "scale"
    return "reciprocal" if (scheme.layout, scheme.bits) == ("sm70", 4) else "largest"


def _rule(scheme: PaddleParams, span: int, tall: bool, vectors: bool) -> Config:
    if scheme.group:
        rows = 64 if tall and vectors else 4096 // scheme.group
        return {"ROWS": rows, "WIDTH": scheme.group, "num_warps": max(rows * scheme.group >> 10, 4)}
    width = max(power_of_two(span), 64)
    if tall:
        width = min(width, 512 if vectors else 128)
        return {"ROWS": 32, "WIDTH": width, "num_warps": max(width // 32, 4) if vectors else 8}
    if span <= 2048:
        width = min(width, 256 * scheme.ways)
        return {"ROWS": 1024 * scheme.ways // width, "WIDTH": width, "num_warps": 4}
    warps = min(max(width // (32 * _HELD), 4), 16)
    return {"ROWS": 1, "WIDTH": warps * 256 * scheme.ways, "num_warps": warps}


def _space(scheme: PaddleParams, span: int, tall: bool) -> list[Config]:
    def sensible(config: Config) -> bool:
        threads = 32 * config["num_warps"]
        per_chunk = config["ROWS"] * config["WIDTH"] // threads
        once = tall or span > _LONGEST or _chunks(scheme, span, config) > 0
        return once and 8 * scheme.ways <= per_chunk <= 16 * max(scheme.ways, 2)

    configs = combinations(
        ROWS=[1 << shift for shift in range(4 if tall else 0, 8)],
        WIDTH=[1 << shift for shift in range(6, 16) if 1 << shift <= max(power_of_two(span), 64)],
        num_warps=(2, 4, 8) if span <= 256 else (4, 8, 16),
    )
    return [config for config in configs if sensible(config)]


def _chunks(scheme: PaddleParams, span: int, config: Config) -> int:
    """The chunks that cover a span, or 0 if a program cannot hold so many."""
    chunks = cdiv(span, config["WIDTH"])
    per_thread = chunks * config["ROWS"] * config["WIDTH"] // (32 * config["num_warps"])
    return chunks if scheme.group or per_thread <= _HELD else 0


def encoder(
    scheme: PaddleParams, rounding: str, weight: torch.Tensor, allocate: Callable[[], Tensors]
) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns."""
    N, K = weight.shape
    span = scheme.group or K
    per_row = cdiv(K, span)

    def run(config: Config) -> Tensors:
        tensors = allocate()
        launch(
            encode_strips,
            cdiv(N, config["ROWS"]) * per_row,
            (as_matrix(weight), scheme.cells(tensors["weight"]), tensors["scale"], N, per_row),
            METHOD=_method(scheme, rounding),
            SIGNED_ZERO=rounding == "cpu" and not scheme.group,
            GROUP=scheme.group or 0,
            CHUNKS=_chunks(scheme, span, config),
            INDEX=index_type(N * K, [weight]),
            **scheme.constants,
            **config,
        )
        return tensors

    # Where either side runs along N, a program needs many rows to touch whole sectors.
    tall = scheme.layout == "sm70" or is_transposed(weight)
    small, large = sorted(weight.stride())
    vectors = small == 1 and all(size % 16 == 0 for size in (large, K, weight.data_ptr()))
    problem, rule = scheme.problem(f"encode.{rounding}", weight), _rule(scheme, span, tall, vectors)
    return Job(
        problem, weight.device, rule, lambda: _space(scheme, span, tall), run, [encode_strips]
    )
