"""Kernels of `sparse24+int4`. A thread holds an octet: two bytes of codes, and one of the mask."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.kernels.codecs.scaled.codec import calibrate, extremes, quantize
from weightpress.kernels.codecs.scaled.int_packed import CODECS
from weightpress.kernels.codecs.two_four import keep_nonzeros, spread
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    entry,
    locate,
    octets_of,
    repeat,
    run_of,
    tile,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch
from weightpress.kernels.common.numerics import difference, narrow, widen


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
    WIDTH: tl.constexpr,  # of a chunk, as in `one_pass`
) -> None:
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    OCTETS: tl.constexpr = GROUPS * WIDTH // 8
    piece = run_of(tl.program_id(0), GROUPS, INDEX)
    row, group = locate(piece, per_row)
    start = (piece if weight.stride_n is None else group) * 128
    rows, inside = repeat(row, WIDTH // 8), repeat(piece < total, WIDTH // 8)
    octet = octets_of(start, WIDTH)

    loaded: tl.tuple = ()  # before any store, which no load may pass
    for i in tl.static_range(128 // WIDTH):
        pointers, mask = tile(weight, row, start + i * WIDTH, piece < total, WIDTH)
        loaded += (tl.load(pointers, mask, 0.0),)
    chunks: tl.tuple = ()
    seen = tl.zeros((OCTETS,), tl.uint32)
    for i in tl.static_range(128 // WIDTH):
        kept, marks, lossy = keep_nonzeros(loaded[i])
        chunks += (kept,)
        first, second = tl.split(marks)
        place, exists = octet + i * (WIDTH // 8), inside
        if masks.K is not None:
            second, exists = (
                tl.where(2 * place + 1 < codes.K, second, 0),
                inside & (place < masks.K),
            )
        tl.store(entry(masks, rows, place), (first + second * 16).to(tl.uint8), exists)
        seen |= lossy
    tl.store(lossy_ptr + tl.zeros_like(octet), 1, seen & 0x40004 != 0)

    largest = extremes(chunks, True)[1]
    scale = calibrate(largest, largest, CODEC, True, DTYPE)[0]
    tl.store(scales_ptr + piece, narrow(scale, DTYPE), piece < total)
    for i in tl.static_range(128 // WIDTH):
        fields = quantize(chunks[i], scale[:, None], None, CODEC, True)
        first, second = tl.split(tl.reshape(fields, OCTETS, 2, 2))
        pointers, mask = tile(codes, rows, (octet + i * (WIDTH // 8)) * 2, inside, 2)
        tl.store(pointers, (first + second * 16 ^ 0x88).to(tl.uint8), mask)


@triton.jit(do_not_specialize=["total"])
def decode_octets(
    out: Matrix,
    codes: Matrix,
    masks: Matrix,
    scales: Matrix,
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    inside = piece < total
    row, octet = locate(piece, per_row)
    place = piece if out.stride_n is None else octet
    pointers, mask = tile(codes, row, place * 2, inside, 2)
    both = tl.load(pointers, mask).to(tl.int32) ^ 0x88
    kept = tl.load(entry(masks, row, place), inside)
    scale = widen(tl.load(entry(scales, row, place >> 4), inside))[:, None]

    eight = tl.full((1, 1), 8, tl.int32)
    first, last = difference(both & 15, eight) * scale, difference(both >> 4, eight) * scale
    w = spread(first, last, 0.0 * scale, kept)
    pointers, mask = tile(out, row, place * 8, inside, 8)
    tl.store(pointers, narrow(w, out.ptr.dtype.element_ty), mask)


def _matrices(dense: torch.Tensor, tensors: Tensors) -> list[Matrix]:
    """Where rows hold whole groups, each is one row."""
    stored = (tensors[name] for name in ("compressed", "bitmask", "weight_scale"))
    matrices = [as_matrix(tensor) for tensor in (dense, *stored)]
    flat = dense.shape[1] % 128 == 0 and dense.is_contiguous()
    return [matrix.flat() for matrix in matrices] if flat else matrices


def _space() -> list[Config]:
    configs = combinations(GROUPS=(8, 16, 32, 64, 128), WIDTH=(32, 64, 128), num_warps=(2, 4, 8))
    return [c for c in configs if c["GROUPS"] * c["WIDTH"] // (32 * c["num_warps"]) in (8, 16)]


def encoder(
    weight: torch.Tensor, allocate: Callable[[], Tensors], refuse: Callable[[], None]
) -> Job[Tensors]:
    """The job calls `refuse` rather than drop a nonzero."""
    N, K = weight.shape
    per_row = cdiv(K, 128)

    def run(config: Config) -> Tensors:
        tensors, lossy = allocate(), weight.new_zeros(1, dtype=torch.int32)
        *matrices, scales = _matrices(weight, tensors)
        launch(
            encode_groups,
            cdiv(N * per_row, config["GROUPS"]),
            (*matrices, scales.ptr, lossy, N * per_row, per_row),
            CODEC=CODECS[4],
            INDEX=index_type(N * per_row * 128, [weight]),
            **config,
        )
        if lossy:
            refuse()
        return tensors

    problem = Problem("sparse24+int4.encode", weight.dtype, N, K)
    rule = {"GROUPS": 32, "WIDTH": 32, "num_warps": 4}
    return Job(problem, weight.device, rule, _space, run, [encode_groups, CODECS[4]])


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    N, K = out.shape
    octets, matrices = cdiv(K, 8), _matrices(out, tensors)

    def run(config: Config) -> torch.Tensor:
        args, index = (*matrices, N * octets, octets), index_type(N * octets * 8, [out])
        launch(decode_octets, cdiv(N * octets, config["OCTETS"]), args, INDEX=index, **config)
        return out

    problem = Problem("sparse24+int4.decode", out.dtype, N, K)
    return Job(
        problem, out.device, vector_default_config(matrices[0]), vector_space, run, [decode_octets]
    )
