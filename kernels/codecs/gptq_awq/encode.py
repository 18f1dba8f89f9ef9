"""The encoder of `gptq` and `awq`.

A program takes ROWS rows, and in each row one group, or GROUPS = 2 groups of 16 so as to fill whole
words. It keeps CHUNKS tiles of WIDTH columns in registers while it finds the scales, then quantizes
and packs them along K, and transposes the packs to store along N.

So the weight is read once, unless a group is longer than CHUNKS * WIDTH. The rest of such a group
is read twice: forwards for its range, then backwards for its codes.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.bits import cdiv
from weightpress.kernels.codecs import Allocator
from weightpress.kernels.codecs.extremes import absmax_bits, extremes
from weightpress.kernels.codecs.gptq_awq import layout, quantize
from weightpress.kernels.codecs.gptq_awq.layout import GptqAwqParams
from weightpress.kernels.codecs.gptq_awq.quantize import awq_packs, gptq_codes
from weightpress.kernels.codecs.vectors import launch_tiles
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate, stack, unstack
from weightpress.kernels.common.launch import index_type, next_power_of_2
from weightpress.kernels.common.numerics import narrow
from weightpress.kernels.common.words import opaque_constant
from weightpress.specs import Tensors


@triton.jit
def _columns(CHUNK: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    """[1, WIDTH]: the columns of a chunk, counted from the program's first column.

    With two groups of 16, chunk 0 has columns 0..7 and 16..23, and chunk 1 has 8..15 and 24..31.
    """
    j = tl.arange(0, WIDTH)[None, :]
    return CHUNK * WIDTH + j if GROUPS == 1 else CHUNK * 8 + j // 8 * 16 + j % 8


@triton.jit
def _load(
    weight: Matrix,
    n: tl.tensor,
    N: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,  # the group's end, or None if EVEN. Columns from K to there count as 0
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """Load CHUNKS tiles from column `start` on, reshaped to one row per group.

    The second result has the same tiles with their bits complemented. Its largest magnitude gives
    the smallest magnitude of the weights, which `awq` needs.
    """
    BITS: tl.constexpr = tl.int32 if weight.ptr.dtype.element_ty == tl.float32 else tl.int16
    chunks: tl.tuple = ()
    inverted: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        k = start + _columns(i, WIDTH, GROUPS)
        in_group = tl.full((1, 1), 1, tl.int1) if end is None else k < end
        pointers = entry(weight, n[:, None], k)
        if WHOLE:
            w = tl.load(pointers)
        else:
            w = tl.load(pointers, (n < N)[:, None] & (k < weight.K) & in_group, 0.0)
        chunks += (tl.reshape(w, n.shape[0] * GROUPS, WIDTH // GROUPS),)
        complement = tl.where(in_group, ~w.to(BITS, bitcast=True), 0).to(BITS)
        inverted += (tl.reshape(complement, chunks[0].shape),)
    return chunks, inverted


@triton.jit
def _quantize_packs(
    chunks: tl.tuple,
    scale: tl.tensor,
    zero: tl.tensor,
    rows: tl.tensor,  # the bounds mask of the rows
    width: tl.tensor,  # the columns in bounds, or None if no padding is stored
    BITS: tl.constexpr,
    METHOD: tl.constexpr,  # "awq", or for `gptq` "fast" or "general"
) -> tl.tensor:
    """Quantize `chunks`, and return their packs transposed: [packs along K, ROWS]."""
    ROWS: tl.constexpr = rows.shape[0]
    GROUPS: tl.constexpr = scale.shape[0] // ROWS
    WIDTH: tl.constexpr = chunks[0].numel // ROWS
    PACK_FACTOR: tl.constexpr = 4 if BITS == 8 else 8
    shifts = BITS * tl.arange(0, PACK_FACTOR)[None, None, :]
    # With factors that the compiler cannot turn into shifts, each field takes one multiply-add.
    factors = tl.where(shifts == 0, 1, opaque_constant(1).to(tl.int32) << shifts)
    parts: tl.tuple = ()
    for i in tl.static_range(len(chunks)):
        if METHOD == "awq":
            part = awq_packs(chunks[i], scale[:, None], zero[:, None])
            part = tl.reshape(part, ROWS, WIDTH // PACK_FACTOR)
            if width is not None:
                part = tl.where(rows[:, None], part, 0)
        else:
            fields = gptq_codes(chunks[i], scale[:, None], zero[:, None], BITS, METHOD == "fast")
            fields = tl.reshape(fields, ROWS, WIDTH)
            if width is not None:
                fields = tl.where(rows[:, None] & (_columns(i, WIDTH, GROUPS) < width), fields, 0)
            part = tl.sum(tl.reshape(fields, ROWS, WIDTH // PACK_FACTOR, PACK_FACTOR) * factors, 2)
        parts += (part,)
    packs = tl.reshape(stack(parts), ROWS, GROUPS, WIDTH // PACK_FACTOR // GROUPS, len(chunks))
    return tl.reshape(tl.permute(packs, 1, 3, 2, 0), packs.numel // ROWS, ROWS).to(tl.uint32)


@triton.jit
def _store_codes(
    codes: Matrix,
    chunks: tl.tuple,
    scale: tl.tensor,
    zero: tl.tensor,
    n0: tl.tensor,
    N: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,  # at most K
    BITS: tl.constexpr,
    AWQ: tl.constexpr,
    PADDED: tl.constexpr,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Quantize `chunks`, which begin at row `n0` and column `start`, and store their codes."""
    PACK_FACTOR: tl.constexpr = 4 if BITS == 8 else 8
    BLOCKS: tl.constexpr = chunks[0].numel // ROWS * len(chunks) // 32  # of 32 columns each
    n, width = n0 + tl.arange(0, ROWS), end - start if PADDED else None
    if AWQ:
        packs = _quantize_packs(chunks, scale, zero, n < N, width, BITS, "awq")
    elif quantize.has_fast_scales(scale, chunks[0].dtype):
        packs = _quantize_packs(chunks, scale, zero, n < N, width, BITS, "fast")
    else:
        packs = _quantize_packs(chunks, scale, zero, n < N, width, BITS, "general")

    if AWQ:
        rows = unstack(tl.reshape(packs, 4 * BLOCKS, ROWS // 8, 8))
        rows = (rows[0], rows[2], rows[4], rows[6], rows[1], rows[3], rows[5], rows[7])
        words = layout.transpose_nibbles(rows)
        k = (start + 8 * tl.arange(0, 4 * BLOCKS))[:, None]
        word_index = (n0 >> 3) + tl.arange(0, ROWS // 8)
        word_index = tl.multiple_of(tl.max_contiguous(word_index, ROWS // 8), 1)[None, :]
        for j in tl.static_range(8):
            inside = None if WHOLE else (k + j < end) & (word_index < codes.K)
            tl.store(entry(codes, k + j, word_index), words[j // 2 + j % 2 * 4], inside)
    else:
        packs = tl.permute(tl.reshape(packs, BLOCKS, 32 // PACK_FACTOR, ROWS), 0, 2, 1)
        words = layout.reslice_bits(unstack(packs), BITS * PACK_FACTOR, 32)
        k = (start + 32 * tl.arange(0, BLOCKS))[:, None]
        for j in tl.static_range(BITS):
            inside = None if WHOLE else (k + 32 * j // BITS < end) & (n < N)[None, :]
            tl.store(entry(codes, (k >> 5) * BITS + j, n[None, :]), words[j], inside)


@triton.jit
def _store_zeros(
    zeros: Matrix,
    zero: tl.tensor,  # [rows, groups]
    row_mask: tl.tensor,
    n0: tl.tensor,
    group: tl.tensor,
    group_mask: tl.tensor,
    BITS: tl.constexpr,
    AWQ: tl.constexpr,
    ZERO_BIAS: tl.constexpr,
) -> None:
    """Pack the zero points along N, minus ZERO_BIAS, and store them."""
    COUNT: tl.constexpr = 32 if BITS == 3 else 32 // BITS  # zero points that fill whole words
    WORDS: tl.constexpr = COUNT * BITS // 32
    if BITS == 3:
        zero = (zero - ZERO_BIAS) & 7
    zero = tl.reshape(tl.where(row_mask, zero, 0), zero.shape[0] // COUNT, COUNT, zero.shape[1])
    j = tl.arange(0, COUNT)[None, :, None]
    for i in tl.static_range(WORDS):
        bit = (layout.awq_nibble(j) if AWQ else j) * BITS - 32 * i
        shifted = tl.where(bit < 0, zero >> (-bit & 31), zero << (bit & 31))
        packed = tl.sum(tl.where((bit > -BITS) & (bit < 32), shifted, 0), 1)
        if BITS != 3:
            packed -= ZERO_BIAS * (0xFFFFFFFF // ((1 << BITS) - 1))
        word_index = ((n0 // COUNT + tl.arange(0, zero.shape[0])) * WORDS + i)[:, None]
        tl.store(entry(zeros, group, word_index), packed, group_mask & (word_index < zeros.K))


@triton.jit
def encode_tiles(
    weight: Matrix,
    codes: Matrix,
    zeros: Matrix,
    scales: Matrix,
    group_index_ptr: tl.tensor,
    N: tl.tensor,
    per_row: tl.tensor,
    AWQ: tl.constexpr,
    ZERO_BIAS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,  # 0 for whole rows
    SYMMETRIC: tl.constexpr,
    PADDED: tl.constexpr,  # whether some words may hold padding, which must be 0
    EVEN: tl.constexpr,  # whether each group ends where a tile ends
    WHOLE: tl.constexpr,  # whether the weight is whole tiles too, so that codes need no masks
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    TILE_K: tl.constexpr = WIDTH * CHUNKS
    GROUPS: tl.constexpr = 2 if GROUP == 16 else 1
    LONG: tl.constexpr = GROUP == 0 or GROUP > TILE_K
    pid_n, pid_k = locate(tl.program_id(0).to(INDEX), per_row)
    n0, start = pid_n * ROWS, pid_k * (GROUP * GROUPS)
    n, end = n0 + tl.arange(0, ROWS), start + (GROUP * GROUPS if GROUP > 0 else weight.K)
    stop, tile_end = tl.minimum(end, weight.K), None if EVEN else end

    chunks, inverted = _load(weight, n, N, start, tile_end, GROUPS, WIDTH, CHUNKS, WHOLE)
    neg_bits, pos_bits = extremes(chunks, SYMMETRIC)
    absmin_inverted = absmax_bits(inverted)
    if LONG:
        k = start + TILE_K
        while k < stop:
            more, inverted = _load(weight, n, N, k, tile_end, GROUPS, WIDTH, CHUNKS, WHOLE)
            more_neg, more_pos = extremes(more, SYMMETRIC)
            neg_bits, pos_bits = tl.maximum(neg_bits, more_neg), tl.maximum(pos_bits, more_pos)
            absmin_inverted = tl.maximum(absmin_inverted, absmax_bits(inverted))
            k += TILE_K
    if AWQ:
        if LONG:  # a short last group is padded with zeros, so its smallest magnitude is 0
            INVERTED_ZERO: tl.constexpr = (1 << (DTYPE.primitive_bitwidth - 1)) - 1
            absmin_inverted = tl.where(stop < end, INVERTED_ZERO, absmin_inverted)
        scale, zero = quantize.awq_qparams(neg_bits, pos_bits, absmin_inverted, DTYPE)
    else:
        scale, zero = quantize.gptq_qparams(neg_bits, pos_bits, BITS, SYMMETRIC, DTYPE)

    _store_codes(codes, chunks, scale, zero, n0, N, start, stop, BITS, AWQ, PADDED, WHOLE, ROWS)
    if LONG:
        k = start + (stop - start - 1) // TILE_K * TILE_K  # backwards, to reuse what is still in L2
        while k > start:
            more = _load(weight, n, N, k, tile_end, GROUPS, WIDTH, CHUNKS, WHOLE)[0]
            _store_codes(codes, more, scale, zero, n0, N, k, stop, BITS, AWQ, PADDED, WHOLE, ROWS)
            k -= TILE_K

    group, row_mask = (pid_k * GROUPS + tl.arange(0, GROUPS))[None, :], (n < N)[:, None]
    group_mask = group * GROUP < weight.K
    stored = tl.reshape(narrow(scale, scales.ptr.dtype.element_ty), ROWS, GROUPS)
    tl.store(entry(scales, group, n[:, None]), stored, row_mask & group_mask)
    zero = tl.reshape(zero, ROWS, GROUPS)
    _store_zeros(zeros, zero, row_mask, n0, group, group_mask, BITS, AWQ, ZERO_BIAS)
    if group_index_ptr is not None:  # the programs of the first rows write g_idx
        k = tl.where(pid_n == 0, start, stop)
        while k < stop:
            column = k + tl.arange(0, TILE_K)
            tl.store(group_index_ptr + column, column // GROUP if GROUP > 0 else 0, column < stop)
            k += TILE_K


def _default_config(params: GptqAwqParams, K: int) -> Config:
    # Unaligned rows take narrow loads, which leave registers for only half as many weights.
    ragged = K % 16 != 0
    if not 0 < params.group <= 128:
        return {"ROWS": 32, "WIDTH": 64, "CHUNKS": 2 if ragged else 4, "num_warps": 8}
    # Every thread that shares a group computes its scale, so keep WIDTH small.
    if params.group <= 32:
        return {"ROWS": 128, "WIDTH": 16, "CHUNKS": 2, "num_warps": 4}
    chunks = next_power_of_2(params.group // 32)
    return {"ROWS": 32 if ragged else 64, "WIDTH": 32, "CHUNKS": chunks, "num_warps": 4}


def _space(default: Config) -> list[Config]:
    tile_k = default["WIDTH"] * default["CHUNKS"]
    varied = combinations(ROWS=(32, 64, 128, 256), num_warps=(2, 4, 8, 16))
    configs = [{**default, **c} for c in varied]
    return [c for c in configs if 16 <= c["ROWS"] * tile_k // (32 * c["num_warps"]) <= 64]


def encoder(params: GptqAwqParams, weight: torch.Tensor, allocate: Allocator) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns."""
    N, K = weight.shape
    columns = max(params.group, 32) if params.group else K
    constants = params.constants | {"SYMMETRIC": params.symmetric, "PADDED": bool(N % 8 or K % 32)}
    index = index_type(N * K + params.group, [weight])

    def run(config: Config) -> Tensors:
        tensors = allocate()
        stored = [as_matrix(tensors[name]) for name in ("qweight", "qzeros", "scales")]
        args = (*stored, tensors.get("g_idx"))
        even = columns % (config["WIDTH"] * config["CHUNKS"]) == 0
        whole = even and K % columns == 0 and N % config["ROWS"] == 0
        options = {**constants, **config, "EVEN": even, "WHOLE": whole}
        launch_tiles(encode_tiles, weight, args, cdiv(K, columns), INDEX=index, **options)
        return tensors

    problem, default = params.problem("encode", weight), _default_config(params, K)
    return Job(problem, weight.device, default, lambda: _space(default), run, [encode_tiles])
