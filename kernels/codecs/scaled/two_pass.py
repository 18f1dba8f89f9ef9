"""The encoder for per-tensor scales, very long rows, and groups that end inside a vector.

Pass 1, `find_extremes`, cuts each group into chunks of WIDTH columns. A program reduces CHUNKS of
them, and merges the results into their groups' extremes with atomics.

Pass 2, `encode_vectors`, quantizes a block of vectors per program. It goes through the weight
backwards, to start with what pass 1 left in L2. Every thread derives its scales from the extremes,
and the thread that holds a group's first weight stores that group's scale and zero point.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job
from weightpress.bits import cdiv
from weightpress.kernels.codecs import Allocator
from weightpress.kernels.codecs.extremes import extremes
from weightpress.kernels.codecs.scaled.codec import ScaledParams, choose_qparams, quantize
from weightpress.kernels.codecs.scaled.fields import store_codes
from weightpress.kernels.codecs.vectors import vector_job
from weightpress.kernels.common import addressing
from weightpress.kernels.common.addressing import Matrix, block_indices, entry, locate, tile
from weightpress.kernels.common.launch import index_type, launch, next_power_of_2
from weightpress.kernels.common.numerics import narrow, nearest_integer
from weightpress.specs import Tensors


@triton.jit(do_not_specialize=["total", "per_group"])
def find_extremes(
    weight: Matrix,
    ranges: Matrix,  # for each group, two int32 that start as 0: (pos_bits, neg_bits)
    total: tl.tensor,
    per_group: tl.tensor,  # chunks
    per_row: tl.tensor,  # groups
    size: tl.tensor,
    SYMMETRIC: tl.constexpr,
    INDEX: tl.constexpr,
    CHUNKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index = block_indices(tl.program_id(0), CHUNKS, INDEX)
    inside = index < total
    group_index, chunk = locate(index, per_group)
    row, group = locate(group_index, per_row)
    pointers, mask = tile(weight, row, group * size + chunk * WIDTH, inside, WIDTH)
    w = tl.load(pointers, mask & (addressing.columns(chunk * WIDTH, WIDTH) < size), 0.0)
    neg_bits, pos_bits = extremes((w,), SYMMETRIC)
    tl.atomic_max(entry(ranges, row, group), pos_bits, inside, sem="relaxed")
    if not SYMMETRIC:
        tl.atomic_max(entry(ranges, row, group) + 1, neg_bits, inside, sem="relaxed")


@triton.jit(do_not_specialize=["N", "K", "per_row", "size"])
def encode_vectors(
    weight: Matrix,
    ranges: Matrix,
    codes: Matrix,
    scales: Matrix,
    zeros: Matrix,
    shape_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    per_row: tl.tensor,
    size: tl.tensor,
    CODEC: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    SHARED_BY: tl.constexpr,  # "tensor", "vector" or "weight": the largest that has one scale
    PADDED: tl.constexpr,  # whether a row of codes ends in padding, which must be 0
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    index = block_indices(addressing.reversed_program_id(), VECTORS, INDEX)
    inside = index < N.to(INDEX) * per_row
    row, vector = locate(index, per_row)
    start = (index if weight.stride_n is None else vector) * 8
    pointers, mask = tile(weight, row, start, inside, 8)
    w = tl.load(pointers, mask, 0.0)

    if SHARED_BY == "tensor":
        scale_row = tl.zeros((1, 1), INDEX)
        group, scale_mask = scale_row, scale_row == 0
        is_first = scale_row == addressing.reversed_program_id()
    else:
        k = addressing.columns(vector * 8, 1 if SHARED_BY == "vector" else 8)
        scale_row = tl.broadcast_to(row[:, None], k.shape)
        group, j = locate(k, size)
        scale_mask = inside[:, None] & (k < K)
        is_first = scale_mask & (j == 0)
    pos_bits = tl.load(entry(ranges, scale_row, group), scale_mask, 0)
    neg_bits = tl.load(entry(ranges, scale_row, group) + 1, scale_mask, 0)
    scale, zero = choose_qparams((neg_bits, pos_bits), CODEC, SYMMETRIC, w.dtype)

    fields = quantize(w, scale, zero, CODEC, SYMMETRIC)
    if PADDED:
        fields = tl.where(mask, fields, 0)
    store_codes(codes, row, start, fields, inside, 8, CODEC.BITS)
    tl.store(entry(scales, scale_row, group), narrow(scale, w.dtype), is_first)
    if not SYMMETRIC:
        CODEC.store_zero(zeros, scale_row, group, nearest_integer(zero), is_first, CODEC.BITS)
    addressing.store_shape(shape_ptr, (N, K))


def _find_ranges(params: ScaledParams, weight: torch.Tensor, config: Config) -> Matrix:
    """Run pass 1, and return the extremes of each group."""
    if params.rows is None and weight.is_contiguous():
        weight = weight.view(1, -1)  # one long row takes one atomic operation per program
    N, K = weight.shape
    size = params.group_size(K)
    width = min(next_power_of_2(size), 8 * config["VECTORS"])
    chunks = 8 * config["VECTORS"] // width
    per_group, per_row = cdiv(size, width), cdiv(K, size)
    pairs = weight.new_zeros((N if params.rows else 1, per_row, 2), dtype=torch.int32)
    ranges = Matrix(pairs, None, *(pairs.stride()[:2] if params.rows else (0, 0)))
    total = N * per_row * per_group
    launch(
        find_extremes,
        cdiv(total, chunks),
        (addressing.as_matrix(weight), ranges, total, per_group, per_row, size),
        SYMMETRIC=params.symmetric,
        INDEX=index_type(total, [weight, pairs]),
        CHUNKS=chunks,
        WIDTH=width,
        num_warps=config["num_warps"],
    )
    return ranges


def encoder(params: ScaledParams, weight: torch.Tensor, allocate: Allocator) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns."""
    N, K = weight.shape
    per_row, size = cdiv(K, 8), params.group_size(K)
    shared_by = "vector" if size % 8 == 0 or size == K else "weight"

    def run(config: Config) -> Tensors:
        ranges = _find_ranges(params, weight, config)
        tensors = allocate()
        dense, codes, scales, zeros = params.arguments(weight, tensors)
        launch(
            encode_vectors,
            cdiv(N * per_row, config["VECTORS"]),
            (dense, ranges, codes, scales, zeros, tensors.get("weight_shape"), N, K, per_row, size),
            CODEC=params.codec,
            SYMMETRIC=params.symmetric,
            SHARED_BY=shared_by if params.rows else "tensor",
            PADDED=K % 8 != 0,
            INDEX=index_type(N * per_row * 8, [weight, ranges.ptr]),
            **config,
        )
        return tensors

    problem, sources = params.problem("encode", weight), (find_extremes, encode_vectors)
    return vector_job(problem, addressing.as_matrix(weight), run, *sources, params.codec)
