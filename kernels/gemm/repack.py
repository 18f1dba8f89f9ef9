"""Kernels that repack stored codes into a compute layout. They run when a weight is loaded.

They give the same bytes as `interleave.py` and `bitmask.py` in `layouts/tensor_core/`.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from weightpress.bits import cdiv
from weightpress.kernels.common.addressing import locate
from weightpress.kernels.common.constants import Constants
from weightpress.kernels.common.launch import launch
from weightpress.kernels.common.numerics import popcount
from weightpress.kernels.common.scan import exclusive_sum
from weightpress.kernels.common.words import word
from weightpress.quant.weight import StoredCodes

_BLOCK = 1024
_ONES = tl.constexpr(0x11111111)


@dataclass(frozen=True, eq=False, repr=False)
class _Addressing(Constants):
    """`position` and `layout` of a `StoredCodes`, as one constexpr."""

    position: Any
    LAYOUT: str


_addressing = functools.cache(_Addressing)


@triton.jit(do_not_specialize=["N", "width", "pitch", "add", "k_tiles", "total", "low"])
def interleave_words(
    out_ptr: tl.tensor,
    data_ptr: tl.tensor,
    table_ptr: tl.tensor,  # from `interleave.table`: the source in its block of each field
    perm_ptr: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    add: tl.tensor,
    k_tiles: tl.tensor,
    total: tl.tensor,
    low: tl.tensor,  # the lowest bit of a stored field that `out` takes
    stride: tl.tensor,  # between the blocks of `out`
    FIELDS: tl.constexpr,  # an `_Addressing`
    STORED: tl.constexpr,  # the bits of a stored field
    BITS: tl.constexpr,  # the bits of a field in `out`
    WORDS: tl.constexpr,  # of a block
    BLOCK: tl.constexpr,
) -> None:
    """Gather the fields of BLOCK output words."""
    TILE_WIDTH: tl.constexpr = WORDS * 2 // BITS
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row_block, k_tile = locate((i // WORDS).to(tl.int32), k_tiles)
    LAYOUT: tl.constexpr = FIELDS.LAYOUT  # Triton 3.6 cannot pass a bare string on
    out = tl.zeros((BLOCK,), tl.uint32)
    for f in tl.static_range(32 // BITS):
        cell = tl.load(table_ptr + f * WORDS + i % WORDS)
        n = row_block.to(tl.int64) * 16 + cell // TILE_WIDTH
        k = k_tile.to(tl.int64) * TILE_WIDTH + cell % TILE_WIDTH
        if perm_ptr is not None:
            k = tl.load(perm_ptr + k).to(tl.int64)
        inside = (n < N) & (k < width)
        if FIELDS.position is None:
            bit = n * pitch + k * STORED
            beyond = bit + 8
        elif 8 % STORED == 0:
            bit = FIELDS.position(n, k, N, pitch, LAYOUT, STORED) * STORED
        else:  # a field may straddle two bytes, which need not be neighbours
            bit = FIELDS.position(n, k * STORED, N, pitch, LAYOUT, 1)
            beyond = FIELDS.position(n, k * STORED + STORED - 1, N, pitch, LAYOUT, 1)
        stored, shift = tl.load(data_ptr + (bit >> 3), inside).to(tl.int32), (bit & 7).to(tl.int32)
        if 8 % STORED != 0:
            rest = tl.load(data_ptr + (beyond >> 3), inside & (shift > 8 - STORED), 0)
            stored |= rest.to(tl.int32) << 8
        field = (stored >> shift & ((1 << STORED) - 1)) + add
        out |= word(tl.where(inside, field >> low & ((1 << BITS) - 1), 0)) << f * BITS
    tl.store(out_ptr + i // WORDS * stride + i % WORDS, out, i < total)


def interleave(
    source: StoredCodes,
    shape: tuple[int, int],
    table: torch.Tensor,
    perm: torch.Tensor | None,
    out: torch.Tensor,
    low: int,
) -> None:
    """Fill `out`, int32 [row blocks, K tiles, words], with the fields [N, width] of `source`.

    For a bit plane, `out` is a part of each block, and takes the fields' bits from `low` up.
    """
    args = (out, source.data, table, perm, *shape, source.pitch, source.add, out.shape[1])
    launch(
        interleave_words,
        cdiv(out.numel(), _BLOCK),
        (*args, out.numel(), low, out.stride(1)),
        FIELDS=_addressing(source.position, source.layout),
        STORED=source.bits,
        BITS=32 // len(table),
        WORDS=out.shape[2],
        BLOCK=_BLOCK,
        num_warps=8,
    )


@triton.jit
def _load_vectors(
    dense_ptr: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.tensor, K: tl.tensor, k_tiles: tl.tensor
) -> tl.tensor:
    """[mask words, 8]: vector j of the lanes that own the mask words `i`."""
    row_block, k_tile = locate(i // 64, k_tiles)
    e = tl.arange(0, 8)[None, :]
    n = (row_block * 16 + i % 64 // 4)[:, None]
    k = (k_tile * 128 + j * 32 + i % 4 * 2)[:, None] + e // 2 * 8 + e % 2
    return tl.load(dense_ptr + n.to(tl.int64) * K + k, (n < N) & (k < K), 0)


@triton.jit(do_not_specialize=["N", "K", "k_tiles", "total"])
def mark_weights(
    dense_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k_tiles: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Set a bit in each lane's mask for each of its nonzero weights."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tl.zeros((BLOCK,), tl.uint32)
    for j in tl.static_range(4):
        kept = word(_load_vectors(dense_ptr, i, j, N, K, k_tiles) != 0)
        mask |= tl.sum(kept << word(4 * tl.arange(0, 8) + j)[None, :], 1)
    tl.store(masks_ptr + i, mask, i < total)


@triton.jit(do_not_specialize=["runs"])
def pad_runs(
    marks_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    runs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Mark zeros as kept until no vector spans three chunks, and count the chunks of each run.

    A lane's padding depends on all the lanes before it, so the loop over lanes is serial.
    """
    run = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    j = word(tl.arange(0, 4))[None, :]
    used, previous = tl.zeros((BLOCK, 4), tl.int32), tl.zeros((BLOCK, 4), tl.uint32)
    for lane in range(33):
        marks = word(tl.load(marks_ptr + run * 32 + lane, run < tl.where(lane < 32, runs, 0), 0))
        bits = (marks[:, None] >> j) & _ONES
        count = popcount(bits)
        extra = tl.where(used % 4 + count > 8, 4 - used % 4, 0)
        for i in tl.static_range(3):
            free = previous ^ _ONES
            previous |= tl.where(extra > i, free ^ (free & (free - 1)), 0)
        mask = tl.sum(previous << j, 1)
        tl.store(masks_ptr + run * 32 + lane - 1, mask, run < tl.where(lane > 0, runs, 0))
        used += extra + count
        previous = bits
    chunks = (used + 3) // 4
    tl.store(offsets_ptr + run, tl.sum(word(tl.cumsum(chunks, 1) - chunks) << 8 * j, 1), run < runs)
    tl.store(chunks_ptr + run, tl.sum(chunks, 1), run < runs)


