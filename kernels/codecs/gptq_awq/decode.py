"""The decoder of `gptq` and `awq`, in one pass. A program takes a tile of ROWS rows by 128 columns.

It loads words along N, as they are stored, transposes them as packs, and unpacks along K. If
`g_idx` reorders the groups of the tile's columns (`desc_act`), a slower path gathers a code, a
scale and a zero point for each weight.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, combinations
from weightpress.bits import cdiv
from weightpress.kernels.codecs.gptq_awq import layout
from weightpress.kernels.codecs.gptq_awq.layout import GptqAwqParams
from weightpress.kernels.codecs.vectors import launch_tiles
from weightpress.kernels.common.addressing import Matrix, as_matrix, entry, locate, stack
from weightpress.kernels.common.numerics import difference, narrow, widen
from weightpress.specs import Tensors


@triton.jit
def _load_field(
    stream_ptr: tl.tensor,
    stride: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    BITS: tl.constexpr,
    AWQ: tl.constexpr,
    ZERO_BIAS: tl.constexpr,
) -> tl.tensor:
    """Field `i` of a bit stream whose words lie `stride` apart, plus ZERO_BIAS.

    The bias is added to all fields of a word at once, so it carries from one field to the next.
    Only 3-bit fields, which may span two words, wrap around separately.
    """
    bit = (layout.awq_nibble(i) + (i & 24) if AWQ else i & 31) * BITS
    stream_ptr += ((i >> 5) * BITS + (bit >> 5)) * stride
    word, shift = tl.load(stream_ptr, mask).to(tl.uint32), (bit & 31).to(tl.uint32)
    if BITS == 3:
        rest = tl.load(stream_ptr + stride, mask & (shift > 29), 0).to(tl.uint32)
        field = (word >> shift | rest << 1 << 31 - shift) + ZERO_BIAS
    else:
        field = word + ZERO_BIAS * (0xFFFFFFFF // ((1 << BITS) - 1)) >> shift
    return field.to(tl.int32) & ((1 << BITS) - 1)


@triton.jit
def _load_packs(
    codes: Matrix,
    n0: tl.tensor,
    start: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    AWQ: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """[ROWS, 128 / PACK_FACTOR]: the packs of the tile at row `n0` and column `start`."""
    words: tl.tuple = ()
    if AWQ:
        k, word_index = (start + 8 * tl.arange(0, 16))[:, None], (n0 >> 3) + tl.arange(0, ROWS // 8)
        word_index = tl.multiple_of(tl.max_contiguous(word_index, ROWS // 8), 1)[None, :]
        for j in tl.static_range(8):
            pointers = entry(codes, k + j, word_index)
            words += (tl.load(pointers, (k + j < K) & (word_index < codes.K)).to(tl.uint32),)
        rows = layout.transpose_nibbles(words)
        rows = (rows[0], rows[4], rows[1], rows[5], rows[2], rows[6], rows[3], rows[7])
        packs = tl.trans(tl.reshape(stack(rows), 16, ROWS))
    else:
        k, n = (start + 32 * tl.arange(0, 4))[:, None], (n0 + tl.arange(0, ROWS))[None, :]
        for j in tl.static_range(BITS):
            inside = (k + 32 * j // BITS < K) & (n < codes.K)
            words += (tl.load(entry(codes, (k >> 5) * BITS + j, n), inside).to(tl.uint32),)
        blocks = tl.permute(stack(layout.reslice_bits(words, 32, min(8 * BITS, 32))), 1, 0, 2)
        packs = tl.reshape(blocks, ROWS, blocks.numel // ROWS)
    return packs


@triton.jit
def decode_tiles(
    out: Matrix,
    codes: Matrix,
    zeros: Matrix,
    scales: Matrix,
    group_index_ptr: tl.tensor,
    N: tl.tensor,
    per_row: tl.tensor,
    AWQ: tl.constexpr,
    ZERO_BIAS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.ptr.dtype.element_ty
    PACK_FACTOR: tl.constexpr = 4 if BITS == 8 else 8
    # The columns that are known to share a scale. GROUP is 0 for per-row scales.
    SEGMENT: tl.constexpr = 128 if GROUP % 128 == 0 else 32 if GROUP % 32 == 0 else 16
    # Programs go down a band of BAND tiles first, because the codes are contiguous along N.
    band, place = locate(tl.program_id(0).to(INDEX), per_row * BAND)
    pid_k, pid_n = locate(place, tl.minimum(tl.cdiv(N, ROWS) - band * BAND, BAND))
    pid_n += band * BAND
    n, start = (pid_n * ROWS + tl.arange(0, ROWS))[:, None], pid_k * 128
    k = start + tl.arange(0, 128)
    if group_index_ptr is None or GROUP == 0:
        shuffled: tl.constexpr = False
    else:
        g_idx = tl.load(group_index_ptr + k, k < out.K, 0)
        shuffled = tl.max(tl.where(k < out.K, g_idx ^ k // GROUP, 0), 0) != 0

    if shuffled:  # 16 columns at a time
        for part in range(8):
            column = (start + part * 16 + tl.arange(0, 16))[None, :]
            mask = (n < N) & (column < out.K)
            column_group = tl.load(group_index_ptr + column, column < out.K, 0).to(INDEX)
            code = _load_field(codes.ptr + n, codes.stride_n, column, mask, BITS, False, 0)
            offset = _load_field(entry(zeros, column_group, 0), 1, n, mask, BITS, False, ZERO_BIAS)
            value = difference(code, offset) * widen(tl.load(entry(scales, column_group, n), mask))
            tl.store(entry(out, n, column), narrow(value, DTYPE), mask)
    else:
        first = (start + SEGMENT * tl.arange(0, 128 // SEGMENT))[None, :]
        group, valid = first // GROUP if GROUP > 0 else first * 0, (n < N) & (first < out.K)
        scale = widen(tl.load(entry(scales, group, n), valid))[:, :, None]
        zero = _load_field(entry(zeros, group, 0), 1, n, valid, BITS, AWQ, ZERO_BIAS)[:, :, None]
        packs = _load_packs(codes, pid_n * ROWS, start, out.K, BITS, AWQ, ROWS).to(tl.int32)
        fields = packs[:, :, None] >> BITS * tl.arange(0, PACK_FACTOR)[None, None, :]
        fields &= (1 << BITS) - 1
        w = difference(tl.reshape(fields, ROWS, 128 // SEGMENT, SEGMENT), zero) * scale
        inside = (n < N) & (k < out.K)[None, :]
        tl.store(entry(out, n, k[None, :]), narrow(tl.reshape(w, ROWS, 128), DTYPE), inside)


def _space() -> list[Config]:
    configs = combinations(ROWS=(32, 64, 128), BAND=(1, 4, 16), num_warps=(4, 8))
    return [c for c in configs if 4 <= c["ROWS"] // c["num_warps"] <= 16]


def decoder(params: GptqAwqParams, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    stored = [as_matrix(tensors[name]) for name in ("qweight", "qzeros", "scales")]
    args, per_row = (*stored, tensors.get("g_idx")), cdiv(out.shape[1], 128)

    def run(config: Config) -> torch.Tensor:
        launch_tiles(decode_tiles, out, args, per_row, **params.constants, **config)
        return out

    default = {"ROWS": 64, "BAND": 4, "num_warps": 4}
    return Job(params.problem("decode", out), out.device, default, _space, run, [decode_tiles])
