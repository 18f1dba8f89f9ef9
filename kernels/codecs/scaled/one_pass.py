"""Encodes a scaled format in one read: a program keeps whole groups, or rows, in registers."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.kernels.codecs.scaled.codec import ScaledParams, calibrate, extremes, quantize
from weightpress.kernels.codecs.scaled.fields import store_codes
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    columns,
    locate,
    run_of,
    store_shape,
    tile,
)
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch, power_of_two
from weightpress.kernels.common.numerics import narrow, nearest_integer

_LONGEST = 1 << 15  # weights to a group: 64 for each thread of 16 warps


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
    GROUP: tl.constexpr,  # a whole row is one group that reaches at least to its end
    PADDED: tl.constexpr,
    INDEX: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # A group arrives in chunks of WIDTH. The narrower they are, the fewer threads share a group
    # and repeat the work on its scale.
    CHUNKS: tl.constexpr = (GROUP + WIDTH - 1) // WIDTH
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    piece = run_of(tl.program_id(0), GROUPS, INDEX)
    inside = piece < N.to(INDEX) * per_row
    row, group = locate(piece, per_row)
    start = (piece if weight.stride_n is None else group) * GROUP

    chunks: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        pointers, mask = tile(weight, row, start + i * WIDTH, inside, WIDTH)
        if (i + 1) * WIDTH > GROUP:
            mask &= (tl.arange(0, WIDTH) < GROUP - i * WIDTH)[None, :]
        chunks += (tl.load(pointers, mask, 0.0),)

    below, above = extremes(chunks, SYMMETRIC)
    scale, zero = calibrate(below, above, CODEC, SYMMETRIC, DTYPE)
    for i in tl.static_range(CHUNKS):
        fields = quantize(chunks[i], scale[:, None], zero[:, None], CODEC, SYMMETRIC)
        if PADDED:
            fields = tl.where(columns(start + i * WIDTH, WIDTH) < K, fields, 0)
        store_codes(codes, row, start + i * WIDTH, fields, inside, GROUP - i * WIDTH, CODEC.BITS)
    tl.store(scales_ptr + piece, narrow(scale, DTYPE), inside)
    if not SYMMETRIC:
        CODEC.store_zero(zeros, row, group, nearest_integer(zero), inside, CODEC.BITS)
    store_shape(shape_ptr, (N, K))


def fits(scheme: ScaledParams, K: int) -> bool:
    """Whether each group fits in registers and shares no word of codes with the next."""
    span = scheme.span(K)
    return scheme.rows == 1 and span <= _LONGEST and (span % 8 == 0 or span == K)


def _rule(span: int, symmetric: bool) -> Config:
    if span <= 512:
        # Eight threads to a group store whole 32-byte sectors even of nibbles. A zero point costs
        # so much that four, or two, are the better trade.
        width = max(power_of_two(span), 8)
        if span > 64 or not symmetric:
            width = min(max(width // 2, 8), 64 if symmetric or span > 128 else 32)
        groups = 1024 // width * max(4 // cdiv(span, width), 1)
        return {"WIDTH": width, "GROUPS": groups, "num_warps": 4}
    width = power_of_two(cdiv(span, 4))
    if -span % (width // 2) < -span % width or width > 4096:
        width //= 2  # up to eight chunks, with fewer idle lanes
    warps = max(width // 256, 4)
    return {"WIDTH": width, "GROUPS": warps * 256 // width, "num_warps": warps}


def _space(span: int) -> list[Config]:
    def sensible(config: Config) -> bool:
        per_chunk = config["GROUPS"] * config["WIDTH"] // (32 * config["num_warps"])
        return 8 <= per_chunk <= 16 and 16 <= per_chunk * cdiv(span, config["WIDTH"]) <= 64

    configs = combinations(
        WIDTH=sorted({max(power_of_two(span) >> shift, 8) for shift in range(4)}),
        GROUPS=[1 << shift for shift in range(10)],
        num_warps=(2, 4, 8) if span <= 1024 else (4, 8, 16, 32),
    )
    return [config for config in configs if sensible(config)]


def encoder(
    scheme: ScaledParams, weight: torch.Tensor, allocate: Callable[[], Tensors]
) -> Job[Tensors]:
    N, K = weight.shape
    span = scheme.span(K)
    per_row = cdiv(K, span)

    def run(config: Config) -> Tensors:
        tensors = allocate()
        dense, (codes, scales, zeros) = as_matrix(weight), scheme.arguments(tensors)
        # Rounding a whole row up lets one compiled kernel serve many K.
        group = span if per_row > 1 else cdiv(K, config["WIDTH"]) * config["WIDTH"]
        if K % group == 0 and scheme.unpadded(K) and weight.is_contiguous():
            dense, codes = dense.flat(), codes.flat()
        launch(
            encode_groups,
            cdiv(N * per_row, config["GROUPS"]),
            (dense, codes, scales.ptr, zeros, tensors.get("weight_shape"), N, K, per_row),
            CODEC=scheme.codec,
            SYMMETRIC=scheme.symmetric,
            GROUP=group,
            PADDED=not scheme.unpadded(K),
            INDEX=index_type(N * per_row * group, [weight]),
            **config,
        )
        return tensors

    problem, sources = scheme.problem("encode", weight), [encode_groups, scheme.codec]
    rule = _rule(span, scheme.symmetric)
    return Job(problem, weight.device, rule, lambda: _space(span), run, sources)
