"""Kernels of `csr`. Elements travel as integers, so every dtype is copied bit for bit.

Encoding reads the weight once. Each program takes a run of octets, across row ends, and *stages*
its nonzeros in a slot of its own: one word each, with the position in the run above 16 bits of
value. A second pass moves them to where the scanned counts say. It goes back to the weight only for
wider values, and for runs too full for their slots.

Decoding clears a stretch of the output and scatters into it while it is still in L2.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    backwards,
    count_from,
    entry,
    locate,
    run_of,
    tile,
    unstack,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import (
    Tensors,
    cdiv,
    index_type,
    integers,
    launch,
    power_of_two,
)
from weightpress.kernels.common.scan import starts_of
from weightpress.kernels.common.words import (
    add_byte,
    advance,
    held,
    pair_of,
    permute,
    smaller_halves,
    word,
)

_SLOT = 2  # staged words to an octet. With a third of them nonzero, 16-bit weights no longer shrink
_SPAN = 1 << 15  # columns that one program decodes: a multiple of every tile's width


@triton.jit
def _load_bits(pointers: tl.tensor, mask: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Each element's bits; of a 16-byte element, those of its two halves together."""
    bits = tl.load(pointers, mask, 0)
    if PARTS == 2:
        bits |= tl.load(pointers + 1, mask, 0)
    return bits


