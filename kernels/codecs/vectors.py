"""How most codecs divide a weight among programs and threads, and how they are launched.

A *vector* is 8 consecutive weights of a row, which at 16 bits is one 128-bit load. Vectors are
numbered in row-major order, and each program takes a *block* of `VECTORS` consecutive numbers.
Blocks cross row ends, so a 1-D grid serves every shape. With K = 20 and blocks of 4:

    columns   0..7   8..15  16..19
    row 0      0      1      2         program 0: vectors 0 to 3
    row 1      3      4      5         program 1: vectors 4 to 7
    row 2      6      7      8         program 2: vector 8, and three that are masked off

Normally one thread holds a whole vector. In kernels, `total` counts the weight's vectors, `per_row`
the vectors of one row, and `INDEX` is the integer type of offsets. Kernels that reduce over
quantization groups number the groups in the same way. Formats whose words mix several rows take
2-D tiles instead; see `launch_tiles`.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, Result, combinations
from weightpress.bits import cdiv
from weightpress.kernels.common.addressing import Matrix, as_matrix, block_indices, entry, locate
from weightpress.kernels.common.launch import index_type, launch


@triton.jit
def locate_block(
    dense: Matrix, total: tl.tensor, per_row: tl.tensor, INDEX: tl.constexpr, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's COUNT vectors or groups: numbers, bounds mask, rows and offsets in the row.

    A flat `dense` is a single row, so there the offset is the number itself.
    """
    index = block_indices(tl.program_id(0), COUNT, INDEX)
    inside = index < total
    row, offset = locate(index, per_row)
    return index, inside, row, index if dense.stride_n is None else offset


@triton.jit
def flat_pointers(dense: Matrix, i: tl.tensor) -> tl.tensor:
    """Pointers to the elements `i` of the matrix in row-major order."""
    if dense.stride_n is None:
        pointers = dense.ptr + i
    else:
        row, k = locate(i, dense.K)
        pointers = entry(dense, row, k)
    return pointers


@triton.jit
def load_bits(pointers: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Each element's bits. The two halves of a 16-byte element are ORed, for a test against 0."""
    bits = tl.load(pointers, mask, 0)
    if PARTS == 2:
        bits |= tl.load(pointers + 1, mask, 0)
    return bits


def as_matrices(group: int, dense: torch.Tensor, *stored: torch.Tensor) -> list[Matrix]:
    """A weight and its contiguous stored tensors as kernel arguments.

    If `dense` is contiguous and `group` divides K, each becomes a single flat row, which a kernel
    addresses without a division.
    """
    matrices = [as_matrix(tensor) for tensor in (dense, *stored)]
    flat = dense.shape[1] % group == 0 and dense.is_contiguous()
    return [matrix.flat() for matrix in matrices] if flat else matrices


def vector_count(dense: torch.Tensor) -> int:
    """The vectors in a tensor of any rank, whose rows lie along its last axis."""
    return dense.shape[:-1].numel() * cdiv(dense.shape[-1], 8)


def integer_parts(dense: torch.Tensor) -> int:
    """The integers that make up one element, for kernels that copy bits: 2 for complex128."""
    return 2 if dense.element_size() == 16 else 1


def launch_vectors(kernel: Any, dense: torch.Tensor, args: tuple[Any, ...], **options: Any) -> None:
    """Launch a program for each block of `dense`. The kernel takes `args`, `total` and `per_row`.

    `options` holds the configuration and the constexprs. INDEX defaults to what `dense` needs.
    """
    total, per_row = vector_count(dense), cdiv(dense.shape[-1], 8)
    options.setdefault("INDEX", index_type(8 * total, [dense]))
    launch(kernel, cdiv(total, options["VECTORS"]), (*args, total, per_row), **options)


def launch_tiles(
    kernel: Any, dense: torch.Tensor, args: tuple[Any, ...], per_row: int, **options: Any
) -> None:
    """As `launch_vectors`, for a kernel whose programs each take ROWS rows of `dense`.

    `per_row` programs share those rows. The kernel takes `dense`, `args`, `N` and `per_row`.
    """
    N = len(dense)
    options.setdefault("INDEX", index_type(dense.numel(), [dense]))
    programs = cdiv(N, options["ROWS"]) * per_row
    launch(kernel, programs, (as_matrix(dense), *args, N, per_row), **options)


def vector_default_config(matrix: Matrix, per_thread: int = 4) -> Config:
    """`per_thread` vectors for each thread; or one, if the matrix allows no vectorized access."""
    tensor = matrix.ptr
    sizes = (tensor.data_ptr(), matrix.K or 0, matrix.stride_n or 0)
    vectors = matrix.stride_k == 1 and all(size % 16 == 0 for size in sizes)
    count = per_thread if vectors and tensor.element_size() <= 4 else 1
    return {"VECTORS": 128 * count, "num_warps": 4}


def vector_space() -> list[Config]:
    """The search space of a kernel whose programs each take VECTORS vectors of 8 weights."""
    configs = combinations(VECTORS=(128, 256, 512, 1024, 2048), num_warps=(2, 4, 8))
    return [c for c in configs if 1 <= c["VECTORS"] // (32 * c["num_warps"]) <= 8]


def vector_job(
    problem: Problem,
    dense: Matrix,
    run: Callable[[Config], Result],
    *sources: Any,
    per_thread: int = 4,
) -> Job[Result]:
    """A job that tunes the size of a block. Its default config follows the alignment of `dense`."""
    default = vector_default_config(dense, per_thread)
    return Job(problem, dense.ptr.device, default, vector_space, run, sources)
