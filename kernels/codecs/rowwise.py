"""The encoder and decoder of `rowwise`: the kept rows, and each row's index among them or -1.

Encoding has three steps:
1. `find_rows` flags the nonzero rows, unless a mask is given.
2. `number_rows` turns the flags into the mapping. If that takes several programs, `count_rows` and
   a scan first give each program its start.
3. `move_rows` copies the kept rows, a block of vectors per program.

Decoding and embedding look-up are `move_rows` in the other direction. Elements move as integers,
so every dtype is copied bit for bit.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs import vectors
from weightpress.kernels.codecs.vectors import launch_vectors, vector_job
from weightpress.kernels.common.addressing import Matrix, as_matrix, block_indices, tile
from weightpress.kernels.common.launch import index_type, integers, launch, next_power_of_2
from weightpress.kernels.common.scan import exclusive_sum
from weightpress.specs import Tensors

_ROWS_PER_PROGRAM = 4096  # in `count_rows` and `number_rows`
_PROBE = 128  # the columns that `find_rows` reads first


@triton.jit
def _any_nonzero(
    dense: Matrix,
    row: tl.tensor,
    k: tl.tensor,
    wanted: tl.tensor,
    MAGNITUDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Whether each `wanted` row has a nonzero in the WIDTH columns from `k` on."""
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
    """Flag which of a program's ROWS rows have a nonzero.

    A nonzero row nearly always has one in its first PROBE columns. So this kernel reads the empty
    rows and `move_rows` reads the others, and together they read the weight about once.
    """
    row = block_indices(tl.program_id(0), ROWS, INDEX)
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
    """This program's rows, and 1 for each row that is kept."""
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
    SINGLE: tl.constexpr,  # a single program starts at 0, and writes the total to `starts_ptr`
    BLOCK: tl.constexpr,
) -> None:
    row, keep = _flags(keep_ptr, stride, N, BLOCK)
    number = (tl.cumsum(keep, 0) - 1).to(mapping_ptr.dtype.element_ty)
    if SINGLE:
        tl.store(starts_ptr, tl.sum(keep, 0))
    else:
        number += tl.load(starts_ptr + tl.program_id(0)).to(number.dtype)
    tl.store(mapping_ptr + row, tl.where(keep != 0, number, -1), row < N)


@triton.jit
def stored_row(
    mapping_ptr: tl.tensor, row: tl.tensor, wanted: tl.tensor, N: tl.tensor, kept: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The index of each row among the `kept` stored rows, and whether the row is stored at all.

    A row or a mapping entry that is out of range counts as not stored.
    """
    slot = tl.load(mapping_ptr + row, wanted & (row >= 0) & (row < N), -1)
    return slot, (slot >= 0) & (slot < kept)


@triton.jit(do_not_specialize=["N", "kept", "total"])
def move_rows(
    dense: Matrix,
    table: Matrix,
    mapping_ptr: tl.tensor,
    indices_ptr: tl.tensor,  # if given, row i of `dense` is row indices[i] of the decoded table
    N: tl.tensor,
    kept: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    ENCODE: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Copy the stored rows from `dense` to `table` if ENCODE. Else fill `dense`, zeros included."""
    _, inside, row, vector = vectors.locate_block(dense, total, per_row, INDEX, VECTORS)
    source_row = row if indices_ptr is None else tl.load(indices_ptr + row, inside)
    slot, stored = stored_row(mapping_ptr, source_row, inside, N, kept)
    table_pointers, table_mask = tile(table, slot.to(INDEX), vector * 8, stored, 8)
    pointers, exists = tile(dense, row, vector * 8, inside, 8)
    if ENCODE:
        tl.store(table_pointers, tl.load(pointers, table_mask), table_mask)
    else:
        tl.store(pointers, tl.load(table_pointers, table_mask, 0), exists)


def _move(
    dense: torch.Tensor, tensors: Tensors, indices: torch.Tensor | None, **options: int
) -> None:
    """Launch `move_rows`. `options` holds ENCODE and the configuration."""
    table, mapping = tensors["weight"], tensors["mapping"]
    matrices = as_matrix(integers(dense)), as_matrix(integers(table))
    args = (*matrices, mapping, indices, len(mapping), len(table))
    index = index_type(8 * vectors.vector_count(dense), [dense, table])
    launch_vectors(move_rows, dense, args, INDEX=index, **options)


def _nonzero_rows(weight: torch.Tensor, magnitude: int, config: Config) -> torch.Tensor:
    N, K = weight.shape
    keep = weight.new_empty(N, dtype=torch.int8)
    width = min(next_power_of_2(K), 8 * config["VECTORS"])
    rows = 8 * config["VECTORS"] // width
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


def _make_mapping(keep: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
    """The mapping for the flags `keep`, and the number of kept rows."""
    programs = cdiv(len(keep), _ROWS_PER_PROGRAM)
    flags = (keep, keep.stride(0), len(keep))
    options = {"BLOCK": _ROWS_PER_PROGRAM, "num_warps": 16}
    starts = keep.new_empty(programs, dtype=torch.int32)
    if programs > 1:
        launch(count_rows, programs, (*flags, starts), **options)
        starts = exclusive_sum(starts)
    mapping = keep.new_empty(len(keep), dtype=dtype)
    launch(number_rows, programs, (*flags, starts, mapping), SINGLE=programs == 1, **options)
    return mapping, int(starts[-1])


def encoder(
    weight: torch.Tensor, mask: torch.Tensor | None, magnitude: int, index_dtype: torch.dtype
) -> Job[Tensors]:
    """The job that keeps the rows that a 1-D `mask` selects, or by default the nonzero rows."""

    def run(config: Config) -> Tensors:
        keep = _nonzero_rows(weight, magnitude, config) if mask is None else integers(mask)
        mapping, kept = _make_mapping(keep, index_dtype)
        tensors = {"weight": weight.new_empty((kept, weight.shape[1])), "mapping": mapping}
        _move(weight, tensors, None, ENCODE=True, **config)
        return tensors

    name = "rowwise.encode" if mask is None else "rowwise.encode.masked"
    problem = Problem(name, weight.dtype, *weight.shape)
    return vector_job(problem, as_matrix(weight), run, find_rows, move_rows)


def decoder(
    tensors: Tensors, out: torch.Tensor, indices: torch.Tensor | None = None
) -> Job[torch.Tensor]:
    """The job that decodes every row into `out`, or only the rows `indices` (contiguous)."""

    def run(config: Config) -> torch.Tensor:
        _move(out, tensors, indices, ENCODE=False, **config)
        return out

    name, M = ("decode", 0) if indices is None else ("lookup", next_power_of_2(len(indices)))
    problem = Problem(f"rowwise.{name}", out.dtype, len(tensors["mapping"]), out.shape[1], M)
    return vector_job(problem, as_matrix(out), run, move_rows)
