"""The encoder and decoder of `nf4`, one pass each.

As in bitsandbytes, the weight is flattened to one long row, and each block of SIZE weights shares
an fp32 absmax. A code indexes 16 levels in [-1, 1], and a byte holds the earlier code in its high
nibble. Each program takes `VECTORS` consecutive vectors, which when encoding are whole blocks. A
short last block gets a launch of its own.
"""

import functools

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs import vectors
from weightpress.kernels.codecs.extremes import absmax_bits, from_bits
from weightpress.kernels.codecs.vectors import as_matrices, vector_job
from weightpress.kernels.common.addressing import Matrix, as_matrix, block_indices, columns, locate
from weightpress.kernels.common.launch import index_type, launch
from weightpress.kernels.common.numerics import narrow, nearest_integer, widen
from weightpress.quant.nf4_levels import LEVELS
from weightpress.specs import Tensors

_TINY = tl.constexpr(7136238)  # the bits of 1e-38, the smallest divisor


@triton.jit
def position(
    n: tl.tensor, k: tl.tensor, N: tl.tensor, K: tl.tensor, LAYOUT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The index of code (n, k) among the stored nibbles, counting low nibbles first."""
    return (n * K + k) ^ 1


@triton.jit
def _look_up(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`table[index]`, for a table in registers."""
    return tl.reshape(tl.gather(table, tl.reshape(index, index.numel), 0), index.shape)


@triton.jit
def encode_blocks(
    weight: Matrix,
    codes_ptr: tl.tensor,
    absmax_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    first: tl.tensor,  # the first block to encode
    stop: tl.tensor,  # one past the last weight to encode
    SIZE: tl.constexpr,
    SHORT: tl.constexpr,  # for a short last block, which bitsandbytes rounds differently
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    block = first + block_indices(tl.program_id(0), VECTORS * 8 // SIZE, INDEX)
    i = columns(block * SIZE, SIZE)
    w = tl.load(vectors.flat_pointers(weight, i), i < stop, 0.0)
    absmax = from_bits(absmax_bits((w,)), w.dtype)
    divisor = tl.maximum(absmax.to(tl.int32, bitcast=True), _TINY).to(tl.float32, bitcast=True)
    tl.store(absmax_ptr + block, divisor if SHORT else absmax, block * SIZE < stop)
    if SHORT:
        y = tl.math.div_rn(widen(w), divisor[:, None])
    else:
        y = widen(w) * tl.math.div_rn(1.0, divisor)[:, None]

    # Midpoint j lies between levels j and j + 1, and there this cubic is within 0.13 of j. So the
    # rounded cubic names a midpoint next to y, and one comparison with it settles the code.
    near = nearest_integer(tl.fma(tl.fma(tl.fma(y, -4.5677, 0.5615), y, 11.4848), y, 6.6349)) & 15
    j = tl.arange(0, 16)
    midpoints = (tl.load(levels_ptr + j) + tl.load(levels_ptr + tl.minimum(j + 1, 15))) * 0.5
    codes = near + ((_look_up(midpoints, near) - y).to(tl.uint32, bitcast=True) >> 31).to(tl.int32)

    even, odd = tl.split(tl.reshape(codes, VECTORS, 4, 2))
    pairs = columns((first * (SIZE // 8) + block_indices(tl.program_id(0), VECTORS, INDEX)) * 4, 4)
    tl.store(codes_ptr + pairs, (even * 16 + odd).to(tl.uint8), pairs < (stop + SHORT) >> 1)


@triton.jit
def decode_vectors(
    out: Matrix,
    codes_ptr: tl.tensor,
    absmax_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    count: tl.tensor,
    pairs: tl.tensor,
    SIZE: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    vector = block_indices(tl.program_id(0), VECTORS, INDEX)
    i = columns(vector * 4, 4)
    both = tl.load(codes_ptr + i, i < pairs, 0).to(tl.int32)
    codes = tl.reshape(tl.join(both >> 4, both & 15), VECTORS, 8)
    scale = tl.load(absmax_ptr + locate(vector, SIZE // 8)[0], vector * 8 < count)
    w = _look_up(tl.load(levels_ptr + tl.arange(0, 16)), codes) * scale[:, None]
    i = columns(vector * 8, 8)
    tl.store(vectors.flat_pointers(out, i), narrow(w, out.ptr.dtype.element_ty), i < count)


@functools.cache
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A table that is cached on the device, because a copy from the host would stall the stream."""
    return torch.tensor(values, dtype=dtype, device=device)


def encoder(weight: torch.Tensor, size: int, state: bytes) -> Job[Tensors]:
    """The job that encodes `weight` in blocks of `size`. `state` is the serialized quant_state."""
    count, whole = weight.numel(), weight.numel() // size
    options = {"SIZE": size, "INDEX": index_type(count, [weight])}

    def run(config: Config) -> Tensors:
        codes = weight.new_empty((cdiv(count, 2), 1), dtype=torch.uint8)
        absmax = weight.new_empty(cdiv(count, size), dtype=torch.float32)
        levels = _constant(LEVELS, torch.float32, weight.device).clone()
        args = (*as_matrices(1, weight), codes, absmax, levels)
        if whole:
            programs = cdiv(whole * size, 8 * config["VECTORS"])
            launch(encode_blocks, programs, (*args, 0, whole * size), SHORT=0, **options, **config)
        if count % size:
            last = {"VECTORS": size // 8, "num_warps": cdiv(size, 256)}
            launch(encode_blocks, 1, (*args, whole, count), SHORT=1, **options, **last)
        text = _constant(tuple(state), torch.uint8, weight.device).clone()
        names = ("", ".absmax", ".quant_map", ".quant_state.bitsandbytes__nf4")
        return {f"weight{n}": t for n, t in zip(names, (codes, absmax, levels, text), strict=True)}

    def space() -> list[Config]:
        return [config for config in vectors.vector_space() if 8 * config["VECTORS"] >= size]

    default = vectors.vector_default_config(as_matrix(weight))
    if 8 * default["VECTORS"] < size:
        default = {"VECTORS": size // 8, "num_warps": size // 256}
    problem = Problem(f"nf4.encode.b{size}", weight.dtype, *weight.shape)
    return Job(problem, weight.device, default, space, run, [encode_blocks])


def decoder(tensors: Tensors, size: int, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors`, with blocks of `size`, into `out`."""
    count, stored = out.numel(), [tensors[f"weight{n}"] for n in ("", ".absmax", ".quant_map")]
    args = (*as_matrices(1, out), *stored, count, cdiv(count, 2))

    def run(config: Config) -> torch.Tensor:
        programs = cdiv(count, 8 * config["VECTORS"])
        launch(decode_vectors, programs, args, SIZE=size, INDEX=index_type(count, [out]), **config)
        return out

    problem = Problem(f"nf4.decode.b{size}", out.dtype, *out.shape)
    return vector_job(problem, as_matrix(out), run, decode_vectors)
