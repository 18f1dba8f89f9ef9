"""Kernels of `rowwise`: find the rows to keep, number them, and move them.

Elements travel as integers, so every dtype is copied bit for bit.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    locate,
    run_of,
    tile,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import (
    Tensors,
    cdiv,
    index_type,
    integers,
    launch,
    power_of_two,
)
from weightpress.kernels.common.scan import starts_of

_NUMBERED = 4096  # rows to a program of `count_rows` and `number_rows`
_PROBE = 128


@triton.jit
def _any_nonzero(
    dense: Matrix,
    row: tl.tensor,
    k: tl.tensor,
    wanted: tl.tensor,
    MAGNITUDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    pointers, exists = tile(dense, row, tl.zeros_like(row) + k, wanted, WIDTH)
    return tl.max((tl.load(pointers, exists, 0) & MAGNITUDE != 0).to(tl.int32), 1) != 0


@triton.jit(do_not_specialize=["N"])
def find_rows(
    dense: Matrix,
    keep_ptr: tl.tensor,
    N: tl.tensor,
    MAGNITUDE: tl.constexpr,  # an element is zero if it has none of these bits
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    PROBE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # A row that stays nearly always shows it at once, so only empty rows are read to their end,
    # and the weight is read about once in all.
    row = run_of(tl.program_id(0), ROWS, INDEX)
    empty = (row < N) & ~_any_nonzero(dense, row, 0, row < N, MAGNITUDE, PROBE)
    k = tl.full((), PROBE, INDEX)
    while (k < dense.K) & (tl.max(empty.to(tl.int32), 0) != 0):
        empty &= ~_any_nonzero(dense, row, k, empty, MAGNITUDE, WIDTH)
        k += WIDTH
    tl.store(keep_ptr + row, (~empty).to(tl.int8), row < N)


@triton.jit
def _flags(
    keep_ptr: tl.tensor, stride: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return row, (tl.load(keep_ptr + row * stride, row < N, 0) != 0).to(tl.int32)


@triton.jit
def count_rows(
    keep_ptr: tl.tensor, stride: tl.tensor, N: tl.tensor, counts_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    tl.store(counts_ptr + tl.program_id(0), tl.sum(_flags(keep_ptr, stride, N, BLOCK)[1], 0))


@triton.jit
def number_rows(
    keep_ptr: tl.tensor,
    stride: tl.tensor,
    N: tl.tensor,
    starts_ptr: tl.tensor,
    mapping_ptr: tl.tensor,
    ALONE: tl.constexpr,  # the only program writes the total instead of reading its start
    BLOCK: tl.constexpr,
) -> None:
    row, keep = _flags(keep_ptr, stride, N, BLOCK)
    number = (tl.cumsum(keep, 0) - 1).to(mapping_ptr.dtype.element_ty)
    if ALONE:
        tl.store(starts_ptr, tl.sum(keep, 0))
    else:
        number += tl.load(starts_ptr + tl.program_id(0)).to(number.dtype)
    tl.store(mapping_ptr + row, tl.where(keep != 0, number, -1), row < N)


@triton.jit
def slot_of(
    mapping_ptr: tl.tensor, row: tl.tensor, wanted: tl.tensor, N: tl.tensor, kept: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where rows of the dense table are stored, and whether they are. No value leads outside."""
    slot = tl.load(mapping_ptr + row, wanted & (row >= 0) & (row < N), -1)
    return slot, (slot >= 0) & (slot < kept)


