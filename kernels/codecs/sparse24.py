"""Kernels of `sparse24`. A thread holds an octet: two groups of four, and one byte of the mask."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.kernels.codecs.two_four import keep_largest, spread
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    locate,
    run_of,
    store_shape,
    tile,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, integers, launch


@triton.jit(do_not_specialize=["N", "K"])
def keep_pairs(
    dense: Matrix,
    values: Matrix,
    mask_ptr: tl.tensor,
    shape_ptr: tl.tensor,
    lossy_ptr: tl.tensor,  # set if a nonzero is dropped
    N: tl.tensor,
    K: tl.tensor,
    per_row: tl.tensor,
    NAN: tl.constexpr,
    ZERO: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    inside = piece < N.to(INDEX) * per_row
    row, octet = locate(piece, per_row)
    place = piece if dense.stride_n is None else octet
    pointers, exists = tile(dense, row, place * 8, inside, 8)
    kept, marks, lossy = keep_largest(tl.load(pointers, exists, 0), NAN, ZERO)
    pointers, exists = tile(values, row, place * 4, inside, 4)
    tl.store(pointers, tl.reshape(kept, OCTETS, 4), exists)
    first, second = tl.split(marks)
    if dense.K is not None:
        second = tl.where(octet * 8 + 4 < K, second, 0)
    tl.store(mask_ptr + piece, (first + second * 16).to(tl.uint8), inside)
    if lossy_ptr is not None:
        tl.store(lossy_ptr + tl.zeros_like(piece), 1, lossy)
    store_shape(shape_ptr, (N, K))


@triton.jit(do_not_specialize=["total"])
def spread_pairs(
    dense: Matrix,
    values: Matrix,
    mask_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    inside = piece < total
    row, octet = locate(piece, per_row)
    place = piece if dense.stride_n is None else octet
    pointers, exists = tile(values, row, place * 4, inside, 4)
    first, last = tl.split(tl.reshape(tl.load(pointers, exists), OCTETS, 2, 2))
    w = spread(first, last, tl.zeros_like(first), tl.load(mask_ptr + piece, inside))
    pointers, exists = tile(dense, row, place * 8, inside, 8)
    tl.store(pointers, w, exists)


def _matrices(dense: torch.Tensor, values: torch.Tensor) -> tuple[Matrix, Matrix]:
    wide, narrow = as_matrix(integers(dense)), as_matrix(integers(values))
    flat = dense.shape[1] % 8 == 0 and dense.is_contiguous()
    return (wide.flat(), narrow.flat()) if flat else (wide, narrow)


def _job(
    operation: str, dense: torch.Tensor, run: Callable[[Config], Any], kernel: Any
) -> Job[Any]:
    problem = Problem(f"sparse24.{operation}", dense.dtype, *dense.shape)
    return Job(
        problem, dense.device, vector_default_config(as_matrix(dense)), vector_space, run, [kernel]
    )


def encoder(
    weight: torch.Tensor, nan_key: int, zero_key: int, refuse: Callable[[], None] | None
) -> Job[Tensors]:
    """The job that encodes `weight`. It calls `refuse`, if given, rather than drop a nonzero."""
    N, K = weight.shape
    octets = cdiv(K, 8)

    def run(config: Config) -> Tensors:
        shape = weight.new_empty((2, 1), dtype=torch.int64)
        values = weight.new_empty((N, K // 2))
        mask = weight.new_empty((N, octets), dtype=torch.uint8)
        lossy = weight.new_zeros(1, dtype=torch.int32) if refuse else None
        launch(
            keep_pairs,
            cdiv(N * octets, config["OCTETS"]),
            (*_matrices(weight, values), mask, shape, lossy, N, K, octets),
            NAN=nan_key,
            ZERO=zero_key,
            INDEX=index_type(N * octets * 8, [weight]),
            **config,
        )
        if refuse and lossy:
            refuse()
        return {"shape": shape, "compressed": values, "bitmask": mask}

    return _job("encode", weight, run, keep_pairs)


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    mask = tensors["bitmask"]

    def run(config: Config) -> torch.Tensor:
        launch(
            spread_pairs,
            cdiv(mask.numel(), config["OCTETS"]),
            (*_matrices(out, tensors["compressed"]), mask, mask.numel(), mask.shape[1]),
            INDEX=index_type(mask.numel() * 8, [out]),
            **config,
        )
        return out

    return _job("decode", out, run, spread_pairs)
