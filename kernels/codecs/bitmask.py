"""Kernels of `bitmask`.

Each program takes a run of consecutive mask bytes, that is of octets, across row ends. A value's
position is the run's start plus the set bits before it. Elements travel as integers, so every dtype
is copied bit for bit.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.kernels.common.addressing import (
    Matrix,
    backwards,
    locate,
    repeat,
    run_of,
    stack,
    store_shape,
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
from weightpress.kernels.common.numerics import popcount
from weightpress.kernels.common.scan import starts_of

_LONGEST_ROW = 1 << 16  # beyond this, recounting the whole mask beats counting from a row's start


class Rows(NamedTuple):
    """A strided tensor of any rank, as rows along its last axis."""

    matrix: Matrix  # its rows step along the outermost axis
    inner_axes: Any  # (size, stride) of the leading axes but the outermost, innermost first


def _rows(tensor: torch.Tensor) -> Rows:
    tensor = integers(tensor)
    axes: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[-2::-1], tensor.stride()[-2::-1], strict=True):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size > 1:
            axes.append((size, stride))
    outer_stride = axes.pop()[1] if axes else 0
    matrix = Matrix(tensor, tensor.shape[-1], outer_stride, tensor.stride(-1))
    flat = tensor.shape[-1] % 8 == 0 and tensor.is_contiguous()
    return Rows(matrix.flat() if flat else matrix, tuple(axes))


@triton.jit
def _octets(dense: Rows, piece: tl.tensor, total: tl.tensor, per_row: tl.tensor) -> tl.tuple:
    """[octets, 8]: pointers to the elements of these octets, and which of them exist."""
    row, octet = locate(piece, per_row)
    if dense.matrix.stride_n is None:
        octet = piece
    offset = tl.zeros_like(row)
    for axis in tl.static_range(len(dense.inner_axes)):
        row, index = locate(row, dense.inner_axes[axis][0])
        offset += index * dense.inner_axes[axis][1]
    pointers, mask = tile(dense.matrix, row, octet * 8, piece < total, 8)
    return pointers + offset[:, None], mask


@triton.jit
def _run_words(
    mask_ptr: tl.tensor,
    program: tl.tensor,
    total: tl.tensor,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> tl.tensor:
    """A run's mask as 32-bit words."""
    word = run_of(program, OCTETS // 4, INDEX)
    bits = tl.load(mask_ptr.to(tl.pointer_type(tl.uint32)) + word, word < total >> 2, 0)
    if total % 4 != 0:
        for i in tl.static_range(3):
            byte = tl.load(mask_ptr + (word * 4 + i), word * 4 + i < total, 0)
            bits |= byte.to(tl.uint32) << (8 * i)
    return bits


@triton.jit(do_not_specialize=["total"])
def mark_nonzeros(
    dense: Rows,
    mask_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    shape_ptr: tl.tensor,
    shape: tl.tuple,
    total: tl.tensor,
    per_row: tl.tensor,
    MAGNITUDE: tl.constexpr,  # an element is zero if it has none of these bits
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    pointers, inside = _octets(dense, piece, total, per_row)
    bits = tl.load(pointers, inside, 0)
    if PARTS == 2:
        bits |= tl.load(pointers + 1, inside, 0)
    byte = tl.sum(tl.where((bits & MAGNITUDE) != 0, (1 << tl.arange(0, 8))[None, :], 0), 1)
    tl.store(mask_ptr + piece, byte.to(tl.uint8), piece < total)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(popcount(byte), 0))
    store_shape(shape_ptr, shape)


@triton.jit(do_not_specialize=["total"])
def compact_nonzeros(
    dense: Rows,
    mask_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    values_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    ROWS_PER_WORD: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    program = backwards()
    pointers, inside = _octets(dense, run_of(program, OCTETS, INDEX), total, per_row)
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        parts += (tl.reshape(tl.load(pointers + part, inside), OCTETS * 8),)
    start = tl.load(starts_ptr + program)
    bits = _run_words(mask_ptr, program, total, INDEX, OCTETS)
    count = popcount(bits)
    before = tl.cumsum(count, 0) - count

    # Adjacent lanes take adjacent weights, so that a warp's store fills whole sectors.
    bit = 1 << (tl.arange(0, OCTETS * 8) % 32).to(tl.uint32)
    word = repeat(bits, 32)
    position = (repeat(before, 32) + popcount(word & (bit - 1))).to(tl.uint32)
    for part in tl.static_range(PARTS):
        tl.store(
            values_ptr + (start * PARTS + part) + position * PARTS, parts[part], word & bit != 0
        )

    first = run_of(program, OCTETS // 4, INDEX) * 4
    row = locate(first + (per_row - 1), per_row)[0]  # the first to begin in or after each word
    for i in tl.static_range(ROWS_PER_WORD):
        octet = (row + i) * per_row
        earlier = bits & ((1 << ((octet - first) & 3).to(tl.uint32) * 8) - 1)
        offset = start + (before + popcount(earlier))
        tl.store(offsets_ptr + row + i, offset, octet < tl.minimum(first + 4, total))


@triton.jit(do_not_specialize=["total"])
def count_runs(
    mask_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    total: tl.tensor,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    bits = _run_words(mask_ptr, tl.program_id(0), total, INDEX, OCTETS)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(popcount(bits), 0))


@triton.jit(do_not_specialize=["total"])
def expand_nonzeros(
    dense: Rows,
    mask_ptr: tl.tensor,
    starts_ptr: tl.tensor,  # of each row if ROW_WORDS, else of each run
    values_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    ROW_WORDS: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    bits = _run_words(mask_ptr, tl.program_id(0), total, INDEX, OCTETS)
    if ROW_WORDS:
        # Count from the start of the row in which this run begins, by whole words.
        first = tl.program_id(0).to(INDEX) * OCTETS
        row, octet = locate(first, per_row)
        words_ptr = mask_ptr.to(tl.pointer_type(tl.uint32)) + ((first - octet) >> 2)
        i = tl.arange(0, ROW_WORDS)
        earlier = tl.load(words_ptr + i, i < (octet + 3) >> 2, 0)
        foreign = (-octet & 3).to(tl.uint32)  # bytes of the first word that end the row before
        earlier = tl.where(i == 0, earlier >> foreign * 8, earlier)
        start = tl.load(starts_ptr + row) + tl.sum(popcount(earlier), 0)
    else:
        start = tl.load(starts_ptr + tl.program_id(0))
    count = popcount(bits)
    before = tl.cumsum(count, 0) - count

    # A thread gathers one octet, so that it stores the eight weights together.
    shift = (tl.arange(0, OCTETS) % 4 * 8).to(tl.uint32)
    word = repeat(bits, 4)
    pointers, inside = _octets(dense, run_of(tl.program_id(0), OCTETS, INDEX), total, per_row)
    for part in tl.static_range(PARTS):
        position = (repeat(before, 4) + popcount(word & ((1 << shift) - 1))).to(tl.uint32)
        v: tl.tuple = ()
        for j in tl.static_range(8):
            kept = (word >> shift) & (1 << j) != 0
            v += (tl.load(values_ptr + (start * PARTS + part) + position * PARTS, kept, 0),)
            position = tl.where(kept, position + 1, position)
        tl.store(pointers + part, stack(v), inside)


def _geometry(dense: torch.Tensor) -> dict[str, Any]:
    """The arguments that every kernel over `dense` takes."""
    per_row = cdiv(dense.shape[-1], 8)
    total = dense.numel() // dense.shape[-1] * per_row
    return {
        "dense": _rows(dense),
        "total": total,
        "per_row": per_row,
        "PARTS": 2 if dense.element_size() == 16 else 1,
        "INDEX": index_type(8 * total, [integers(dense)]),
    }


def _problem(operation: str, dense: torch.Tensor) -> Problem:
    K = dense.shape[-1]
    return Problem(f"bitmask.{operation}", dense.dtype, dense.numel() // K, K)


def encoder(weight: torch.Tensor, magnitude: int) -> Job[Tensors]:
    """The job that encodes `weight`. Its `row_offsets` are true offsets at every rank."""
    geometry = _geometry(weight)
    leading = weight.shape[:-1]

    def run(config: Config) -> Tensors:
        programs = cdiv(geometry["total"], config["OCTETS"])
        shape = weight.new_empty(weight.ndim, dtype=torch.int64)
        mask = weight.new_empty((*leading, geometry["per_row"]), dtype=torch.uint8)
        offsets = weight.new_empty(leading, dtype=torch.int64)
        counts = weight.new_empty(programs, dtype=torch.int32)
        shared = {**geometry, **config, "mask_ptr": mask}
        launch(
            mark_nonzeros,
            programs,
            (),
            counts_ptr=counts,
            shape_ptr=shape,
            shape=tuple(weight.shape),
            MAGNITUDE=magnitude,
            **shared,
        )
        starts = starts_of(counts)
        values = weight.new_empty(int(starts[-1]))
        launch(
            compact_nonzeros,
            programs,
            (),
            starts_ptr=starts,
            values_ptr=integers(values),
            offsets_ptr=offsets,
            ROWS_PER_WORD=cdiv(4, geometry["per_row"]),
            **shared,
        )
        return {"shape": shape, "compressed": values, "bitmask": mask, "row_offsets": offsets}

    rule, sources = (
        vector_default_config(geometry["dense"].matrix),
        [mark_nonzeros, compact_nonzeros],
    )
    return Job(_problem("encode", weight), weight.device, rule, vector_space, run, sources)


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    geometry = _geometry(out)
    mask, total = tensors["bitmask"], geometry["total"]
    by_rows = out.ndim <= 2 and out.shape[-1] <= _LONGEST_ROW
    row_words = max(power_of_two(cdiv(geometry["per_row"], 4)), 128) if by_rows else 0

    def run(config: Config) -> torch.Tensor:
        programs = cdiv(total, config["OCTETS"])
        starts = tensors["row_offsets"]
        if not by_rows:
            counts = out.new_empty(programs, dtype=torch.int32)
            launch(count_runs, programs, (mask, counts, total, geometry["INDEX"]), **config)
            starts = starts_of(counts)
        launch(
            expand_nonzeros,
            programs,
            (),
            mask_ptr=mask,
            starts_ptr=starts,
            values_ptr=integers(tensors["compressed"]),
            ROW_WORDS=row_words,
            **geometry,
            **config,
        )
        return out

    rule, sources = vector_default_config(geometry["dense"].matrix), [count_runs, expand_nonzeros]
    return Job(_problem("decode", out), out.device, rule, vector_space, run, sources)
