"""The encoder and decoder of `sparse24`, one pass each.

Each program takes a block of vectors. A vector is two 2:4 groups, and becomes four values and one
mask byte, with the first group in its low nibble. Elements move as integers, bit for bit.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs.two_four import expand, keep_largest
from weightpress.kernels.codecs.vectors import as_matrices, launch_vectors, locate_block, vector_job
from weightpress.kernels.common.addressing import Matrix, as_matrix, store_shape, tile
from weightpress.kernels.common.launch import index_type, integers, launch
from weightpress.specs import Tensors


@triton.jit(do_not_specialize=["N", "K"])
def encode_vectors(
    dense: Matrix,
    values: Matrix,
    mask_ptr: tl.tensor,
    shape_ptr: tl.tensor,
    lossy_ptr: tl.tensor,  # set if a nonzero is dropped
    N: tl.tensor,
    K: tl.tensor,
    per_row: tl.tensor,
    NAN: tl.constexpr,  # NAN and ZERO say how bits rank; see `two_four._key`
    ZERO: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    index, inside, row, vector = locate_block(dense, N.to(INDEX) * per_row, per_row, INDEX, VECTORS)
    pointers, exists = tile(dense, row, vector * 8, inside, 8)
    kept, nibbles, lossy = keep_largest(tl.load(pointers, exists, 0), NAN, ZERO)
    pointers, exists = tile(values, row, vector * 4, inside, 4)
    tl.store(pointers, tl.reshape(kept, VECTORS, 4), exists)
    first, second = tl.split(nibbles)
    if dense.K is not None:  # a row may end after the first group of a vector
        second = tl.where(vector * 8 + 4 < K, second, 0)
    tl.store(mask_ptr + index, (first + second * 16).to(tl.uint8), inside)
    if lossy_ptr is not None:
        tl.store(lossy_ptr + tl.zeros_like(index), 1, lossy)
    store_shape(shape_ptr, (N, K))


@triton.jit(do_not_specialize=["total"])
def decode_vectors(
    dense: Matrix,
    values: Matrix,
    mask_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    index, inside, row, vector = locate_block(dense, total, per_row, INDEX, VECTORS)
    pointers, exists = tile(values, row, vector * 4, inside, 4)
    first, last = tl.split(tl.reshape(tl.load(pointers, exists), VECTORS, 2, 2))
    w = expand(first, last, tl.zeros_like(first), tl.load(mask_ptr + index, inside))
    pointers, exists = tile(dense, row, vector * 8, inside, 8)
    tl.store(pointers, w, exists)


def encoder(
    weight: torch.Tensor, nan_key: int, zero_key: int, refuse: Callable[[], None] | None
) -> Job[Tensors]:
    """The job that keeps the two largest magnitudes of each 2:4 group of `weight`.

    If that drops a nonzero, the job calls `refuse`, if given, which should raise.
    """
    N, K = weight.shape
    per_row = cdiv(K, 8)
    index = index_type(N * per_row * 8, [weight])

    def run(config: Config) -> Tensors:
        shape = weight.new_empty((2, 1), dtype=torch.int64)
        values = weight.new_empty((N, K // 2))
        mask = weight.new_empty((N, per_row), dtype=torch.uint8)
        lossy = weight.new_zeros(1, dtype=torch.int32) if refuse else None
        matrices = as_matrices(8, integers(weight), integers(values))
        args = (*matrices, mask, shape, lossy, N, K, per_row)
        programs = cdiv(N * per_row, config["VECTORS"])
        launch(encode_vectors, programs, args, NAN=nan_key, ZERO=zero_key, INDEX=index, **config)
        if refuse and lossy:
            refuse()
        return {"shape": shape, "compressed": values, "bitmask": mask}

    problem = Problem("sparse24.encode", weight.dtype, N, K)
    return vector_job(problem, as_matrix(weight), run, encode_vectors)


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    matrices = as_matrices(8, integers(out), integers(tensors["compressed"]))

    def run(config: Config) -> torch.Tensor:
        launch_vectors(decode_vectors, out, (*matrices, tensors["bitmask"]), **config)
        return out

    problem = Problem("sparse24.decode", out.dtype, *out.shape)
    return vector_job(problem, as_matrix(out), run, decode_vectors)
