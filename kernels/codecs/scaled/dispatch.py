"""The entry points of the scaled formats: the choice of an encoder, and the one decoder.

Decoding takes one pass. Each program unpacks a block of vectors and multiplies by their scales.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job
from weightpress.kernels.codecs import Allocator
from weightpress.kernels.codecs.scaled import blocks, one_pass, two_pass
from weightpress.kernels.codecs.scaled.codec import ScaledParams
from weightpress.kernels.codecs.scaled.fields import load_codes
from weightpress.kernels.codecs.vectors import launch_vectors, vector_job
from weightpress.kernels.common import addressing
from weightpress.kernels.common.addressing import Matrix, block_indices, entry, locate, tile
from weightpress.kernels.common.numerics import narrow, widen
from weightpress.specs import Tensors


@triton.jit(do_not_specialize=["total"])
def decode_vectors(
    out: Matrix,
    codes: Matrix,
    scales: Matrix,
    zeros: Matrix,
    group_index_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    CODEC: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,  # 0 for whole rows
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """ROWS by GROUP weights share a scale, unless `group_index_ptr` lists each column's group."""
    index = block_indices(tl.program_id(0), VECTORS, INDEX)
    inside = index < total
    row, vector = locate(index, per_row)
    offset = index if out.stride_n is None else vector
    pointers, mask = tile(out, row, offset * 8, inside, 8)
    fields = load_codes(codes, row, offset, inside, CODEC.BITS)

    # Load one scale per vector where its 8 weights must share a group, else one per weight.
    PER_VECTOR: tl.constexpr = group_index_ptr is None and GROUP % 8 == 0
    scale_row = locate(row, ROWS)[0]
    if PER_VECTOR:
        offset = index if scales.stride_n is None else vector
        group = locate(offset, GROUP // 8)[0] if GROUP > 0 else tl.zeros_like(offset)
        scale_mask = inside
    else:
        k = addressing.columns(vector * 8, 8)
        group = k // GROUP if group_index_ptr is None else tl.load(group_index_ptr + k, mask)
        scale_row, scale_mask = scale_row[:, None], mask
    scale = widen(tl.load(entry(scales, scale_row, group), scale_mask))
    if SYMMETRIC:
        zero = tl.zeros(scale.shape, tl.int32)
    else:
        zero = CODEC.load_zero(zeros, scale_row, group, scale_mask, CODEC.BITS)
    if PER_VECTOR:
        scale, zero = scale[:, None], zero[:, None]

    values = CODEC.to_value(fields, zero, CODEC.BITS) * scale
    tl.store(pointers, narrow(values, out.ptr.dtype.element_ty), mask)


def encoder(params: ScaledParams, weight: torch.Tensor, allocate: Allocator) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns."""
    if params.rows not in (1, None):
        return blocks.encoder(params, weight, allocate)
    if one_pass.fits(params, weight.shape[1]):
        return one_pass.encoder(params, weight, allocate)
    return two_pass.encoder(params, weight, allocate)


def decoder(params: ScaledParams, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    K = out.shape[1]
    size = params.group_size(K)
    group_index = tensors.get("weight_g_idx")
    dense, codes, scales, zeros = params.arguments(out, tensors)
    # Equal groups that fill the rows: a vector's number alone then gives its scale.
    regular = params.rows == 1 and size < K and size % 8 == 0 and K % size == 0
    if regular and params.symmetric and group_index is None:
        scales = scales.flat()
    args = (dense, codes, scales, zeros, group_index)
    constants = {"CODEC": params.codec, "SYMMETRIC": params.symmetric}
    granularity = {"ROWS": params.rows or 1, "GROUP": size if size < K else 0}

    def run(config: Config) -> torch.Tensor:
        launch_vectors(decode_vectors, out, args, **constants, **granularity, **config)
        return out

    return vector_job(params.problem("decode", out), dense, run, decode_vectors, params.codec)
