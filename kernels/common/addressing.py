"""Index arithmetic and tensor shuffles that the kernels share.

A *piece* is a stretch of one row: a quantization group, or a *vector* of 8 weights. Kernels number
the pieces of a matrix in row-major order and give each program consecutive pieces. So no lane idles
whatever K is, and a 1-D grid serves every shape.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Matrix(NamedTuple):
    """A strided [N, K] tensor as one kernel argument."""

    ptr: Any
    K: Any  # None if no piece reaches past the end of its row
    stride_n: Any
    stride_k: Any

    def flat(self) -> "Matrix":
        """View contiguous rows of whole pieces as one row, which needs no division to address."""
        return Matrix(self.ptr, None, None, 1)


def as_matrix(tensor: torch.Tensor) -> Matrix:
    return Matrix(tensor, tensor.shape[1], *tensor.stride())


@triton.jit
def count_from(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """`first + arange(COUNT)`, with hints that keep adjacent pieces in different threads.

    The hints hide that the numbers are consecutive. Otherwise a thread would load the codes or
    scales of several adjacent pieces at once, and pass them to their owners through shared memory.
    `first` must not be a constant, which would be folded away together with the hints.
    """
    return tl.multiple_of(tl.max_contiguous(first + tl.arange(0, COUNT), 1), 1)


@triton.jit
def block_indices(program: tl.tensor, COUNT: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """The numbers of a program's COUNT pieces."""
    return count_from(program.to(INDEX) * COUNT, COUNT)


@triton.jit
def vectors_of(start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The numbers of the vectors in pieces that begin at `start`, hinted as in `count_from`."""
    within = tl.arange(0, start.shape[0] * WIDTH // 8) % (WIDTH // 8)
    return tl.multiple_of(tl.max_contiguous(repeat(start >> 3, WIDTH // 8) + within, 1), 1)


@triton.jit
def reversed_program_id() -> tl.tensor:
    """The program id, reversed, so that a second pass starts with what the first left in L2."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def locate(piece: tl.tensor, per_row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`divmod(piece, per_row)`: each piece's row, and its number within that row."""
    # Unsigned division takes half the instructions.
    UNSIGNED: tl.constexpr = tl.uint32 if piece.dtype == tl.int32 else tl.uint64
    row = (piece.to(UNSIGNED) // tl.cast(per_row, UNSIGNED)).to(piece.dtype)
    return row, piece - row * per_row


@triton.jit
def columns(start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[pieces, WIDTH]: the columns of pieces that begin at `start`."""
    return start[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def repeat(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """`torch.repeat_interleave` for a 1-D tensor."""
    return tl.reshape(tl.broadcast_to(x[:, None], x.shape[0], TIMES), x.shape[0] * TIMES)


@triton.constexpr_function
def _ending(shape: Any, dropped: int, *sizes: int) -> tuple[int, ...]:
    """`shape` with its last `dropped` sizes replaced by `sizes`."""
    return (*shape[: len(shape) - dropped], *sizes)


@triton.jit
def stack(items: tl.tuple) -> tl.tensor:
    """Stack 1, 2, 4 or 8 tensors along a new last axis."""
    SHAPE: tl.constexpr = _ending(items[0].shape, 0, len(items))
    for _ in tl.static_range(3):
        if len(items) > 1:
            joined: tl.tuple = ()
            for i in tl.static_range(len(items) // 2):
                joined += (tl.join(items[i], items[i + len(items) // 2]),)
            items = joined
    return tl.reshape(items[0], SHAPE)


@triton.jit
def unstack(x: tl.tensor) -> tl.tuple:
    """The inverse of `stack`."""
    COUNT: tl.constexpr = x.shape[len(x.shape) - 1]
    items: tl.tuple = (x,)
    for level in tl.static_range(3):
        if COUNT >> level > 1:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for i in tl.static_range(len(items)):
                pairs = tl.reshape(items[i], _ending(x.shape, 1, COUNT >> level + 1, 2))
                evens += (tl.split(pairs)[0],)
                odds += (tl.split(pairs)[1],)
            items = evens + odds
    parts: tl.tuple = ()
    for i in tl.static_range(len(items)):
        parts += (tl.reshape(items[i], _ending(x.shape, 1)),)
    return parts


@triton.jit
def entry(matrix: Matrix, row: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Pointers to `matrix[row, k]`."""
    offset = k * matrix.stride_k
    if matrix.stride_n is not None:
        offset += row * matrix.stride_n
    return matrix.ptr + offset


@triton.jit
def tile(
    matrix: Matrix, row: tl.tensor, start: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[pieces, WIDTH]: pointers to `matrix[row[i], start[i] + j]`, and their mask."""
    k = columns(start, WIDTH)
    mask = tl.broadcast_to(inside[:, None], k.shape)
    if matrix.K is not None:
        mask &= k < matrix.K
    return entry(matrix, row[:, None], k), mask


@triton.jit
def store_shape(shape_ptr: tl.tensor, shape: tl.tuple) -> None:
    """Write a shape, if there is a tensor for it. A copy from the host would stall the stream."""
    if shape_ptr is not None:
        for axis in tl.static_range(len(shape)):
            tl.store(shape_ptr + axis, shape[axis], tl.program_id(0) == 0)