@triton.jit(do_not_specialize=["N", "K", "k_tiles", "total"])
def gather_weights(
    dense_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    bytes_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k_tiles: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy the marked weights to their chunks."""
    PLANES: tl.constexpr = dense_ptr.dtype.element_ty.primitive_bitwidth // 8
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = word(tl.load(masks_ptr + i, i < total, 0))
    start = tl.load(starts_ptr + i // 32, i < total)
    offsets = tl.load(offsets_ptr + i // 32, i < total)
    for j in range(4):
        kept = ((mask[:, None] >> word(4 * tl.arange(0, 8) + j)[None, :]) & 1).to(tl.int32)
        before = tl.cumsum(tl.reshape(kept, BLOCK // 32, 256), 1)
        before = tl.reshape(before, BLOCK, 8) - kept
        chunk = (start + ((offsets >> 8 * j) & 0xFF))[:, None] + before // 4
        weights = _load_vectors(dense_ptr, i, j, N, K, k_tiles).to(tl.int32)
        for plane in tl.static_range(PLANES):
            byte = (weights >> 8 * plane).to(tl.uint8)
            tl.store(bytes_ptr + (chunk * PLANES + plane) * 4 + before % 4, byte, kept != 0)


def compact(dense: torch.Tensor, k_tiles: int) -> tuple[torch.Tensor, ...]:
    """`bitmask.compact` with kernels, for a contiguous matrix of integers."""
    N, K = dense.shape
    runs = 2 * cdiv(N, 16) * k_tiles
    marks, masks = (dense.new_empty((runs, 32), dtype=torch.int32) for _ in range(2))
    offsets, chunks = (dense.new_empty(runs, dtype=torch.int32) for _ in range(2))
    sizes, programs = (N, K, k_tiles, masks.numel()), cdiv(masks.numel(), 256)
    launch(mark_weights, programs, (dense, marks, *sizes), BLOCK=256, num_warps=8)
    launch(pad_runs, cdiv(runs, 128), (marks, masks, offsets, chunks, runs), BLOCK=128, num_warps=4)
    starts = exclusive_sum(chunks)
    codes = dense.new_zeros((int(starts[-1]), dense.element_size()), dtype=torch.int32)
    if len(codes):
        args = (dense, masks, starts, offsets, codes.view(torch.uint8), *sizes)
        launch(gather_weights, programs, args, BLOCK=256, num_warps=8)
    return codes, masks, starts[:-1] | offsets.long() << 32
