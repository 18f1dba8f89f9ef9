"""Encodes a symmetric scaled format that has one scale to a block, in one read."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.kernels.codecs.scaled.codec import ScaledParams, calibrate, extremes, quantize
from weightpress.kernels.codecs.scaled.fields import store_codes
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate, run_of, tile
from weightpress.kernels.common.launch import Tensors, index_type, launch
from weightpress.kernels.common.numerics import narrow

_RULE: Config = {"CHUNKS": 8, "num_warps": 8}


@triton.jit(do_not_specialize=["N"])
def encode_blocks(
    weight: Matrix,
    codes: Matrix,
    scales: Matrix,
    N: tl.tensor,
    per_row: tl.tensor,
    CODEC: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = ROWS // CHUNKS
    band, group = locate(run_of(tl.program_id(0), 1, INDEX), per_row)
    row = band * ROWS + tl.arange(0, HEIGHT)
    start = tl.broadcast_to(group * GROUP, HEIGHT)

    chunks: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        pointers, mask = tile(weight, row + i * HEIGHT, start, row + i * HEIGHT < N, GROUP)
        chunks += (tl.load(pointers, mask, 0.0),)

    largest = tl.max(extremes(chunks, True)[1], 0)
    scale, zero = calibrate(largest, largest, CODEC, True, weight.ptr.dtype.element_ty)
    for i in tl.static_range(CHUNKS):
        fields = quantize(chunks[i], scale, zero, CODEC, True)
        store_codes(codes, row + i * HEIGHT, start, fields, row + i * HEIGHT < N, GROUP, CODEC.BITS)
    tl.store(entry(scales, band, group), narrow(scale, weight.ptr.dtype.element_ty))


def _space() -> list[Config]:
    return combinations(CHUNKS=(1, 2, 4), num_warps=(8, 16))


def encoder(
    scheme: ScaledParams, weight: torch.Tensor, allocate: Callable[[], Tensors]
) -> Job[Tensors]:
    N, K = weight.shape

    def run(config: Config) -> Tensors:
        tensors = allocate()
        codes, scales, _ = scheme.arguments(tensors)
        launch(
            encode_blocks,
            scales.ptr.numel(),
            (as_matrix(weight), codes, scales, N, scales.ptr.shape[1]),
            CODEC=scheme.codec,
            ROWS=scheme.rows,
            GROUP=scheme.group,
            INDEX=index_type(N * K, [weight]),
            **config,
        )
        return tensors

    sources = [encode_blocks, scheme.codec]
    return Job(scheme.problem("encode", weight), weight.device, _RULE, _space, run, sources)
