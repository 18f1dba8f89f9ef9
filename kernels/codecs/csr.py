"""The encoder and decoder of `csr`: the nonzeros, their columns, and the offset of each row.

Encoding usually reads the weight once. In `stage_nonzeros`, each program counts the nonzeros in
its block of vectors and writes them to a staging buffer of its own, one word each:

    bit   31                16 15                 0
          | index in the block | low bits of value |

A scan turns the counts into starts, and `place_nonzeros` copies the staged words there. It reads
the weight again only for values wider than 16 bits, and for blocks that overflow their buffer.

Decoding is one pass. Each program zeroes its rows a tile at a time, and scatters the values into a
tile while that is still in L2.

Elements move as integers, so every dtype is copied bit for bit. A 16-byte element is PARTS = 2 of
them.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs import vectors
from weightpress.kernels.codecs.vectors import as_matrices, launch_vectors, vector_job
from weightpress.kernels.common import addressing, words
from weightpress.kernels.common.addressing import Matrix, block_indices, count_from, entry, locate
from weightpress.kernels.common.launch import index_type, integers, launch, next_power_of_2
from weightpress.kernels.common.scan import exclusive_sum
from weightpress.kernels.common.words import add_byte, advance, permute, word
from weightpress.specs import Tensors

# Staging holds a density of 1/4. At 1/3, 16-bit weights would be no smaller in this format.
_STAGED_PER_VECTOR = 2
_SPAN = 1 << 15  # the most columns that one program decodes; every tile width divides it


@triton.jit
def _pair(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The low 16 bits of `first` and of `second` in one word."""
    return words.pack_pair(first.to(tl.int16), second.to(tl.int16))


@triton.jit
def _nonzero_flags(elements: tl.tuple, MAGNITUDE: tl.constexpr) -> tl.tensor:
    """A word with one byte for each of four elements: 1 for a nonzero, else 0."""
    if elements[0].dtype.primitive_bitwidth == 16:
        MAGNITUDES: tl.constexpr = (MAGNITUDE & 0xFFFF) * 0x10001
        left = words.min_u16x2(_pair(elements[0], elements[1]) & MAGNITUDES, 0x10001)
        right = words.min_u16x2(_pair(elements[2], elements[3]) & MAGNITUDES, 0x10001)
        flags = permute(left, right, 0x6420)
    else:
        flags = word(elements[0] & MAGNITUDE != 0)
        for i in tl.static_range(1, 4):
            flags |= word(elements[i] & MAGNITUDE != 0) << 8 * i
    return flags