@triton.jit(do_not_specialize=["N", "kept", "total"])
def move_rows(
    dense: Matrix,
    table: Matrix,
    mapping_ptr: tl.tensor,
    indices_ptr: tl.tensor,  # if given, row i of `dense` is row indices[i] of the dense table
    N: tl.tensor,
    kept: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    ENCODE: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    inside = piece < total
    row, octet = locate(piece, per_row)
    wanted = row if indices_ptr is None else tl.load(indices_ptr + row, inside)
    slot, stored = slot_of(mapping_ptr, wanted, inside, N, kept)
    slots, held = tile(table, slot.to(INDEX), octet * 8, stored, 8)
    pointers, exists = tile(dense, row, octet * 8, inside, 8)
    if ENCODE:
        tl.store(slots, tl.load(pointers, held), held)
    else:
        tl.store(pointers, tl.load(slots, held, 0), exists)


def _move(
    dense: torch.Tensor,
    tensors: Tensors,
    indices: torch.Tensor | None,
    config: Config,
    *,
    encode: bool,
) -> None:
    table, mapping = tensors["weight"], tensors["mapping"]
    per_row = cdiv(dense.shape[1], 8)
    total = len(dense) * per_row
    launch(
        move_rows,
        cdiv(total, config["OCTETS"]),
        (as_matrix(integers(dense)), as_matrix(integers(table)), mapping, indices),
        N=len(mapping),
        kept=len(table),
        total=total,
        per_row=per_row,
        ENCODE=encode,
        INDEX=index_type(8 * total, [dense, table]),
        **config,
    )


def _nonzero_rows(weight: torch.Tensor, magnitude: int, config: Config) -> torch.Tensor:
    N, K = weight.shape
    keep = weight.new_empty(N, dtype=torch.int8)
    width = min(power_of_two(K), 8 * config["OCTETS"])
    rows = 8 * config["OCTETS"] // width
    launch(
        find_rows,
        cdiv(N, rows),
        (as_matrix(integers(weight)), keep, N),
        MAGNITUDE=magnitude,
        INDEX=index_type(N * K, [weight]),
        ROWS=rows,
        PROBE=min(width, _PROBE),
        WIDTH=width,
        num_warps=config["num_warps"],
    )
    return keep


def _number(keep: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
    """The mapping, and how many rows it keeps."""
    programs = cdiv(len(keep), _NUMBERED)
    flags, options = (keep, keep.stride(0), len(keep)), {"BLOCK": _NUMBERED, "num_warps": 16}
    starts = keep.new_empty(programs, dtype=torch.int32)
    if programs > 1:
        launch(count_rows, programs, (*flags, starts), **options)
        starts = starts_of(starts)
    mapping = keep.new_empty(len(keep), dtype=dtype)
    launch(number_rows, programs, (*flags, starts, mapping), ALONE=programs == 1, **options)
    return mapping, int(starts[-1])


def encoder(
    weight: torch.Tensor, mask: torch.Tensor | None, magnitude: int, index_dtype: torch.dtype
) -> Job[Tensors]:
    """The job that keeps the rows of a flat `mask`, or without one the nonzero rows."""

    def run(config: Config) -> Tensors:
        keep = _nonzero_rows(weight, magnitude, config) if mask is None else integers(mask)
        mapping, kept = _number(keep, index_dtype)
        tensors = {"weight": weight.new_empty((kept, weight.shape[1])), "mapping": mapping}
        _move(weight, tensors, None, config, encode=True)
        return tensors

    name = "rowwise.encode" if mask is None else "rowwise.encode.masked"
    problem, rule = (
        Problem(name, weight.dtype, *weight.shape),
        vector_default_config(as_matrix(weight)),
    )
    return Job(problem, weight.device, rule, vector_space, run, [find_rows, move_rows])


def decoder(
    tensors: Tensors, out: torch.Tensor, indices: torch.Tensor | None = None
) -> Job[torch.Tensor]:
    """The job that decodes every row into `out`, or those of contiguous `indices`."""

    def run(config: Config) -> torch.Tensor:
        _move(out, tensors, indices, config, encode=False)
        return out

    name, M = ("decode", 0) if indices is None else ("lookup", power_of_two(len(indices)))
    problem = Problem(f"rowwise.{name}", out.dtype, len(tensors["mapping"]), out.shape[1], M)
    return Job(
        problem, out.device, vector_default_config(as_matrix(out)), vector_space, run, [move_rows]
    )
