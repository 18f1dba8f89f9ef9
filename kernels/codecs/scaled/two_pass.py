"""Encodes a scaled format in two reads: the first finds the extremes, the second the codes.

This serves a scale for the whole tensor, very long rows, and groups that end inside an octet.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job
from weightpress.kernels.codecs.scaled.codec import ScaledParams, calibrate, extremes, quantize
from weightpress.kernels.codecs.scaled.fields import store_codes
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    backwards,
    columns,
    entry,
    locate,
    run_of,
    store_shape,
    tile,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch, power_of_two
from weightpress.kernels.common.numerics import narrow, nearest_integer


@triton.jit(do_not_specialize=["total", "per_group"])
def find_extremes(
    weight: Matrix,
    found: Matrix,  # int32 pairs, zeroed
    total: tl.tensor,
    per_group: tl.tensor,
    per_row: tl.tensor,
    span: tl.tensor,
    SYMMETRIC: tl.constexpr,
    INDEX: tl.constexpr,
    PIECES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), PIECES, INDEX)
    inside = piece < total
    unit, part = locate(piece, per_group)
    row, group = locate(unit, per_row)
    pointers, mask = tile(weight, row, group * span + part * WIDTH, inside, WIDTH)
    w = tl.load(pointers, mask & (columns(part * WIDTH, WIDTH) < span), 0.0)
    below, above = extremes((w,), SYMMETRIC)
    tl.atomic_max(entry(found, row, group), above, inside, sem="relaxed")
    if not SYMMETRIC:
        tl.atomic_max(entry(found, row, group) + 1, below, inside, sem="relaxed")


@triton.jit(do_not_specialize=["N", "K", "per_row", "span"])
def encode_octets(
    weight: Matrix,
    found: Matrix,
    codes: Matrix,
    scales: Matrix,
    zeros: Matrix,
    shape_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    per_row: tl.tensor,
    span: tl.tensor,
    CODEC: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    SHARED_BY: tl.constexpr,  # the largest of "tensor", "octet" and "weight" that has one scale
    PADDED: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(backwards(), OCTETS, INDEX)
    inside = piece < N.to(INDEX) * per_row
    row, octet = locate(piece, per_row)
    start = (piece if weight.stride_n is None else octet) * 8
    pointers, mask = tile(weight, row, start, inside, 8)
    w = tl.load(pointers, mask, 0.0)

    if SHARED_BY == "tensor":
        owner = tl.zeros((1, 1), INDEX)
        group, known, first = owner, owner == 0, owner == backwards()
    else:
        k = columns(octet * 8, 1 if SHARED_BY == "octet" else 8)
        owner = tl.broadcast_to(row[:, None], k.shape)
        group, j = locate(k, span)
        known = inside[:, None] & (k < K)
        first = known & (j == 0)
    above = tl.load(entry(found, owner, group), known, 0)
    below = tl.load(entry(found, owner, group) + 1, known, 0)
    scale, zero = calibrate(below, above, CODEC, SYMMETRIC, w.dtype)

    fields = quantize(w, scale, zero, CODEC, SYMMETRIC)
    if PADDED:
        fields = tl.where(mask, fields, 0)
    store_codes(codes, row, start, fields, inside, 8, CODEC.BITS)
    tl.store(entry(scales, owner, group), narrow(scale, w.dtype), first)
    if not SYMMETRIC:
        CODEC.store_zero(zeros, owner, group, nearest_integer(zero), first, CODEC.BITS)
    store_shape(shape_ptr, (N, K))


def _measure(scheme: ScaledParams, weight: torch.Tensor, config: Config) -> Matrix:
    """The first pass."""
    if scheme.rows is None and weight.is_contiguous():
        weight = weight.view(1, -1)  # one long row takes one atomic operation per program
    N, K = weight.shape
    span = scheme.span(K)
    width = min(power_of_two(span), 8 * config["OCTETS"])
    pieces = 8 * config["OCTETS"] // width
    per_group, per_row = cdiv(span, width), cdiv(K, span)
    pairs = weight.new_zeros((N if scheme.rows else 1, per_row, 2), dtype=torch.int32)
    found = Matrix(pairs, None, *(pairs.stride()[:2] if scheme.rows else (0, 0)))
    total = N * per_row * per_group
    launch(
        find_extremes,
        cdiv(total, pieces),
        (as_matrix(weight), found, total, per_group, per_row, span),
        SYMMETRIC=scheme.symmetric,
        INDEX=index_type(total, [weight, pairs]),
        PIECES=pieces,
        WIDTH=width,
        num_warps=config["num_warps"],
    )
    return found


def encoder(
    scheme: ScaledParams, weight: torch.Tensor, allocate: Callable[[], Tensors]
) -> Job[Tensors]:
    N, K = weight.shape
    octets, span = cdiv(K, 8), scheme.span(K)
    shared_by = "octet" if span % 8 == 0 or span == K else "weight"

    def run(config: Config) -> Tensors:
        found = _measure(scheme, weight, config)
        tensors = allocate()
        dense, (codes, scales, zeros) = as_matrix(weight), scheme.arguments(tensors)
        if scheme.unpadded(K) and weight.is_contiguous():
            dense, codes = dense.flat(), codes.flat()
        launch(
            encode_octets,
            cdiv(N * octets, config["OCTETS"]),
            (dense, found, codes, scales, zeros, tensors.get("weight_shape"), N, K, octets, span),
            CODEC=scheme.codec,
            SYMMETRIC=scheme.symmetric,
            SHARED_BY=shared_by if scheme.rows else "tensor",
            PADDED=K % 8 != 0,
            INDEX=index_type(N * octets * 8, [weight, found.ptr]),
            **config,
        )
        return tensors

    rule, sources = (
        vector_default_config(as_matrix(weight)),
        [find_extremes, encode_octets, scheme.codec],
    )
    return Job(scheme.problem("encode", weight), weight.device, rule, vector_space, run, sources)
