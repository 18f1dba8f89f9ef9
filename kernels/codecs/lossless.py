"""The encoder and decoder of `lossless`, which stores a bf16 weight in about 12 bits.

    bf16      s hhhhhhh llllllll      h: the upper 7 bits of the exponent
    `low`               llllllll
    `high`    s     ddd               d = h - base

A group of 128 weights shares a base, `max(h) - 7` or 0, and so a range of 16 exponents. A weight
below that range is an *outlier*: its 12 bits are 0, and it is listed with its position.

`encode_groups` reads the weight once, `VECTORS` / 16 groups per program, and counts each program's
outliers. After a scan, `gather_outliers` reads again only the blocks that have some.
`decode_vectors` expands a block of vectors per program, and `scatter_outliers` then overwrites the
outliers.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs.vectors import as_matrices, launch_vectors, locate_block, vector_job
from weightpress.kernels.common import addressing
from weightpress.kernels.common.addressing import Matrix, block_indices, locate, repeat, tile
from weightpress.kernels.common.launch import index_type, integers, launch
from weightpress.kernels.common.scan import exclusive_sum
from weightpress.specs import Tensors

_OUTLIERS = 256  # for each program of `scatter_outliers`


@triton.jit
def _load_groups(
    weight: Matrix, index: tl.tensor, total: tl.tensor, per_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The bits [groups, 128] with their bounds mask, and each group's row and first column."""
    row, group = locate(index, per_row)
    start = (index if weight.stride_n is None else group) * 128
    pointers, mask = tile(weight, row, start, index < total, 128)
    return tl.load(pointers, mask, 0).to(tl.uint16).to(tl.int32), mask, row, start


