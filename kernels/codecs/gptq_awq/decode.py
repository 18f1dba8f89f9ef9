"""The decoder of `gptq` and `awq`. A program takes ROWS rows by 128 columns."""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.kernels.codecs.gptq_awq.layout import (
    GptqAwqParams,
    flip_nibbles,
    nibble_of,
    regroup,
)
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate, stack
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch
from weightpress.kernels.common.numerics import difference, narrow, widen


@triton.jit
def _field(
    stream_ptr: tl.tensor,
    stride: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    BITS: tl.constexpr,
    AWQ: tl.constexpr,
    LOWERED: tl.constexpr,
) -> tl.tensor:
    """Field i of the words that lie `stride` apart."""
    bit = (nibble_of(i) + (i & 24) if AWQ else i & 31) * BITS
    stream_ptr += ((i >> 5) * BITS + (bit >> 5)) * stride
    word, shift = tl.load(stream_ptr, mask).to(tl.uint32), (bit & 31).to(tl.uint32)
    if BITS == 3:
        rest = tl.load(stream_ptr + stride, mask & (shift > 29), 0).to(tl.uint32)
        field = (word >> shift | rest << 1 << 31 - shift) + LOWERED
    else:
        field = word + LOWERED * (0xFFFFFFFF // ((1 << BITS) - 1)) >> shift
    return field.to(tl.int32) & ((1 << BITS) - 1)


@triton.jit
def _units(
    codes: Matrix,
    top: tl.tensor,
    start: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    AWQ: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """[ROWS, units]."""
    words: tl.tuple = ()
    if AWQ:
        k, place = (start + 8 * tl.arange(0, 16))[:, None], (top >> 3) + tl.arange(0, ROWS // 8)
        place = tl.multiple_of(tl.max_contiguous(place, ROWS // 8), 1)[None, :]
        for j in tl.static_range(8):
            words += (
                tl.load(entry(codes, k + j, place), (k + j < K) & (place < codes.K)).to(tl.uint32),
            )
        rows = flip_nibbles(words)
        rows = (rows[0], rows[4], rows[1], rows[5], rows[2], rows[6], rows[3], rows[7])
        units = tl.trans(tl.reshape(stack(rows), 16, ROWS))
    else:
        k, n = (start + 32 * tl.arange(0, 4))[:, None], (top + tl.arange(0, ROWS))[None, :]
        for j in tl.static_range(BITS):
            inside = (k + 32 * j // BITS < K) & (n < codes.K)
            words += (tl.load(entry(codes, (k >> 5) * BITS + j, n), inside).to(tl.uint32),)
        runs = tl.permute(stack(regroup(words, 32, min(8 * BITS, 32))), 1, 0, 2)
        units = tl.reshape(runs, ROWS, runs.numel // ROWS)
    return units


@triton.jit
def decode_tiles(
    out: Matrix,
    codes: Matrix,
    zeros: Matrix,
    scales: Matrix,
    group_index_ptr: tl.tensor,
    N: tl.tensor,
    across: tl.tensor,
    AWQ: tl.constexpr,
    LOWERED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.ptr.dtype.element_ty
    UNIT: tl.constexpr = 4 if BITS == 8 else 8
    SLOT: tl.constexpr = 128 if GROUP % 128 == 0 else 32 if GROUP % 32 == 0 else 16
    down, step = locate(tl.program_id(0).to(INDEX), across)
    n, start = (down * ROWS + tl.arange(0, ROWS))[:, None], step * 128
    k = start + tl.arange(0, 128)
    if group_index_ptr is None or GROUP == 0:
        shuffled: tl.constexpr = False
    else:
        listed = tl.load(group_index_ptr + k, k < out.K, 0)
        shuffled = tl.max(tl.where(k < out.K, listed ^ k // GROUP, 0), 0) != 0

    if shuffled:  # `desc_act`: each weight finds its own scale
        for part in range(8):
            column = (start + part * 16 + tl.arange(0, 16))[None, :]
            mask = (n < N) & (column < out.K)
            owner = tl.load(group_index_ptr + column, column < out.K, 0).to(INDEX)
            code = _field(codes.ptr + n, codes.stride_n, column, mask, BITS, False, 0)
            offset = _field(entry(zeros, owner, 0), 1, n, mask, BITS, False, LOWERED)
            value = difference(code, offset) * widen(tl.load(entry(scales, owner, n), mask))
            tl.store(entry(out, n, column), narrow(value, DTYPE), mask)
    else:
        first = (start + SLOT * tl.arange(0, 128 // SLOT))[None, :]
        group, known = first // GROUP if GROUP > 0 else first * 0, (n < N) & (first < out.K)
        scale = widen(tl.load(entry(scales, group, n), known))[:, :, None]
        zero = _field(entry(zeros, group, 0), 1, n, known, BITS, AWQ, LOWERED)[:, :, None]
        units = _units(codes, down * ROWS, start, out.K, BITS, AWQ, ROWS).to(tl.int32)
        fields = units[:, :, None] >> BITS * tl.arange(0, UNIT)[None, None, :] & ((1 << BITS) - 1)
        w = difference(tl.reshape(fields, ROWS, 128 // SLOT, SLOT), zero) * scale
        inside = (n < N) & (k < out.K)[None, :]
        tl.store(entry(out, n, k[None, :]), narrow(tl.reshape(w, ROWS, 128), DTYPE), inside)


def _space() -> list[Config]:
    configs = combinations(ROWS=(32, 64, 128), num_warps=(2, 4, 8))
    return [c for c in configs if 4 <= c["ROWS"] // c["num_warps"] <= 16]


def decoder(scheme: GptqAwqParams, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    N, K = out.shape
    stored = [as_matrix(tensors[name]) for name in ("qweight", "qzeros", "scales")]

    def run(config: Config) -> torch.Tensor:
        launch(
            decode_tiles,
            cdiv(N, config["ROWS"]) * cdiv(K, 128),
            (as_matrix(out), *stored, tensors.get("g_idx"), N, cdiv(K, 128)),
            INDEX=index_type(N * K, [out]),
            **scheme.constants,
            **config,
        )
        return out

    rule = {"ROWS": 64, "num_warps": 4}
    return Job(scheme.problem("decode", out), out.device, rule, _space, run, [decode_tiles])
