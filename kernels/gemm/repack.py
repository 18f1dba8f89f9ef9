"""Kernels that turn stored codes into a compute layout. They run once, when a weight is loaded."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.kernels.common.addressing import locate
from weightpress.kernels.common.constants import Constants
from weightpress.kernels.common.launch import cdiv, launch
from weightpress.kernels.common.numerics import popcount
from weightpress.kernels.common.scan import starts_of
from weightpress.kernels.common.words import word

_BLOCK = 1024
_ONES = tl.constexpr(0x11111111)


class StoredCodes(NamedTuple):
    """Stored fields of `bits`, each no wider than it is to become."""

    data: torch.Tensor  # uint8
    bits: int
    add: int  # makes a field two's complement
    pitch: int  # the bits of a row, or what `position` takes in their place
    position: Any = None  # (n, k, N, pitch, layout, bits) -> the number of field (n, k)
    layout: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class _Addressing(Constants):
    """The fields of these names in a `StoredCodes`."""

    position: Any
    LAYOUT: str


_addressing = functools.cache(_Addressing)


@triton.jit(do_not_specialize=["N", "width", "pitch", "add", "steps", "total"])
def weave_words(
    out_ptr: tl.tensor,
    data_ptr: tl.tensor,
    table_ptr: tl.tensor,  # [fields of a word, WORDS]: where each lies in a block [16, STEP]
    order_ptr: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    add: tl.tensor,
    steps: tl.tensor,
    total: tl.tensor,
    FIELDS: tl.constexpr,  # an `_Addressing`
    STORED: tl.constexpr,
    BITS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    STEP: tl.constexpr = WORDS * 2 // BITS
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    fragment, step = locate((i // WORDS).to(tl.int32), steps)
    LAYOUT: tl.constexpr = FIELDS.LAYOUT  # Triton 3.6 cannot pass a bare string on
    out = tl.zeros((BLOCK,), tl.uint32)
    for f in tl.static_range(32 // BITS):
        cell = tl.load(table_ptr + f * WORDS + i % WORDS)
        n, k = fragment.to(tl.int64) * 16 + cell // STEP, step.to(tl.int64) * STEP + cell % STEP
        if order_ptr is not None:
            k = tl.load(order_ptr + k).to(tl.int64)
        inside = (n < N) & (k < width)
        if FIELDS.position is None:
            bit = n * pitch + k * STORED
            beyond = bit + 8
        elif 8 % STORED == 0:
            bit = FIELDS.position(n, k, N, pitch, LAYOUT, STORED) * STORED
        else:  # its two bytes need not be neighbours
            bit = FIELDS.position(n, k * STORED, N, pitch, LAYOUT, 1)
            beyond = FIELDS.position(n, k * STORED + STORED - 1, N, pitch, LAYOUT, 1)
        stored, shift = tl.load(data_ptr + (bit >> 3), inside).to(tl.int32), (bit & 7).to(tl.int32)
        if 8 % STORED != 0:
            stored |= (
                tl.load(data_ptr + (beyond >> 3), inside & (shift > 8 - STORED), 0).to(tl.int32)
                << 8
            )
        field = (stored >> shift & ((1 << STORED) - 1)) + add
        out |= word(tl.where(inside, field & ((1 << BITS) - 1), 0)) << f * BITS
    tl.store(out_ptr + i, out, i < total)


def weave(
    source: StoredCodes,
    shape: tuple[int, int],
    table: torch.Tensor,
    order: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Fill `out`, int32 [fragments, steps, words], with the fields [N, width] of `source`."""
    args = (out, source.data, table, order, *shape, source.pitch, source.add, out.shape[1])
    launch(
        weave_words,
        cdiv(out.numel(), _BLOCK),
        (*args, out.numel()),
        FIELDS=_addressing(source.position, source.layout),
        STORED=source.bits,
        BITS=32 // len(table),
        WORDS=out.shape[2],
        BLOCK=_BLOCK,
        num_warps=8,
    )


@triton.jit
def _weights(
    dense_ptr: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.tensor, K: tl.tensor, steps: tl.tensor
) -> tl.tensor:
    """[masks, 8]: octet j of the lanes that own mask words `i`."""
    fragment, step = locate(i // 64, steps)
    e = tl.arange(0, 8)[None, :]
    n = (fragment * 16 + i % 64 // 4)[:, None]
    k = (step * 128 + j * 32 + i % 4 * 2)[:, None] + e // 2 * 8 + e % 2
    return tl.load(dense_ptr + n.to(tl.int64) * K + k, (n < N) & (k < K), 0)


@triton.jit(do_not_specialize=["N", "K", "steps", "total"])
def mark_weights(
    dense_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    steps: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tl.zeros((BLOCK,), tl.uint32)
    for j in tl.static_range(4):
        kept = word(_weights(dense_ptr, i, j, N, K, steps) != 0)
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
    """Mark zeros until no octet spans three chunks. That is serial along the lanes of a run."""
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


@triton.jit(do_not_specialize=["N", "K", "steps", "total"])
def gather_weights(
    dense_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    bytes_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    steps: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    PLANES: tl.constexpr = dense_ptr.dtype.element_ty.primitive_bitwidth // 8
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = word(tl.load(masks_ptr + i, i < total, 0))
    start, offsets = (
        tl.load(starts_ptr + i // 32, i < total),
        tl.load(offsets_ptr + i // 32, i < total),
    )
    for j in range(4):
        kept = ((mask[:, None] >> word(4 * tl.arange(0, 8) + j)[None, :]) & 1).to(tl.int32)
        before = tl.cumsum(tl.reshape(kept, BLOCK // 32, 256), 1)
        before = tl.reshape(before, BLOCK, 8) - kept
        chunk = (start + ((offsets >> 8 * j) & 0xFF))[:, None] + before // 4
        weights = _weights(dense_ptr, i, j, N, K, steps).to(tl.int32)
        for plane in tl.static_range(PLANES):
            byte = (weights >> 8 * plane).to(tl.uint8)
            tl.store(bytes_ptr + (chunk * PLANES + plane) * 4 + before % 4, byte, kept != 0)


def compact(dense: torch.Tensor, steps: int) -> tuple[torch.Tensor, ...]:
    """`layouts.compact.compact` for a contiguous matrix of integers."""
    N, K = dense.shape
    runs = 2 * cdiv(N, 16) * steps
    marks, masks = (dense.new_empty((runs, 32), dtype=torch.int32) for _ in range(2))
    offsets, chunks = (dense.new_empty(runs, dtype=torch.int32) for _ in range(2))
    sizes, programs = (N, K, steps, masks.numel()), cdiv(masks.numel(), 256)
    launch(mark_weights, programs, (dense, marks, *sizes), BLOCK=256, num_warps=8)
    launch(pad_runs, cdiv(runs, 128), (marks, masks, offsets, chunks, runs), BLOCK=128, num_warps=4)
    starts = starts_of(chunks)
    codes = dense.new_zeros((int(starts[-1]), dense.element_size()), dtype=torch.int32)
    if len(codes):
        args = (dense, masks, starts, offsets, codes.view(torch.uint8), *sizes)
        launch(gather_weights, programs, args, BLOCK=256, num_warps=8)
    return codes, masks, starts[:-1] | offsets.long() << 32
