"""The encoder for symmetric scaled formats with one scale per 2-D block, in one pass.

A program takes one block of ROWS by GROUP weights and keeps it in registers, as CHUNKS tiles of
ROWS / CHUNKS rows each, while it finds the scale.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.kernels.codecs import Allocator
from weightpress.kernels.codecs.extremes import absmax_bits
from weightpress.kernels.codecs.scaled.codec import ScaledParams, choose_qparams, quantize
from weightpress.kernels.codecs.scaled.fields import store_codes
from weightpress.kernels.common.addressing import Matrix, block_indices, entry, locate, tile
from weightpress.kernels.common.launch import index_type, launch
from weightpress.kernels.common.numerics import narrow
from weightpress.specs import Tensors

_DEFAULT_CONFIG: Config = {"CHUNKS": 8, "num_warps": 8}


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
    block_row, group = locate(block_indices(tl.program_id(0), 1, INDEX), per_row)
    row = block_row * ROWS + tl.arange(0, HEIGHT)
    start = tl.broadcast_to(group * GROUP, HEIGHT)

    chunks: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        pointers, mask = tile(weight, row + i * HEIGHT, start, row + i * HEIGHT < N, GROUP)
        chunks += (tl.load(pointers, mask, 0.0),)

    absmax = tl.max(absmax_bits(chunks), 0)
    scale, zero = choose_qparams((absmax, absmax), CODEC, True, weight.ptr.dtype.element_ty)
    for i in tl.static_range(CHUNKS):
        fields = quantize(chunks[i], scale, zero, CODEC, True)
        store_codes(codes, row + i * HEIGHT, start, fields, row + i * HEIGHT < N, GROUP, CODEC.BITS)
    tl.store(entry(scales, block_row, group), narrow(scale, weight.ptr.dtype.element_ty))


def _space() -> list[Config]:
    return combinations(CHUNKS=(1, 2, 4), num_warps=(8, 16))


def encoder(params: ScaledParams, weight: torch.Tensor, allocate: Allocator) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns."""
    N, K = weight.shape

    def run(config: Config) -> Tensors:
        tensors = allocate()
        dense, codes, scales, _ = params.arguments(weight, tensors, flatten=False)
        launch(
            encode_blocks,
            scales.ptr.numel(),
            (dense, codes, scales, N, scales.ptr.shape[1]),
            CODEC=params.codec,
            ROWS=params.rows,
            GROUP=params.group,
            INDEX=index_type(N * K, [weight]),
            **config,
        )
        return tensors

    problem = params.problem("encode", weight)
    return Job(problem, weight.device, _DEFAULT_CONFIG, _space, run, [encode_blocks, params.codec])
