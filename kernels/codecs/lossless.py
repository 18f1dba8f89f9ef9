"""Kernels of `lossless`. A piece is a group of 128 weights, which share a base."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    backwards,
    entry,
    locate,
    octets_of,
    repeat,
    run_of,
    tile,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, integers, launch
from weightpress.kernels.common.scan import starts_of

_SCATTERED = 256  # exceptions to a program


@triton.jit
def _load_groups(
    weight: Matrix, piece: tl.tensor, total: tl.tensor, per_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The weights' bits and which of them exist, and each group's row and first column."""
    row, group = locate(piece, per_row)
    start = (piece if weight.stride_n is None else group) * 128
    pointers, mask = tile(weight, row, start, piece < total, 128)
    return tl.load(pointers, mask, 0).to(tl.uint16).to(tl.int32), mask, row, start


@triton.jit(do_not_specialize=["total"])
def split_groups(
    weight: Matrix,
    low: Matrix,
    high: Matrix,
    bases_ptr: tl.tensor,
    counts_ptr: tl.tensor,  # of each program's exceptions
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS // 16, INDEX)
    bits, exists, row, start = _load_groups(weight, piece, total, per_row)
    base = tl.maximum((tl.max(bits & 0x7FFF, 1) >> 8) - 7, 0)
    tl.store(bases_ptr + piece, base.to(tl.uint8), piece < total)
    rest = bits - (base << 8)[:, None]
    missed = (bits & 0x7FFF) < (base << 8)[:, None]
    tl.store(counts_ptr + tl.program_id(0), tl.sum((missed & exists).to(tl.int32)))

    rest = tl.reshape(tl.where(missed, 0, rest), OCTETS, 8)
    octet = octets_of(start, 128)
    row, inside = repeat(row, 16), repeat(piece < total, 16)
    pointers, mask = tile(low, row, octet * 8, inside, 8)
    tl.store(pointers, rest.to(tl.uint8), mask)
    even, odd = tl.split(tl.reshape(rest, OCTETS, 4, 2))
    both = even + (odd << 16)
    both = both >> 8 & 0x00070007 | both >> 12 & 0x00080008
    pointers, mask = tile(high, row, octet * 4, inside, 4)
    tl.store(pointers, (both | both >> 12).to(tl.uint8), mask)


@triton.jit(do_not_specialize=["total", "K"])
def list_missed(
    weight: Matrix,
    bases_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    values_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    K: tl.tensor,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    """Most programs have no exception, and read nothing."""
    first = tl.load(starts_ptr + backwards())
    if first < tl.load(starts_ptr + backwards() + 1):
        piece = run_of(backwards(), OCTETS // 16, INDEX)
        bits, exists, row, start = _load_groups(weight, piece, total, per_row)
        base = tl.load(bases_ptr + piece, piece < total).to(tl.int32)
        missed = ((bits & 0x7FFF) < (base << 8)[:, None]) & exists

        # Each thread walks through the few that its octet has.
        e = tl.arange(0, 8)[None, :]
        marks = tl.sum(tl.reshape(missed, OCTETS, 8).to(tl.int32) << e, 1)
        counts = tl.sum(tl.reshape(missed, OCTETS, 8).to(tl.int32), 1)
        slot = first + (tl.cumsum(counts, 0) - counts)
        row, k = repeat(row, 16), repeat(start, 16) + tl.arange(0, OCTETS) % 16 * 8
        left = tl.max(counts, 0)
        while left > 0:
            lowest = (marks & -marks).to(tl.float32).to(tl.int32, bitcast=True)
            column = k + ((lowest >> 23) - 127)
            position = column if weight.stride_n is None else row.to(tl.int64) * K + column
            tl.store(positions_ptr + slot, position, marks != 0)
            tl.store(values_ptr + slot, tl.load(entry(weight, row, column), marks != 0), marks != 0)
            marks &= marks - 1
            slot += 1
            left -= 1


@triton.jit(do_not_specialize=["total"])
def merge_octets(
    out: Matrix,
    low: Matrix,
    high: Matrix,
    bases: Matrix,
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    inside = piece < total
    row, octet = locate(piece, per_row)
    place = piece if out.stride_n is None else octet
    pointers, mask = tile(low, row, place * 8, inside, 8)
    bits = tl.load(pointers, mask).to(tl.int32)
    pointers, mask = tile(high, row, place * 4, inside, 4)
    both = tl.load(pointers, mask).to(tl.int32)
    top = tl.reshape(tl.join(both & 15, both >> 4), OCTETS, 8) * 0x1100 & 0x8700
    base = tl.load(entry(bases, row, place >> 4), inside).to(tl.int32)
    pointers, mask = tile(out, row, place * 8, inside, 8)
    tl.store(pointers, (bits + top + (base << 8)[:, None]).to(tl.int16), mask)


@triton.jit(do_not_specialize=["count", "K"])
def put_listed(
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
    pointers = entry(out, row, position if out.stride_n is None else k)
    tl.store(pointers, tl.load(values_ptr + i, i < count), i < count)


def _matrices(dense: torch.Tensor, *others: torch.Tensor) -> list[Matrix]:
    """Where rows hold whole groups, each is one row."""
    matrices = [as_matrix(tensor) for tensor in (integers(dense), *others)]
    flat = dense.shape[1] % 128 == 0 and dense.is_contiguous()
    return [matrix.flat() for matrix in matrices] if flat else matrices


def encoder(weight: torch.Tensor, most: int, raw: Callable[[], Tensors]) -> Job[Tensors]:
    """With more than `most` exceptions, the result is that of `raw`."""
    N, K = weight.shape
    per_row = cdiv(K, 128)
    index = index_type(N * per_row * 128, [weight])

    def run(config: Config) -> Tensors:
        if most < 0:
            return raw()
        low, high, bases = (
            weight.new_empty((N, cdiv(K, n)), dtype=torch.uint8) for n in (1, 2, 128)
        )
        programs = cdiv(N * per_row * 16, config["OCTETS"])
        counts, sizes = weight.new_empty(programs, dtype=torch.int32), (N * per_row, per_row)
        matrices = _matrices(weight, low, high)
        launch(split_groups, programs, (*matrices, bases, counts, *sizes), INDEX=index, **config)
        starts = starts_of(counts)
        if (count := int(starts[-1])) > most:
            return raw()
        positions, values = weight.new_empty(count, dtype=torch.int64), weight.new_empty(count)
        if count:
            args = (matrices[0], bases, starts, positions, integers(values), *sizes, K)
            launch(list_missed, programs, args, INDEX=index, **config)
        return {"low": low, "high": high, "bases": bases, "positions": positions, "values": values}

    problem, rule = (
        Problem("lossless.encode", weight.dtype, N, K),
        vector_default_config(as_matrix(weight)),
    )
    return Job(problem, weight.device, rule, vector_space, run, [split_groups, list_missed])


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    N, K = out.shape
    octets, positions, values = cdiv(K, 8), tensors["positions"], tensors["values"]

    def run(config: Config) -> torch.Tensor:
        if tensors["low"].ndim == 1:
            return out.copy_(values.view(N, K))
        bits = out if out.dtype == values.dtype else values.new_empty((N, K))
        matrices = _matrices(bits, tensors["low"], tensors["high"], tensors["bases"])
        args, index = (*matrices, N * octets, octets), index_type(N * octets * 8, [bits])
        launch(merge_octets, cdiv(N * octets, config["OCTETS"]), args, INDEX=index, **config)
        if count := len(positions):
            args = (matrices[0], positions, integers(values), count, K)
            launch(put_listed, cdiv(count, _SCATTERED), args, BLOCK=_SCATTERED, num_warps=8)
        return out if bits is out else out.copy_(bits)

    problem, rule = (
        Problem("lossless.decode", out.dtype, N, K),
        vector_default_config(as_matrix(out)),
    )
    return Job(problem, out.device, rule, vector_space, run, [merge_octets, put_listed])
