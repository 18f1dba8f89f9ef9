"""The decoder of the scaled formats, and the choice of their encoder."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job
from weightpress.kernels.codecs.scaled import blocks, one_pass, two_pass
from weightpress.kernels.codecs.scaled.codec import ScaledParams
from weightpress.kernels.codecs.scaled.fields import load_codes
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    columns,
    entry,
    locate,
    run_of,
    tile,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch
from weightpress.kernels.common.numerics import narrow, widen


@triton.jit(do_not_specialize=["total"])
def decode_octets(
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
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    inside = piece < total
    row, octet = locate(piece, per_row)
    place = piece if out.stride_n is None else octet
    pointers, mask = tile(out, row, place * 8, inside, 8)
    fields = load_codes(codes, row, place, inside, CODEC.BITS)

    PER_OCTET: tl.constexpr = group_index_ptr is None and GROUP % 8 == 0
    owner = locate(row, ROWS)[0]
    if PER_OCTET:
        place = piece if scales.stride_n is None else octet
        group = locate(place, GROUP // 8)[0] if GROUP > 0 else tl.zeros_like(place)
        known = inside
    else:
        k = columns(octet * 8, 8)
        group = k // GROUP if group_index_ptr is None else tl.load(group_index_ptr + k, mask)
        owner, known = owner[:, None], mask
    scale = widen(tl.load(entry(scales, owner, group), known))
    if SYMMETRIC:
        zero = tl.zeros(scale.shape, tl.int32)
    else:
        zero = CODEC.load_zero(zeros, owner, group, known, CODEC.BITS)
    if PER_OCTET:
        scale, zero = scale[:, None], zero[:, None]

    values = CODEC.to_value(fields, zero, CODEC.BITS) * scale
    tl.store(pointers, narrow(values, out.ptr.dtype.element_ty), mask)


def encoder(
    scheme: ScaledParams, weight: torch.Tensor, allocate: Callable[[], Tensors]
) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns."""
    if scheme.rows not in (1, None):
        return blocks.encoder(scheme, weight, allocate)
    if one_pass.fits(scheme, weight.shape[1]):
        return one_pass.encoder(scheme, weight, allocate)
    return two_pass.encoder(scheme, weight, allocate)


def decoder(scheme: ScaledParams, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    N, K = out.shape
    octets, span = cdiv(K, 8), scheme.span(K)
    group_index = tensors.get("weight_g_idx")
    dense, (codes, scales, zeros) = as_matrix(out), scheme.arguments(tensors)
    if scheme.unpadded(K) and out.is_contiguous():
        dense, codes = dense.flat(), codes.flat()
    regular = scheme.rows == 1 and span < K and span % 8 == 0 and K % span == 0
    if regular and scheme.symmetric and group_index is None:
        scales = scales.flat()

    def run(config: Config) -> torch.Tensor:
        launch(
            decode_octets,
            cdiv(N * octets, config["OCTETS"]),
            (dense, codes, scales, zeros, group_index, N * octets, octets),
            CODEC=scheme.codec,
            SYMMETRIC=scheme.symmetric,
            ROWS=scheme.rows or 1,
            GROUP=span if span < K else 0,
            INDEX=index_type(N * octets * 8, [out]),
            **config,
        )
        return out

    problem = scheme.problem("decode", out)
    return Job(
        problem,
        out.device,
        vector_default_config(dense),
        vector_space,
        run,
        [decode_octets, scheme.codec],
    )