@triton.jit(do_not_specialize=["total"])
def encode_groups(
    weight: Matrix,
    low: Matrix,
    high: Matrix,
    bases_ptr: tl.tensor,
    counts_ptr: tl.tensor,  # receives each program's number of outliers
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    index = block_indices(tl.program_id(0), VECTORS // 16, INDEX)
    bits, exists, row, start = _load_groups(weight, index, total, per_row)
    base = tl.maximum((tl.max(bits & 0x7FFF, 1) >> 8) - 7, 0)
    tl.store(bases_ptr + index, base.to(tl.uint8), index < total)
    rebased = bits - (base << 8)[:, None]
    is_outlier = (bits & 0x7FFF) < (base << 8)[:, None]
    tl.store(counts_ptr + tl.program_id(0), tl.sum((is_outlier & exists).to(tl.int32)))

    rebased = tl.reshape(tl.where(is_outlier, 0, rebased), VECTORS, 8)
    vector = addressing.vectors_of(start, 128)
    row, inside = repeat(row, 16), repeat(index < total, 16)
    pointers, mask = tile(low, row, vector * 8, inside, 8)
    tl.store(pointers, rebased.to(tl.uint8), mask)
    even, odd = tl.split(tl.reshape(rebased, VECTORS, 4, 2))
    # Two weights at once: bring each sign down to its three bits of d, then join the nibbles.
    both = even + (odd << 16)
    both = both >> 8 & 0x00070007 | both >> 12 & 0x00080008
    pointers, mask = tile(high, row, vector * 4, inside, 4)
    tl.store(pointers, (both | both >> 12).to(tl.uint8), mask)


@triton.jit(do_not_specialize=["total", "K"])
def gather_outliers(
    weight: Matrix,
    bases_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    values_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    K: tl.tensor,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """List the outliers in ascending order. Most programs have none, and read no weights."""
    first = tl.load(starts_ptr + addressing.reversed_program_id())
    if first < tl.load(starts_ptr + addressing.reversed_program_id() + 1):
        index = block_indices(addressing.reversed_program_id(), VECTORS // 16, INDEX)
        bits, exists, row, start = _load_groups(weight, index, total, per_row)
        base = tl.load(bases_ptr + index, index < total).to(tl.int32)
        is_outlier = ((bits & 0x7FFF) < (base << 8)[:, None]) & exists

        # Each thread holds a bit mask of its vector's outliers, and lists one per iteration.
        e = tl.arange(0, 8)[None, :]
        marks = tl.sum(tl.reshape(is_outlier, VECTORS, 8).to(tl.int32) << e, 1)
        counts = tl.sum(tl.reshape(is_outlier, VECTORS, 8).to(tl.int32), 1)
        target = first + (tl.cumsum(counts, 0) - counts)
        row, k = repeat(row, 16), repeat(start, 16) + tl.arange(0, VECTORS) % 16 * 8
        remaining = tl.max(counts, 0)
        while remaining > 0:
            # The exponent of the lowest set bit, as a float, is that bit's number.
            lowest = (marks & -marks).to(tl.float32).to(tl.int32, bitcast=True)
            column = k + ((lowest >> 23) - 127)
            position = column if weight.stride_n is None else row.to(tl.int64) * K + column
            tl.store(positions_ptr + target, position, marks != 0)
            value = tl.load(addressing.entry(weight, row, column), marks != 0)
            tl.store(values_ptr + target, value, marks != 0)
            marks &= marks - 1
            target += 1
            remaining -= 1


@triton.jit(do_not_specialize=["total"])
def decode_vectors(
    out: Matrix,
    low: Matrix,
    high: Matrix,
    bases: Matrix,
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    _, inside, row, vector = locate_block(out, total, per_row, INDEX, VECTORS)
    pointers, mask = tile(low, row, vector * 8, inside, 8)
    bits = tl.load(pointers, mask).to(tl.int32)
    pointers, mask = tile(high, row, vector * 4, inside, 4)
    both = tl.load(pointers, mask).to(tl.int32)
    # A nibble sddd times 0x1100 is the high byte sdddsddd, and the mask leaves s0000ddd.
    high_byte = tl.reshape(tl.join(both & 15, both >> 4), VECTORS, 8) * 0x1100 & 0x8700
    base = tl.load(addressing.entry(bases, row, vector >> 4), inside).to(tl.int32)
    pointers, mask = tile(out, row, vector * 8, inside, 8)
    tl.store(pointers, (bits + high_byte + (base << 8)[:, None]).to(tl.int16), mask)


@triton.jit(do_not_specialize=["count", "K"])
def scatter_outliers(
    out: Matrix,
    positions_ptr: tl.tensor,
    values_ptr: tl.tensor,
    count: tl.tensor,
    K: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions_ptr + i, i < count, 0)
    row, k = locate(position, K)
    pointers = addressing.entry(out, row, position if out.stride_n is None else k)
    tl.store(pointers, tl.load(values_ptr + i, i < count), i < count)


def encoder(weight: torch.Tensor, max_outliers: int, raw: Callable[[], Tensors]) -> Job[Tensors]:
    """The job that encodes `weight`. With more than `max_outliers`, it returns `raw()` instead."""
    N, K = weight.shape
    per_row = cdiv(K, 128)
    index = index_type(N * per_row * 128, [weight])
    shapes = (N, K), (N, cdiv(K, 2)), (N, per_row)

    def run(config: Config) -> Tensors:
        if max_outliers < 0:
            return raw()
        low, high, bases = (weight.new_empty(shape, dtype=torch.uint8) for shape in shapes)
        programs = cdiv(N * per_row * 16, config["VECTORS"])
        counts, sizes = weight.new_empty(programs, dtype=torch.int32), (N * per_row, per_row)
        matrices = as_matrices(128, integers(weight), low, high)
        launch(encode_groups, programs, (*matrices, bases, counts, *sizes), INDEX=index, **config)
        starts = exclusive_sum(counts)
        if (count := int(starts[-1])) > max_outliers:
            return raw()
        positions, values = weight.new_empty(count, dtype=torch.int64), weight.new_empty(count)
        if count:
            args = (matrices[0], bases, starts, positions, integers(values), *sizes, K)
            launch(gather_outliers, programs, args, INDEX=index, **config)
        return {"low": low, "high": high, "bases": bases, "positions": positions, "values": values}

    problem = Problem("lossless.encode", weight.dtype, N, K)
    return vector_job(
        problem, addressing.as_matrix(weight), run, encode_groups, gather_outliers, per_thread=2
    )


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    N, K = out.shape
    low, high, bases = tensors["low"], tensors["high"], tensors["bases"]
    positions, values = tensors["positions"], tensors["values"]

    def run(config: Config) -> torch.Tensor:
        if low.ndim == 1:  # stored raw
            return out.copy_(values.view(N, K))
        bf16 = out if out.dtype == values.dtype else values.new_empty((N, K))
        dense, *stored = as_matrices(128, integers(bf16), low, high, bases)
        launch_vectors(decode_vectors, bf16, (dense, *stored), **config)
        if count := len(positions):
            args, programs = (dense, positions, integers(values), count, K), cdiv(count, _OUTLIERS)
            launch(scatter_outliers, programs, args, BLOCK=_OUTLIERS, num_warps=8)
        return out if bf16 is out else out.copy_(bf16)

    problem = Problem("lossless.decode", out.dtype, N, K)
    return vector_job(problem, addressing.as_matrix(out), run, decode_vectors, scatter_outliers)
