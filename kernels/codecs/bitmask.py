"""The encoder and decoder of `bitmask`: the nonzeros in order, and one mask bit per weight.

A vector has one mask byte, and each program takes a block of vectors. A nonzero's index among the
values is its block's start plus the number of set bits before its own:

    weights   0 a 0 0 b c 0 d
    mask      0 1 0 0 1 1 0 1      lowest bit first
    index       0     1 2   3      plus the start

Encoding reads the weight twice. `mark_nonzeros` writes the mask and each block's count, a scan
turns the counts into starts, and `compact_nonzeros` writes the values and the row offsets.

Decoding is one pass of `expand_nonzeros`, which finds its start from the stored row offsets. For
very long rows and ranks above 2, `count_nonzeros` and a scan compute the starts first.

Elements move as integers, so every dtype is copied bit for bit. A 16-byte element is PARTS = 2 of
them.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs.vectors import integer_parts, launch_vectors, load_bits, vector_job
from weightpress.kernels.common import addressing
from weightpress.kernels.common.addressing import Matrix, block_indices, locate, repeat, tile
from weightpress.kernels.common.launch import index_type, integers, launch, next_power_of_2
from weightpress.kernels.common.numerics import popcount
from weightpress.kernels.common.scan import exclusive_sum
from weightpress.specs import Tensors

# In longer rows, scanning the whole mask once beats each program counting from its row's start.
_MAX_ROW = 1 << 16


class StridedTensor(NamedTuple):
    """A strided tensor of any rank as a kernel argument. Its rows lie along the last axis."""

    matrix: Matrix  # the outermost axis by the last axis
    inner_axes: Any  # (size, stride) of each axis between those two, innermost first


def _strided(tensor: torch.Tensor) -> StridedTensor:
    """Describe `tensor` with as few axes as possible, by merging those that are contiguous."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape[-2::-1], tensor.stride()[-2::-1], strict=True):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size > 1:
            axes.append((size, stride))
    outer_stride = axes.pop()[1] if axes else 0
    matrix = Matrix(tensor, tensor.shape[-1], outer_stride, tensor.stride(-1))
    flat = tensor.shape[-1] % 8 == 0 and tensor.is_contiguous()
    return StridedTensor(matrix.flat() if flat else matrix, tuple(axes))


@triton.jit
def _pointers(
    dense: StridedTensor, index: tl.tensor, total: tl.tensor, per_row: tl.tensor
) -> tl.tuple:
    """[vectors, 8]: pointers to the elements of the vectors `index`, and their bounds mask."""
    row, vector = locate(index, per_row)
    if dense.matrix.stride_n is None:
        vector = index
    offset = tl.zeros_like(row)
    for axis in tl.static_range(len(dense.inner_axes)):
        row, axis_index = locate(row, dense.inner_axes[axis][0])
        offset += axis_index * dense.inner_axes[axis][1]
    pointers, mask = tile(dense.matrix, row, vector * 8, index < total, 8)
    return pointers + offset[:, None], mask