@triton.jit
def _pair(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The low 16 bits of each."""
    return pair_of(first.to(tl.int16), second.to(tl.int16))


@triton.jit
def _marks(four: tl.tuple, MAGNITUDE: tl.constexpr) -> tl.tensor:
    """A word with a byte for each of four elements: 1 unless it is zero."""
    if four[0].dtype.primitive_bitwidth == 16:
        SIZES: tl.constexpr = (MAGNITUDE & 0xFFFF) * 0x10001
        left = smaller_halves(_pair(four[0], four[1]) & SIZES, 0x10001)
        marks = permute(left, smaller_halves(_pair(four[2], four[3]) & SIZES, 0x10001), 0x6420)
    else:
        marks = word(four[0] & MAGNITUDE != 0)
        for i in tl.static_range(1, 4):
            marks |= word(four[i] & MAGNITUDE != 0) << 8 * i
    return marks


@triton.jit(do_not_specialize=["total"])
def stage_nonzeros(
    dense: Matrix,
    staged_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    offsets_ptr: tl.tensor,  # for now, counted from the start of the run in which the row begins
    total: tl.tensor,
    per_row: tl.tensor,
    MAGNITUDE: tl.constexpr,  # an element is zero if it has none of these bits
    SLOT: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    row, octet = locate(piece, per_row)
    start = (piece if dense.stride_n is None else octet) * 8
    pointers, inside = tile(dense, row, start, piece < total, 8)
    bits = _load_bits(pointers, inside, PARTS)
    elements = unstack(bits)
    low, high = _marks(elements[:4], MAGNITUDE), _marks(elements[4:], MAGNITUDE)
    # Multiplying sums bytes: each byte of these counts the octet's nonzeros before its element.
    earlier = low * 0x01010100, (low * 0x01010101 >> 24) * 0x01010101 + high * 0x01010100
    count = ((low + high) * 0x01010101 >> 24).to(tl.int32)
    before = tl.cumsum(count, 0) - count
    found = tl.sum(count, 0)
    tl.store(counts_ptr + tl.program_id(0), found)
    tl.store(offsets_ptr + row, before, (octet == 0) & (piece < total))

    if found <= SLOT:
        first_ptr = staged_ptr + tl.program_id(0).to(INDEX) * SLOT + before
        for j in tl.static_range(8):
            # Two elements share a word, and so do their positions.
            staged = word(tl.arange(0, OCTETS) * 8 + j // 2 * 2) * 0x10001 + 0x10000
            pair = _pair(elements[j // 2 * 2], elements[j // 2 * 2 + 1])
            staged = permute(pair, staged, 0x7632 if j % 2 else 0x5410)
            kept = (high if j >= 4 else low) & held(1 << j % 4 * 8) != 0
            tl.store(advance(first_ptr, add_byte(0, earlier[j // 4], j % 4), 4), staged, kept)


@triton.jit
def _source(
    dense: Matrix, first: tl.tensor, position: tl.tensor, per_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to these positions of the run that begins at octet `first`, and their columns."""
    row, octet = locate(first + (position >> 3), per_row)
    k = octet * 8 + (position & 7)
    return entry(dense, row, first * 8 + position if dense.stride_n is None else k), k


@triton.jit(do_not_specialize=["total", "N"])
def place_nonzeros(
    dense: Matrix,
    staged_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    values_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    N: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    MAGNITUDE: tl.constexpr,
    SLOT: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = values_ptr.dtype.element_ty
    program = backwards()
    first = program.to(INDEX) * OCTETS
    last = tl.minimum(first + OCTETS, total)
    start = tl.load(starts_ptr + program)
    found = (tl.load(starts_ptr + program + 1) - start).to(tl.int32)
    values_ptr += start * PARTS
    columns_ptr += start

    done = tl.zeros_like(found)
    if found <= SLOT:
        while done < found:
            i = count_from(done, OCTETS)
            staged = tl.load(staged_ptr + program.to(INDEX) * SLOT + i, i < found, 0)
            pointers, k = _source(dense, first, staged >> 16, per_row)
            tl.store(columns_ptr + i, k.to(tl.int32), i < found)
            if ELEMENT.primitive_bitwidth <= 16:
                tl.store(values_ptr + i, staged.to(ELEMENT), i < found)
            else:
                for part in tl.static_range(PARTS):
                    value = tl.load(pointers + part, i < found)
                    tl.store(values_ptr + i * PARTS + part, value, i < found)
            done += OCTETS
    else:
        for eighth in range(8):
            position = count_from(eighth * OCTETS, OCTETS)
            pointers, k = _source(dense, first, position, per_row)
            inside = first + (position >> 3) < last
            if dense.K is not None:
                inside &= k < dense.K
            bits = _load_bits(pointers, inside, PARTS)
            kept = (bits & MAGNITUDE) != 0
            i = done + tl.cumsum(kept.to(tl.int32), 0) - 1
            tl.store(columns_ptr + i, k.to(tl.int32), kept)
            for part in tl.static_range(PARTS):
                value = bits if PARTS == 1 else tl.load(pointers + part, kept)
                tl.store(values_ptr + i * PARTS + part, value, kept)
            done += tl.sum(kept.to(tl.int32), 0)

    # Finish the offsets of the rows that begin in this run.
    row = locate(first + (per_row - 1), per_row)[0]
    stop = locate(last + (per_row - 1), per_row)[0]
    while row < stop:
        rows = count_from(row, OCTETS)
        offset = tl.load(offsets_ptr + rows, rows < stop) + start.to(tl.int32)
        tl.store(offsets_ptr + rows, offset, rows < stop)
        row += OCTETS
    tl.store(offsets_ptr + N, start.to(tl.int32) + found, last == total)


@triton.jit
def _first_from(columns_ptr: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The first of a row's entries `low..high - 1` whose column is at least `k`, else `high`."""
    while low < high:
        middle = low + ((high - low) >> 1)
        earlier = tl.load(columns_ptr + middle) < k
        low = tl.where(earlier, middle + 1, low)
        high = tl.where(earlier, high, middle)
    return low


@triton.jit
def _clear(
    dense: Matrix,
    rows: tl.tensor,
    N: tl.tensor,
    block: tl.tensor,
    reach: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Zero blocks of WIDTH columns, from this one to column `reach`. Returns the next block."""
    while block * WIDTH <= reach:
        pointers, inside = tile(dense, rows, tl.zeros_like(rows) + block * WIDTH, rows < N, WIDTH)
        for part in tl.static_range(PARTS):
            tl.store(pointers + part, 0, inside)
        block += 1
    return block


@triton.jit(do_not_specialize=["N"])
def scatter_nonzeros(
    dense: Matrix,
    offsets_ptr: tl.tensor,
    values_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    N: tl.tensor,
    SPAN: tl.constexpr,  # if not 0, a program takes this many columns of one row
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = OCTETS * 8 // WIDTH
    LANES: tl.constexpr = WIDTH // 8  # entries of a row in one step
    top = tl.program_id(0).to(INDEX) * ROWS
    lane = tl.arange(0, OCTETS)
    block, right = tl.zeros_like(top), tl.cast(dense.K, INDEX)
    if ROWS == 1:
        if SPAN:
            top, span = locate(top, tl.cdiv(right, SPAN))
            block, right = span * (SPAN // WIDTH), tl.minimum(span * SPAN + SPAN, right)
        row, low, high = top, tl.load(offsets_ptr + top), tl.load(offsets_ptr + top + 1)
        if SPAN:
            low = _first_from(columns_ptr, low, high, block * WIDTH)
            high = _first_from(columns_ptr, low, high, right)
        longest = high - low
    else:
        row, lane = top + lane // LANES, lane % LANES
        low = tl.load(offsets_ptr + row, row < N, 0)
        high = tl.load(offsets_ptr + row + 1, row < N, 0)
        longest = tl.max(high - low, 0)

    rows = top + tl.arange(0, ROWS)
    done = tl.zeros_like(top)
    while done < longest:
        i = low + done + lane
        stored = done + lane < high - low
        k = tl.load(columns_ptr + i, stored, 0)
        parts: tl.tuple = ()
        for part in tl.static_range(PARTS):
            parts += (tl.load(values_ptr + i * PARTS + part, stored),)
        block = _clear(dense, rows, N, block, tl.max(k, 0), PARTS, WIDTH)
        tl.debug_barrier()  # another thread may have stored the zero that a value replaces
        for part in tl.static_range(PARTS):
            tl.store(entry(dense, row, k.to(INDEX)) + part, parts[part], stored)
        done += LANES
    _clear(dense, rows, N, block, right - 1, PARTS, WIDTH)


def _parts(dense: torch.Tensor) -> int:
    return 2 if dense.element_size() == 16 else 1


def encoder(
    weight: torch.Tensor, magnitude: int, check_count: Callable[[int], None]
) -> Job[Tensors]:
    """The job that gives every tensor but `row_indices`. `check_count` may refuse the total."""
    N, K = weight.shape
    per_row, dense = cdiv(K, 8), as_matrix(integers(weight))
    total = N * per_row
    geometry = {
        "dense": dense.flat() if K % 8 == 0 and dense.ptr.is_contiguous() else dense,
        "total": total,
        "per_row": per_row,
        "MAGNITUDE": magnitude,
        "PARTS": _parts(weight),
        "INDEX": index_type(8 * total, [dense.ptr]),
    }

    def run(config: Config) -> Tensors:
        programs, slot = cdiv(total, config["OCTETS"]), _SLOT * config["OCTETS"]
        staged = weight.new_empty(programs * slot, dtype=torch.int32)
        counts = weight.new_empty(programs, dtype=torch.int32)
        offsets = weight.new_empty(N + 1, dtype=torch.int32)
        shared = {**geometry, **config, "staged_ptr": staged, "offsets_ptr": offsets, "SLOT": slot}
        launch(stage_nonzeros, programs, (), counts_ptr=counts, **shared)
        starts = starts_of(counts)
        check_count(nonzeros := int(starts[-1]))
        values = weight.new_empty(nonzeros)
        columns = weight.new_empty(nonzeros, dtype=torch.int32)
        launch(
            place_nonzeros,
            programs,
            (),
            starts_ptr=starts,
            values_ptr=integers(values),
            columns_ptr=columns,
            N=N,
            **shared,
        )
        return {"values": values, "row_offsets": offsets, "column_indices": columns}

    problem, sources = Problem("csr.encode", weight.dtype, N, K), [stage_nonzeros, place_nonzeros]
    return Job(
        problem, weight.device, vector_default_config(geometry["dense"]), vector_space, run, sources
    )


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    N, K = out.shape
    dense, values = as_matrix(integers(out)), integers(tensors["values"])

    def run(config: Config) -> torch.Tensor:
        size = 8 * config["OCTETS"]
        width = min(max(power_of_two(K), 8), size)
        launch(
            scatter_nonzeros,
            cdiv(N, size // width) * cdiv(K, _SPAN),
            (dense, tensors["row_offsets"], values, tensors["column_indices"], N),
            SPAN=_SPAN if K > _SPAN else 0,
            WIDTH=width,
            PARTS=_parts(out),
            INDEX=index_type(max(N, K), [dense.ptr, values]),
            **config,
        )
        return out

    problem = Problem("csr.decode", out.dtype, N, K)
    return Job(
        problem, out.device, vector_default_config(dense), vector_space, run, [scatter_nonzeros]
    )
