"""Encodes blocks in one pass. Each program takes VECTORS vectors of 8 weights, in whole blocks."""

import functools

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs.gguf import direct, search
from weightpress.kernels.codecs.gguf.layout import layout_of
from weightpress.kernels.codecs.vectors import as_matrices, flat_pointers, vector_job
from weightpress.kernels.common.addressing import Matrix, as_matrix, block_indices, columns, locate
from weightpress.kernels.common.launch import index_type, launch
from weightpress.quant.gguf_blocks import BlockType, multipliers, stretches
from weightpress.specs import Tensors


@triton.jit
def _store_bytes(ptr: tl.tensor, inside: tl.tensor, values: tl.tensor) -> None:
    """Store [blocks, count] from each block's `ptr` on."""
    at = ptr[:, None] + tl.arange(0, values.shape[1])[None, :]
    tl.store(at, values.to(tl.uint8), inside[:, None])


@triton.jit
def _store_plane(
    ptr: tl.tensor, inside: tl.tensor, values: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr
) -> None:
    """Store unsigned values [blocks, count] of BITS each."""
    BLOCKS: tl.constexpr = values.shape[0]
    BYTES: tl.constexpr = values.shape[1] * BITS // 8
    fields = tl.reshape(values ^ 128 if BITS == 8 else values, BLOCKS, BYTES // RUN, 8 // BITS, RUN)
    runs = tl.sum(fields << (BITS * tl.arange(0, 8 // BITS))[None, None, :, None], 2)
    _store_bytes(ptr, inside, tl.reshape(runs, BLOCKS, BYTES))


@triton.jit
def _store_planes(
    ptr: tl.tensor, inside: tl.tensor, values: tl.tensor, T: tl.constexpr, FACTORS: tl.constexpr
) -> None:
    PLANES: tl.constexpr = T.FACTORS if FACTORS else T.CODES
    if len(PLANES) > 3:
        _store_plane(ptr + PLANES[3], inside, values >> PLANES[1], PLANES[4], PLANES[5])
        values &= (1 << PLANES[1]) - 1
    _store_plane(ptr + PLANES[0], inside, values, PLANES[1], PLANES[2])


@triton.jit
def _store_factors(
    ptr: tl.tensor, inside: tl.tensor, a: tl.tensor, b: tl.tensor, T: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = ptr.shape[0]
    if T.SCATTERED:
        a, later_a = tl.split(tl.permute(tl.reshape(a, BLOCKS, 2, 4), 0, 2, 1))
        b, later_b = tl.split(tl.permute(tl.reshape(b, BLOCKS, 2, 4), 0, 2, 1))
        _store_bytes(ptr + 4, inside, a | later_a >> 4 << 6)
        _store_bytes(ptr + 8, inside, b | later_b >> 4 << 6)
        _store_bytes(ptr + 12, inside, later_a & 15 | later_b << 4)
    elif T.M > 0:
        _store_bytes(ptr + T.FACTORS[0], inside, tl.reshape(a | b << 4, BLOCKS, T.SIZE // T.GROUP))
    else:
        raised = tl.reshape(a, BLOCKS, T.SIZE // T.GROUP) + (1 << T.FACTOR_BITS - 1)
        _store_planes(ptr, inside, raised, T, True)


@triton.jit(do_not_specialize=["per_row"])
def encode_blocks(
    weight: Matrix,
    blocks_ptr: tl.tensor,
    importance_ptr: tl.tensor,
    tried_ptr: tl.tensor,  # a search's multipliers and then its stretches; None if direct
    count: tl.tensor,
    per_row: tl.tensor,  # groups
    TRIES: tl.constexpr,
    STRETCHES: tl.constexpr,
    T: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = 8 * VECTORS // T.SIZE
    group = block_indices(tl.program_id(0), 8 * VECTORS // T.GROUP, INDEX)
    if tried_ptr is None:  # weights i and i + 16 share a byte, so one thread loads both
        at = columns(group * 32, 16)
        low = tl.load(flat_pointers(weight, at), at < count, 0.0)
        high = tl.load(flat_pointers(weight, at + 16), at < count, 0.0)
        w = tl.reshape(tl.permute(tl.join(low, high), 0, 2, 1), BLOCKS, 32)
    else:
        at = columns(group * T.GROUP, T.GROUP)
        w = tl.load(flat_pointers(weight, at), at < count, 0.0)
    block = block_indices(tl.program_id(0), BLOCKS, INDEX)
    ptr, inside = blocks_ptr + block.to(tl.int64) * T.BYTES, block * T.SIZE < count
    if tried_ptr is None:
        codes, d, m = direct.quantize(w, T)
    else:
        importance = None
        if importance_ptr is not None:
            importance = tl.load(
                importance_ptr + columns(locate(group, per_row)[1] * T.GROUP, T.GROUP)
            )
        codes, d, m, a, b = search.quantize(w, importance, tried_ptr, TRIES, STRETCHES, T)
        if T.FACTOR_BITS > 0:
            _store_factors(ptr, inside, a, b, T)
    _store_planes(ptr, inside, tl.reshape(codes, BLOCKS, T.SIZE), T, False)
    if T.MXFP4:
        tl.store(ptr, d.to(tl.uint8), inside)
    else:
        tl.store((ptr + T.D).to(tl.pointer_type(tl.float16)), d, inside)
    if T.M > 0:
        tl.store((ptr + T.M).to(tl.pointer_type(tl.float16)), m, inside)


@functools.cache
def _tried(block: BlockType, device: torch.device) -> torch.Tensor:
    return torch.tensor(
        multipliers(block) + stretches(block, True), dtype=torch.float32, device=device
    )


def encoder(
    block: BlockType, weight: torch.Tensor, searches: bool, importance: torch.Tensor | None
) -> Job[Tensors]:
    (N, K), count = weight.shape, weight.numel()
    tables = (importance, _tried(block, weight.device)) if searches else (None, None)
    options = {
        "TRIES": len(multipliers(block)),
        "STRETCHES": len(stretches(block, importance is not None)),
        "T": layout_of(block),
        "INDEX": index_type(count, [weight]),
    }

    def run(config: Config) -> Tensors:
        data = weight.new_empty((N, K // block.size * block.nbytes), dtype=torch.uint8)
        args = (*as_matrices(1, weight), data, *tables, count, K // block.group)
        launch(encode_blocks, cdiv(count, 8 * config["VECTORS"]), args, **options, **config)
        return {"blocks": data}

    name = f"gguf.{block.name.lower()}.{'search' if searches else 'encode'}"
    return vector_job(
        Problem(name, weight.dtype, N, K),
        as_matrix(weight),
        run,
        encode_blocks,
        per_thread=4 if not searches else 1 if block.m else 2,  # more would spill
    )
