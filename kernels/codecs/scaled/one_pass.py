"""The encoder for scaled formats whose groups, or rows, fit in registers. It reads the weight once.

A program takes GROUPS consecutive groups. It loads each group in chunks of WIDTH columns, which
WIDTH / 8 threads share. With groups of 128 and WIDTH = 32:

    columns   0..31         32..63        64..95        96..127
    threads   t0 t1 t2 t3   t0 t1 t2 t3   t0 t1 t2 t3   t0 t1 t2 t3

Every thread that shares a group computes its scale, so narrower chunks repeat less of that work.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.bits import cdiv
from weightpress.kernels.codecs import Allocator
from weightpress.kernels.codecs.extremes import extremes
from weightpress.kernels.codecs.scaled.codec import ScaledParams, choose_qparams, quantize
from weightpress.kernels.codecs.scaled.fields import store_codes
from weightpress.kernels.common import addressing
from weightpress.kernels.common.addressing import Matrix, block_indices, columns, locate, tile
from weightpress.kernels.common.launch import index_type, launch, next_power_of_2
from weightpress.kernels.common.numerics import narrow, nearest_integer
from weightpress.specs import Tensors

_MAX_GROUP = 1 << 15  # 16 warps hold a group of this size at 64 weights per thread


@triton.jit(do_not_specialize=["N", "K"])
def encode_groups(
    weight: Matrix,
    codes: Matrix,
    scales_ptr: tl.tensor,
    zeros: Matrix,
    shape_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    per_row: tl.tensor,
    CODEC: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    GROUP: tl.constexpr,  # for per-row scales, K rounded up to a multiple of WIDTH
    PADDED: tl.constexpr,  # whether a row of codes ends in padding, which must be 0
    INDEX: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (GROUP + WIDTH - 1) // WIDTH
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    index = block_indices(tl.program_id(0), GROUPS, INDEX)
    inside = index < N.to(INDEX) * per_row
    row, group = locate(index, per_row)
    start = (index if weight.stride_n is None else group) * GROUP

    chunks: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        pointers, mask = tile(weight, row, start + i * WIDTH, inside, WIDTH)
        if (i + 1) * WIDTH > GROUP:
            mask &= (tl.arange(0, WIDTH) < GROUP - i * WIDTH)[None, :]
        chunks += (tl.load(pointers, mask, 0.0),)

    scale, zero = choose_qparams(extremes(chunks, SYMMETRIC), CODEC, SYMMETRIC, DTYPE)
    for i in tl.static_range(CHUNKS):
        fields = quantize(chunks[i], scale[:, None], zero[:, None], CODEC, SYMMETRIC)
        if PADDED:
            fields = tl.where(columns(start + i * WIDTH, WIDTH) < K, fields, 0)
        store_codes(codes, row, start + i * WIDTH, fields, inside, GROUP - i * WIDTH, CODEC.BITS)
    tl.store(scales_ptr + index, narrow(scale, DTYPE), inside)
    if not SYMMETRIC:
        CODEC.store_zero(zeros, row, group, nearest_integer(zero), inside, CODEC.BITS)
    addressing.store_shape(shape_ptr, (N, K))


def fits(params: ScaledParams, K: int) -> bool:
    """Whether each group fits in registers and shares no byte of codes with the next group."""
    size = params.group_size(K)
    return params.rows == 1 and size <= _MAX_GROUP and (size % 8 == 0 or size == K)


def _default_config(size: int, symmetric: bool) -> Config:
    if size <= 512:
        # Eight threads per group store whole 32-byte sectors, even of 4-bit codes. A zero point
        # takes so long to compute that asymmetric groups are better shared by four threads or two.
        width = max(next_power_of_2(size), 8)
        if size > 64 or not symmetric:
            width = min(max(width // 2, 8), 64 if symmetric or size > 128 else 32)
        groups = 1024 // width * max(4 // cdiv(size, width), 1)
        return {"WIDTH": width, "GROUPS": groups, "num_warps": 4}
    width = next_power_of_2(cdiv(size, 4))
    if -size % (width // 2) < -size % width or width > 4096:
        width //= 2  # up to eight chunks, with fewer idle lanes
    warps = max(width // 256, 4)
    return {"WIDTH": width, "GROUPS": warps * 256 // width, "num_warps": warps}


def _space(size: int) -> list[Config]:
    def sensible(config: Config) -> bool:
        per_chunk = config["GROUPS"] * config["WIDTH"] // (32 * config["num_warps"])
        return 8 <= per_chunk <= 16 and 16 <= per_chunk * cdiv(size, config["WIDTH"]) <= 64

    configs = combinations(
        WIDTH=sorted({max(next_power_of_2(size) >> shift, 8) for shift in range(4)}),
        GROUPS=[1 << shift for shift in range(10)],
        num_warps=(2, 4, 8) if size <= 1024 else (4, 8, 16, 32),
    )
    return [config for config in configs if sensible(config)]


def encoder(params: ScaledParams, weight: torch.Tensor, allocate: Allocator) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns."""
    N, K = weight.shape
    size = params.group_size(K)
    per_row = cdiv(K, size)

    def run(config: Config) -> Tensors:
        tensors = allocate()
        # Rounding a whole row up lets one compiled kernel serve many K.
        group = size if per_row > 1 else cdiv(K, config["WIDTH"]) * config["WIDTH"]
        dense, codes, scales, zeros = params.arguments(weight, tensors, flatten=K % group == 0)
        launch(
            encode_groups,
            cdiv(N * per_row, config["GROUPS"]),
            (dense, codes, scales.ptr, zeros, tensors.get("weight_shape"), N, K, per_row),
            CODEC=params.codec,
            SYMMETRIC=params.symmetric,
            GROUP=group,
            PADDED=not params.unpadded(K),
            INDEX=index_type(N * per_row * group, [weight]),
            **config,
        )
        return tensors

    problem, sources = params.problem("encode", weight), [encode_groups, params.codec]
    default = _default_config(size, params.symmetric)
    return Job(problem, weight.device, default, lambda: _space(size), run, sources)
