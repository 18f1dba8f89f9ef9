"""The encoder and decoder of `sparse24+int4`, one pass each.

A vector is two 2:4 groups. It becomes one mask byte and two bytes of codes: each byte holds a
group's two kept weights in two's complement, the first in the low nibble. A scale serves 128
columns, and is computed as for `int4`.

An encoder program keeps GROUPS groups of 128 in registers, in chunks of WIDTH columns as in
`scaled.one_pass`. A decoder program takes a block of vectors.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.bits import cdiv
from weightpress.kernels.codecs import Allocator
from weightpress.kernels.codecs.extremes import absmax_bits
from weightpress.kernels.codecs.scaled.codec import choose_qparams, quantize
from weightpress.kernels.codecs.scaled.int_packed import CODECS
from weightpress.kernels.codecs.two_four import expand, keep_nonzeros
from weightpress.kernels.codecs.vectors import as_matrices, launch_vectors, locate_block, vector_job
from weightpress.kernels.common import addressing
from weightpress.kernels.common.addressing import Matrix, entry, locate, repeat, tile
from weightpress.kernels.common.launch import index_type, launch
from weightpress.kernels.common.numerics import difference, narrow, widen
from weightpress.specs import Tensors


@triton.jit(do_not_specialize=["total"])
def encode_groups(
    weight: Matrix,
    codes: Matrix,
    masks: Matrix,
    scales_ptr: tl.tensor,
    lossy_ptr: tl.tensor,  # set if a nonzero is dropped
    total: tl.tensor,
    per_row: tl.tensor,
    CODEC: tl.constexpr,
    INDEX: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    VECTORS: tl.constexpr = GROUPS * WIDTH // 8
    index = addressing.block_indices(tl.program_id(0), GROUPS, INDEX)
    row, group = locate(index, per_row)
    start = (index if weight.stride_n is None else group) * 128
    rows, inside = repeat(row, WIDTH // 8), repeat(index < total, WIDTH // 8)
    vector = addressing.vectors_of(start, WIDTH)

    # Load every chunk first, because the compiler cannot move a load above a store.
    loaded: tl.tuple = ()
    for i in tl.static_range(128 // WIDTH):
        pointers, mask = tile(weight, row, start + i * WIDTH, index < total, WIDTH)
        loaded += (tl.load(pointers, mask, 0.0),)
    chunks: tl.tuple = ()
    any_lossy = tl.zeros((VECTORS,), tl.uint32)
    for i in tl.static_range(128 // WIDTH):
        kept, nibbles, lossy = keep_nonzeros(loaded[i])
        chunks += (kept,)
        first, second = tl.split(nibbles)
        offset, exists = vector + i * (WIDTH // 8), inside
        if masks.K is not None:
            second = tl.where(2 * offset + 1 < codes.K, second, 0)
            exists = inside & (offset < masks.K)
        tl.store(entry(masks, rows, offset), (first + second * 16).to(tl.uint8), exists)
        any_lossy |= lossy
    tl.store(lossy_ptr + tl.zeros_like(vector), 1, any_lossy & 0x40004 != 0)

    absmax = absmax_bits(chunks)
    scale = choose_qparams((absmax, absmax), CODEC, True, DTYPE)[0]
    tl.store(scales_ptr + index, narrow(scale, DTYPE), index < total)
    for i in tl.static_range(128 // WIDTH):
        fields = quantize(chunks[i], scale[:, None], None, CODEC, True)
        first, second = tl.split(tl.reshape(fields, VECTORS, 2, 2))
        pointers, mask = tile(codes, rows, (vector + i * (WIDTH // 8)) * 2, inside, 2)
        # The XOR turns two offset codes into two's complement.
        tl.store(pointers, (first + second * 16 ^ 0x88).to(tl.uint8), mask)


@triton.jit(do_not_specialize=["total"])
def decode_vectors(
    out: Matrix,
    codes: Matrix,
    masks: Matrix,
    scales: Matrix,
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    _, inside, row, vector = locate_block(out, total, per_row, INDEX, VECTORS)
    pointers, mask = tile(codes, row, vector * 2, inside, 2)
    both = tl.load(pointers, mask).to(tl.int32) ^ 0x88
    mask_bytes = tl.load(entry(masks, row, vector), inside)
    scale = widen(tl.load(entry(scales, row, vector >> 4), inside))[:, None]

    eight = tl.full((1, 1), 8, tl.int32)
    first, last = difference(both & 15, eight) * scale, difference(both >> 4, eight) * scale
    w = expand(first, last, 0.0 * scale, mask_bytes)
    pointers, mask = tile(out, row, vector * 8, inside, 8)
    tl.store(pointers, narrow(w, out.ptr.dtype.element_ty), mask)


def _matrices(dense: torch.Tensor, tensors: Tensors) -> list[Matrix]:
    """The weight, the codes, the masks and the scales as kernel arguments."""
    stored = (tensors[name] for name in ("compressed", "bitmask", "weight_scale"))
    return as_matrices(128, dense, *stored)


def _space() -> list[Config]:
    configs = combinations(GROUPS=(8, 16, 32, 64, 128), WIDTH=(32, 64, 128), num_warps=(2, 4, 8))
    return [c for c in configs if c["GROUPS"] * c["WIDTH"] // (32 * c["num_warps"]) in (8, 16)]


def encoder(weight: torch.Tensor, allocate: Allocator, refuse: Callable[[], None]) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns.

    If a 2:4 group has more than two nonzeros, the job calls `refuse`, which should raise.
    """
    N, K = weight.shape
    per_row = cdiv(K, 128)
    index = index_type(N * per_row * 128, [weight])

    def run(config: Config) -> Tensors:
        tensors, lossy = allocate(), weight.new_zeros(1, dtype=torch.int32)
        *matrices, scales = _matrices(weight, tensors)
        args = (*matrices, scales.ptr, lossy, N * per_row, per_row)
        programs = cdiv(N * per_row, config["GROUPS"])
        launch(encode_groups, programs, args, CODEC=CODECS[4], INDEX=index, **config)
        if lossy:
            refuse()
        return tensors

    problem = Problem("sparse24+int4.encode", weight.dtype, N, K)
    default = {"GROUPS": 32, "WIDTH": 32, "num_warps": 4}
    return Job(problem, weight.device, default, _space, run, [encode_groups, CODECS[4]])


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    dense, *stored = _matrices(out, tensors)

    def run(config: Config) -> torch.Tensor:
        launch_vectors(decode_vectors, out, (dense, *stored), **config)
        return out

    problem = Problem("sparse24+int4.decode", out.dtype, *out.shape)
    return vector_job(problem, dense, run, decode_vectors)