@triton.jit(do_not_specialize=["total"])
def stage_nonzeros(
    dense: Matrix,
    staged_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    offsets_ptr: tl.tensor,  # receives each row's offset within the block where the row begins
    total: tl.tensor,
    per_row: tl.tensor,
    MAGNITUDE: tl.constexpr,  # an element is zero if it has none of these bits
    CAPACITY: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Count each block's nonzeros, and stage them if there are at most CAPACITY."""
    index = block_indices(tl.program_id(0), VECTORS, INDEX)
    row, vector = locate(index, per_row)
    start = (index if dense.stride_n is None else vector) * 8
    pointers, inside = addressing.tile(dense, row, start, index < total, 8)
    bits = vectors.load_bits(pointers, inside, PARTS)
    elements = addressing.unstack(bits)
    low, high = _nonzero_flags(elements[:4], MAGNITUDE), _nonzero_flags(elements[4:], MAGNITUDE)
    # A multiplication takes the exclusive prefix sum of the flags, one sum in each byte:
    #     flags                 d        c      b    a
    #     flags * 0x01010100    a+b+c    a+b    a    0
    earlier = low * 0x01010100, (low * 0x01010101 >> 24) * 0x01010101 + high * 0x01010100
    count = ((low + high) * 0x01010101 >> 24).to(tl.int32)
    before = tl.cumsum(count, 0) - count
    nonzeros = tl.sum(count, 0)
    tl.store(counts_ptr + tl.program_id(0), nonzeros)
    tl.store(offsets_ptr + row, before, (vector == 0) & (index < total))

    if nonzeros <= CAPACITY:
        first_ptr = staged_ptr + tl.program_id(0).to(INDEX) * CAPACITY + before
        for j in tl.static_range(8):
            # Elements j and j ^ 1 share one word, and their indices another. `permute` joins the
            # halves that belong to element j.
            staged = word(tl.arange(0, VECTORS) * 8 + j // 2 * 2) * 0x10001 + 0x10000
            pair = _pair(elements[j // 2 * 2], elements[j // 2 * 2 + 1])
            staged = permute(pair, staged, 0x7632 if j % 2 else 0x5410)
            kept = (high if j >= 4 else low) & words.opaque_constant(1 << j % 4 * 8) != 0
            tl.store(advance(first_ptr, add_byte(0, earlier[j // 4], j % 4), 4), staged, kept)


@triton.jit
def _locate_in_block(
    dense: Matrix, first: tl.tensor, position: tl.tensor, per_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and columns for positions in the block that begins at vector `first`."""
    row, vector = locate(first + (position >> 3), per_row)
    k = vector * 8 + (position & 7)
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
    CAPACITY: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Write the values, columns and row offsets. Blocks go backwards, to reuse what is in L2."""
    ELEMENT: tl.constexpr = values_ptr.dtype.element_ty
    program = addressing.reversed_program_id()
    first = program.to(INDEX) * VECTORS
    last = tl.minimum(first + VECTORS, total)
    start = tl.load(starts_ptr + program)
    nonzeros = (tl.load(starts_ptr + program + 1) - start).to(tl.int32)
    values_ptr += start * PARTS
    columns_ptr += start

    done = tl.zeros_like(nonzeros)
    if nonzeros <= CAPACITY:
        while done < nonzeros:
            i = count_from(done, VECTORS)
            staged = tl.load(staged_ptr + program.to(INDEX) * CAPACITY + i, i < nonzeros, 0)
            pointers, k = _locate_in_block(dense, first, staged >> 16, per_row)
            tl.store(columns_ptr + i, k.to(tl.int32), i < nonzeros)
            if ELEMENT.primitive_bitwidth <= 16:
                tl.store(values_ptr + i, staged.to(ELEMENT), i < nonzeros)
            else:
                for part in tl.static_range(PARTS):
                    value = tl.load(pointers + part, i < nonzeros)
                    tl.store(values_ptr + i * PARTS + part, value, i < nonzeros)
            done += VECTORS
    else:
        # Nothing was staged, so compact the block straight from the weight.
        for eighth in range(8):
            position = count_from(eighth * VECTORS, VECTORS)
            pointers, k = _locate_in_block(dense, first, position, per_row)
            inside = first + (position >> 3) < last
            if dense.K is not None:
                inside &= k < dense.K
            bits = vectors.load_bits(pointers, inside, PARTS)
            kept = (bits & MAGNITUDE) != 0
            i = done + tl.cumsum(kept.to(tl.int32), 0) - 1
            tl.store(columns_ptr + i, k.to(tl.int32), kept)
            for part in tl.static_range(PARTS):
                value = bits if PARTS == 1 else tl.load(pointers + part, kept)
                tl.store(values_ptr + i * PARTS + part, value, kept)
            done += tl.sum(kept.to(tl.int32), 0)

    # Add the block's start to the offsets of the rows that begin in this block.
    row = locate(first + (per_row - 1), per_row)[0]
    stop = locate(last + (per_row - 1), per_row)[0]
    while row < stop:
        rows = count_from(row, VECTORS)
        offset = tl.load(offsets_ptr + rows, rows < stop) + start.to(tl.int32)
        tl.store(offsets_ptr + rows, offset, rows < stop)
        row += VECTORS
    tl.store(offsets_ptr + N, start.to(tl.int32) + nonzeros, last == total)


@triton.jit
def _lower_bound(
    columns_ptr: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """Binary search: the first entry in `low..high - 1` with a column >= `k`, else `high`."""
    while low < high:
        middle = low + ((high - low) >> 1)
        earlier = tl.load(columns_ptr + middle) < k
        low = tl.where(earlier, middle + 1, low)
        high = tl.where(earlier, high, middle)
    return low


@triton.jit
def _zero_tiles(
    dense: Matrix,
    rows: tl.tensor,
    N: tl.tensor,
    next_tile: tl.tensor,
    last_k: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Zero tiles of WIDTH columns, from `next_tile` through column `last_k`. Return the next."""
    while next_tile * WIDTH <= last_k:
        start = tl.zeros_like(rows) + next_tile * WIDTH
        pointers, inside = addressing.tile(dense, rows, start, rows < N, WIDTH)
        for part in tl.static_range(PARTS):
            tl.store(pointers + part, 0, inside)
        next_tile += 1
    return next_tile


@triton.jit
def _load_entries(
    columns_ptr: tl.tensor,
    values_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    i: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """The column, then each part of the value, of the entries `i` of `count` from `first` on."""
    entries: tl.tuple = (tl.load(columns_ptr + first + i, i < count, 0),)
    for part in tl.static_range(PARTS):
        entries += (tl.load(values_ptr + (first + i) * PARTS + part, i < count),)
    return entries


@triton.jit(do_not_specialize=["N"])
def scatter_nonzeros(
    dense: Matrix,
    offsets_ptr: tl.tensor,
    values_ptr: tl.tensor,
    columns_ptr: tl.tensor,
    N: tl.tensor,
    SPAN: tl.constexpr,  # if not 0, a row is split into spans of this many columns
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Decode ROWS short rows, one long row, or one span of a very long row."""
    ROWS: tl.constexpr = VECTORS * 8 // WIDTH
    LANES: tl.constexpr = WIDTH // 8  # the nonzeros of each row that one iteration scatters
    n0 = tl.program_id(0).to(INDEX) * ROWS
    lane = tl.arange(0, VECTORS)
    next_tile, k_end = tl.zeros_like(n0), tl.cast(dense.K, INDEX)
    if ROWS == 1:
        if SPAN:
            n0, span = locate(n0, tl.cdiv(k_end, SPAN))
            next_tile, k_end = span * (SPAN // WIDTH), tl.minimum(span * SPAN + SPAN, k_end)
        row, low, high = n0, tl.load(offsets_ptr + n0), tl.load(offsets_ptr + n0 + 1)
        if SPAN:
            low = _lower_bound(columns_ptr, low, high, next_tile * WIDTH)
            high = _lower_bound(columns_ptr, low, high, k_end)
        longest = high - low
    else:
        row, lane = n0 + lane // LANES, lane % LANES
        low = tl.load(offsets_ptr + row, row < N, 0)
        high = tl.load(offsets_ptr + row + 1, row < N, 0)
        longest = tl.max(high - low, 0)

    rows = n0 + tl.arange(0, ROWS)
    done = tl.zeros_like(n0)
    ahead = _load_entries(columns_ptr, values_ptr, low, high - low, done + lane, PARTS)
    while done < longest:
        stored, k, parts = done + lane < high - low, ahead[0], ahead[1:]
        # The next entries are on their way while these are scattered.
        ahead = _load_entries(columns_ptr, values_ptr, low, high - low, done + lane + LANES, PARTS)
        next_tile = _zero_tiles(dense, rows, N, next_tile, tl.max(k, 0), PARTS, WIDTH)
        tl.debug_barrier()  # another thread may have stored the zero that a value replaces
        for part in tl.static_range(PARTS):
            tl.store(entry(dense, row, k.to(INDEX)) + part, parts[part], stored)
        done += LANES
    _zero_tiles(dense, rows, N, next_tile, k_end - 1, PARTS, WIDTH)


def encoder(
    weight: torch.Tensor, magnitude: int, check_count: Callable[[int], None]
) -> Job[Tensors]:
    """The job that returns every tensor but `row_indices`.

    An element is zero if it has no bit of `magnitude`. `check_count` gets the number of nonzeros
    before they are stored, and may raise.
    """
    (N, K), bits = weight.shape, integers(weight)
    (dense,) = as_matrices(8, bits)
    constants = {"MAGNITUDE": magnitude, "PARTS": vectors.integer_parts(weight)}

    def run(config: Config) -> Tensors:
        programs = cdiv(N * cdiv(K, 8), config["VECTORS"])
        capacity = _STAGED_PER_VECTOR * config["VECTORS"]
        staged = weight.new_empty(programs * capacity, dtype=torch.int32)
        counts = weight.new_empty(programs, dtype=torch.int32)
        offsets = weight.new_empty(N + 1, dtype=torch.int32)
        options = {"CAPACITY": capacity, **constants, **config}
        launch_vectors(stage_nonzeros, bits, (dense, staged, counts, offsets), **options)
        starts = exclusive_sum(counts)
        check_count(nonzeros := int(starts[-1]))
        values = weight.new_empty(nonzeros)
        columns = weight.new_empty(nonzeros, dtype=torch.int32)
        args = (dense, staged, starts, offsets, integers(values), columns, N)
        launch_vectors(place_nonzeros, bits, args, **options)
        return {"values": values, "row_offsets": offsets, "column_indices": columns}

    problem = Problem("csr.encode", weight.dtype, N, K)
    return vector_job(problem, dense, run, stage_nonzeros, place_nonzeros)


def decoder(tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    N, K = out.shape
    dense, values = addressing.as_matrix(integers(out)), integers(tensors["values"])
    args = (dense, tensors["row_offsets"], values, tensors["column_indices"], N)
    constants = {"SPAN": _SPAN if K > _SPAN else 0, "PARTS": vectors.integer_parts(out)}
    index = index_type(max(N, K), [dense.ptr, values])

    def run(config: Config) -> torch.Tensor:
        size = 8 * config["VECTORS"]
        width = min(max(next_power_of_2(K), 8), size)
        programs = cdiv(N, size // width) * cdiv(K, _SPAN)
        launch(scatter_nonzeros, programs, args, WIDTH=width, INDEX=index, **constants, **config)
        return out

    return vector_job(
        Problem("csr.decode", out.dtype, N, K), dense, run, scatter_nonzeros, per_thread=2
    )
