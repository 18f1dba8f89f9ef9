"""The encoder of Paddle's formats.

A program takes ROWS rows, and in each row one group, or the whole row for per-row scales. If those
weights fit in its registers, as CHUNKS tiles of WIDTH columns, it reads them once. Otherwise it
reads them twice: forwards for the scales, then backwards for the codes, to reuse what is in L2.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.bits import cdiv
from weightpress.kernels.codecs import Allocator
from weightpress.kernels.codecs.paddle import layout
from weightpress.kernels.codecs.paddle.layout import PaddleParams, store_fields, ways
from weightpress.kernels.codecs.paddle.quantize import quantize_chunk, rounding_method, row_factors
from weightpress.kernels.codecs.subnormal_scales import raise_if_clipped
from weightpress.kernels.codecs.vectors import launch_tiles
from weightpress.kernels.common.addressing import Matrix, block_indices, entry, locate
from weightpress.kernels.common.launch import next_power_of_2
from weightpress.kernels.common.numerics import maximum, narrow, round_to, widen
from weightpress.specs import Tensors

_PER_THREAD = 64  # the weights that a thread can keep in registers
_MAX_ROW = 16 * 32 * _PER_THREAD  # the longest row that 16 warps can keep


@triton.jit
def _load(
    weight: Matrix,
    n: tl.tensor,
    k0: tl.tensor,
    N: tl.tensor,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tuple:
    """WIDTH columns of the rows `n` from column `k0` on, as one tile for each way."""
    chunk: tl.tuple = ()
    j = tl.arange(0, WIDTH // ways(LAYOUT, BITS))
    for way in tl.static_range(ways(LAYOUT, BITS)):
        k = (k0 + layout.way_column(j, way, LAYOUT, BITS))[None, :]
        chunk += (tl.load(entry(weight, n[:, None], k), (n < N)[:, None] & (k < weight.K), 0.0),)
    return chunk


@triton.jit
def _update_absmax(peak: tl.tensor, chunk: tl.tuple) -> tl.tensor:
    """Update a running maximum of magnitudes. As bits, NaN and infinity order above the rest."""
    for way in tl.static_range(len(chunk)):
        peak = maximum(peak, chunk[way].to(tl.int16, bitcast=True) & 0x7FFF)
    return peak


@triton.jit
def encode_tiles(
    weight: Matrix,
    packed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    N: tl.tensor,
    per_row: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    BIAS: tl.constexpr,
    METHOD: tl.constexpr,
    SIGNED_ZERO: tl.constexpr,  # whether a row of zeros has its first weight as its scale
    GROUP: tl.constexpr,  # 0 for whole rows
    CHUNKS: tl.constexpr,  # 0 to read whole rows twice
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    pid_n, group = locate(tl.program_id(0).to(INDEX), per_row)
    n0, start = pid_n * ROWS, group * GROUP
    n = n0 + tl.arange(0, ROWS)

    peak = tl.zeros((ROWS, WIDTH // ways(LAYOUT, BITS)), tl.int16)
    chunks: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        chunks += (_load(weight, n, start + i * WIDTH, N, WIDTH, LAYOUT, BITS),)
        peak = _update_absmax(peak, chunks[i])
    step = tl.zeros_like(start)
    if CHUNKS == 0:
        while step * WIDTH < weight.K:
            peak = _update_absmax(peak, _load(weight, n, step * WIDTH, N, WIDTH, LAYOUT, BITS))
            step += 1

    SCALE: tl.constexpr = scales_ptr.dtype.element_ty
    absmax = widen(tl.max(peak, 1).to(tl.int16).to(weight.ptr.dtype.element_ty, bitcast=True))
    QMAX: tl.constexpr = (1 << (BITS - 1)) - 1.0
    nearest = round_to(tl.math.div_rn(absmax, QMAX), SCALE)
    scale = raise_if_clipped(nearest, absmax, QMAX, SCALE)
    if METHOD == "absmax" and tl.float16 == SCALE:  # the divisor must fit a subnormal scale
        coarse = tl.abs(absmax - nearest * QMAX) > nearest * (QMAX / 16)
        absmax = tl.where(coarse, scale * QMAX, absmax)
    factors = row_factors(absmax, scale, METHOD, BITS)

    for i in tl.static_range(CHUNKS):
        fields = quantize_chunk(chunks[i], factors, METHOD, BITS, BIAS)
        store_fields(packed_ptr, fields, n0, start + i * WIDTH, N, weight.K, LAYOUT, BITS)
    if CHUNKS == 0:
        while step > 0:
            step -= 1
            chunk = _load(weight, n, step * WIDTH, N, WIDTH, LAYOUT, BITS)
            fields = quantize_chunk(chunk, factors, METHOD, BITS, BIAS)
            store_fields(packed_ptr, fields, n0, step * WIDTH, N, weight.K, LAYOUT, BITS)

    scale_row = block_indices(pid_n, ROWS, INDEX)
    if SIGNED_ZERO:
        first = tl.load(entry(weight, scale_row, start), scale_row < N)
        scale = tl.where(absmax == 0, widen(first), scale)
    tl.store(scales_ptr + group * N + scale_row, narrow(scale, SCALE), scale_row < N)


def _default_config(params: PaddleParams, size: int, along_n: bool, aligned: bool) -> Config:
    if params.group:
        rows = 64 if along_n and aligned else 4096 // params.group
        return {"ROWS": rows, "WIDTH": params.group, "num_warps": max(rows * params.group >> 10, 4)}
    width = max(next_power_of_2(size), 64)
    if along_n:
        width = min(width, 512 if aligned else 128)
        return {"ROWS": 32, "WIDTH": width, "num_warps": max(width // 32, 4) if aligned else 8}
    if size <= 2048:
        width = min(width, 256 * params.ways)
        return {"ROWS": 1024 * params.ways // width, "WIDTH": width, "num_warps": 4}
    warps = min(max(width // (32 * _PER_THREAD), 4), 16)
    return {"ROWS": 1, "WIDTH": warps * 256 * params.ways, "num_warps": warps}


def _space(params: PaddleParams, size: int, along_n: bool) -> list[Config]:
    def sensible(config: Config) -> bool:
        threads = 32 * config["num_warps"]
        per_chunk = config["ROWS"] * config["WIDTH"] // threads
        once = along_n or size > _MAX_ROW or _chunks(params, size, config) > 0
        return once and 8 * params.ways <= per_chunk <= 16 * max(params.ways, 2)

    widest = max(next_power_of_2(size), 64)
    configs = combinations(
        ROWS=[1 << shift for shift in range(4 if along_n else 0, 8)],
        WIDTH=[1 << shift for shift in range(6, 16) if 1 << shift <= widest],
        num_warps=(2, 4, 8) if size <= 256 else (4, 8, 16),
    )
    return [config for config in configs if sensible(config)]


def _chunks(params: PaddleParams, size: int, config: Config) -> int:
    """How many chunks cover `size` columns, or 0 if they do not fit in a program's registers."""
    chunks = cdiv(size, config["WIDTH"])
    per_thread = chunks * config["ROWS"] * config["WIDTH"] // (32 * config["num_warps"])
    return chunks if params.group or per_thread <= _PER_THREAD else 0


def encoder(
    params: PaddleParams, rounding: str, weight: torch.Tensor, allocate: Allocator
) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns."""
    K = weight.shape[1]
    size = params.group or K
    constants = {**params.constants, "GROUP": params.group or 0}
    constants["METHOD"] = rounding_method(params, rounding)
    constants["SIGNED_ZERO"] = rounding == "cpu" and not params.group

    def run(config: Config) -> Tensors:
        tensors = allocate()
        args = (params.words(tensors["weight"]), tensors["scale"])
        options = {**constants, **config, "CHUNKS": _chunks(params, size, config)}
        launch_tiles(encode_tiles, weight, args, cdiv(K, size), **options)
        return tensors

    # If the weight or the codes are contiguous along N, only many rows fill whole sectors.
    along_n = params.layout == "sm70" or layout.is_transposed(weight)
    small, large = sorted(weight.stride())
    aligned = small == 1 and all(n % 16 == 0 for n in (large, K, weight.data_ptr()))
    problem = params.problem(f"encode.{rounding}", weight)
    default = _default_config(params, size, along_n, aligned)
    space = partial(_space, params, size, along_n)
    return Job(problem, weight.device, default, space, run, [encode_tiles])