@triton.jit
def _load_mask(mask_ptr: tl.tensor, word: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The mask's uint32 words with the numbers `word`. Each covers four vectors."""
    bits = tl.load(mask_ptr.to(tl.pointer_type(tl.uint32)) + word, word < total >> 2, 0)
    # The last word of the mask may be partial.
    if total % 4 != 0:
        for i in tl.static_range(3):
            byte = tl.load(mask_ptr + (word * 4 + i), word * 4 + i < total, 0)
            bits |= byte.to(tl.uint32) << (8 * i)
    return bits


@triton.jit(do_not_specialize=["total"])
def mark_nonzeros(
    dense: StridedTensor,
    mask_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    shape_ptr: tl.tensor,
    shape: tl.tuple,
    total: tl.tensor,
    per_row: tl.tensor,
    MAGNITUDE: tl.constexpr,  # an element is zero if it has none of these bits
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Write the mask, the number of nonzeros in each block, and the shape."""
    index = block_indices(tl.program_id(0), VECTORS, INDEX)
    pointers, inside = _pointers(dense, index, total, per_row)
    bits = load_bits(pointers, inside, PARTS)
    byte = tl.sum(tl.where((bits & MAGNITUDE) != 0, (1 << tl.arange(0, 8))[None, :], 0), 1)
    tl.store(mask_ptr + index, byte.to(tl.uint8), index < total)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(popcount(byte), 0))
    addressing.store_shape(shape_ptr, shape)


@triton.jit(do_not_specialize=["total"])
def compact_nonzeros(
    dense: StridedTensor,
    mask_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    values_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    ROWS_PER_WORD: tl.constexpr,  # the most rows that can begin in one mask word
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Write the values and the row offsets. Blocks go backwards, to reuse what is still in L2."""
    program = addressing.reversed_program_id()
    pointers, inside = _pointers(dense, block_indices(program, VECTORS, INDEX), total, per_row)
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        parts += (tl.reshape(tl.load(pointers + part, inside), VECTORS * 8),)
    start = tl.load(starts_ptr + program)
    bits = _load_mask(mask_ptr, block_indices(program, VECTORS // 4, INDEX), total)
    count = popcount(bits)
    before = tl.cumsum(count, 0) - count

    # Adjacent lanes take adjacent weights, so that a warp's store fills whole sectors.
    bit = 1 << (tl.arange(0, VECTORS * 8) % 32).to(tl.uint32)
    word = repeat(bits, 32)
    position = (repeat(before, 32) + popcount(word & (bit - 1))).to(tl.uint32)
    for part in tl.static_range(PARTS):
        targets = values_ptr + (start * PARTS + part) + position * PARTS
        tl.store(targets, parts[part], word & bit != 0)

    # Write the offset of each row that begins in this block.
    first = block_indices(program, VECTORS // 4, INDEX) * 4
    row = locate(first + (per_row - 1), per_row)[0]  # the first to begin in or after each word
    for i in tl.static_range(ROWS_PER_WORD):
        vector = (row + i) * per_row
        earlier = bits & ((1 << ((vector - first) & 3).to(tl.uint32) * 8) - 1)
        offset = start + (before + popcount(earlier))
        tl.store(offsets_ptr + row + i, offset, vector < tl.minimum(first + 4, total))


@triton.jit(do_not_specialize=["total"])
def count_nonzeros(
    mask_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    total: tl.tensor,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Write the number of set mask bits in each block."""
    bits = _load_mask(mask_ptr, block_indices(tl.program_id(0), VECTORS // 4, INDEX), total)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(popcount(bits), 0))


@triton.jit(do_not_specialize=["total"])
def expand_nonzeros(
    dense: StridedTensor,
    mask_ptr: tl.tensor,
    starts_ptr: tl.tensor,  # the start of each row if ROW_WORDS, else of each block
    values_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    ROW_WORDS: tl.constexpr,  # 0, or at least the mask words of one row
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Write each block of the dense tensor: values where the mask is set, and zeros elsewhere."""
    bits = _load_mask(mask_ptr, block_indices(tl.program_id(0), VECTORS // 4, INDEX), total)
    if ROW_WORDS:
        # Add the set bits between the start of this block's first row and the block itself.
        first = tl.program_id(0).to(INDEX) * VECTORS
        row, vector = locate(first, per_row)
        words_ptr = mask_ptr.to(tl.pointer_type(tl.uint32)) + ((first - vector) >> 2)
        i = tl.arange(0, ROW_WORDS)
        earlier = tl.load(words_ptr + i, i < (vector + 3) >> 2, 0)
        skipped = (-vector & 3).to(tl.uint32)  # bytes of word 0 that belong to the row before
        earlier = tl.where(i == 0, earlier >> skipped * 8, earlier)
        start = tl.load(starts_ptr + row) + tl.sum(popcount(earlier), 0)
    else:
        start = tl.load(starts_ptr + tl.program_id(0))
    count = popcount(bits)
    before = tl.cumsum(count, 0) - count

    # A thread gathers a whole vector, so that it can write the 8 weights in one store.
    shift = (tl.arange(0, VECTORS) % 4 * 8).to(tl.uint32)
    word = repeat(bits, 4)
    index = block_indices(tl.program_id(0), VECTORS, INDEX)
    pointers, inside = _pointers(dense, index, total, per_row)
    for part in tl.static_range(PARTS):
        position = (repeat(before, 4) + popcount(word & ((1 << shift) - 1))).to(tl.uint32)
        elements: tl.tuple = ()
        for j in tl.static_range(8):
            kept = (word >> shift) & (1 << j) != 0
            elements += (tl.load(values_ptr + (start * PARTS + part) + position * PARTS, kept, 0),)
            position = tl.where(kept, position + 1, position)
        tl.store(pointers + part, addressing.stack(elements), inside)


def _problem(operation: str, dense: torch.Tensor) -> Problem:
    K = dense.shape[-1]
    return Problem(f"bitmask.{operation}", dense.dtype, dense.numel() // K, K)


def encoder(weight: torch.Tensor, magnitude: int) -> Job[Tensors]:
    """The job that encodes `weight`. An element is zero if it has no bit of `magnitude`.

    At every rank, `row_offsets` holds the index of each row's first value.
    """
    bits, leading, per_row = integers(weight), weight.shape[:-1], cdiv(weight.shape[-1], 8)
    dense = _strided(bits)

    def run(config: Config) -> Tensors:
        shape = weight.new_empty(weight.ndim, dtype=torch.int64)
        mask = weight.new_empty((*leading, per_row), dtype=torch.uint8)
        offsets = weight.new_empty(leading, dtype=torch.int64)
        counts = weight.new_empty(cdiv(mask.numel(), config["VECTORS"]), dtype=torch.int32)
        options = {"PARTS": integer_parts(weight), **config}
        args: tuple[Any, ...] = (dense, mask, counts, shape, tuple(weight.shape))
        launch_vectors(mark_nonzeros, bits, args, MAGNITUDE=magnitude, **options)
        starts = exclusive_sum(counts)
        values = weight.new_empty(int(starts[-1]))
        args = (dense, mask, starts, integers(values), offsets)
        launch_vectors(compact_nonzeros, bits, args, ROWS_PER_WORD=cdiv(4, per_row), **options)
        return {"shape": shape, "compressed": values, "bitmask": mask, "row_offsets": offsets}

    problem = _problem("encode", weight)
    return vector_job(problem, dense.matrix, run, mark_nonzeros, compact_nonzeros)


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    bits, mask, values = integers(out), tensors["bitmask"], integers(tensors["compressed"])
    dense, total = _strided(bits), mask.numel()
    by_rows = out.ndim <= 2 and out.shape[-1] <= _MAX_ROW
    row_words = max(next_power_of_2(cdiv(mask.shape[-1], 4)), 128) if by_rows else 0
    index_dtype = index_type(8 * total, [bits])

    def run(config: Config) -> torch.Tensor:
        starts = tensors["row_offsets"]
        if not by_rows:
            counts = out.new_empty(cdiv(total, config["VECTORS"]), dtype=torch.int32)
            launch(count_nonzeros, len(counts), (mask, counts, total), INDEX=index_dtype, **config)
            starts = exclusive_sum(counts)
        args, options = (dense, mask, starts, values), {"PARTS": integer_parts(out), **config}
        launch_vectors(expand_nonzeros, bits, args, ROW_WORDS=row_words, **options)
        return out

    return vector_job(_problem("decode", out), dense.matrix, run, count_nonzeros, expand_nonzeros)
