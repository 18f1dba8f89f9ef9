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
quantization groups number the groups in the same way.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, Result
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    block_indices,
    entry,
    locate,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import cdiv, index_type, launch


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


def vector_job(
    problem: Problem, dense: Matrix, run: Callable[[Config], Result], *sources: Any
) -> Job[Result]:
    """A job that tunes the size of a block. Its default config follows the alignment of `dense`."""
    return Job(problem, dense.ptr.device, vector_default_config(dense), vector_space, run, sources)
