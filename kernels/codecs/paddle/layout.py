"""Paddle's layouts: where each code lies, and loads and stores of tiles of codes.

Layouts "sm75", "w4a8" and "w4afp8" zip two or four runs of a row, the *ways*, so that a *cell* of
one or two bytes holds a code from each. An octet of weights then lies in eight consecutive cells,
and a thread that holds an octet of every way packs them with no help from its neighbours.
"sm70" is the transpose, zipped along N, and "plain" is row-major.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Problem


@triton.constexpr_function
def ways(layout: str, bits: int) -> int:
    """The codes of one row in a cell."""
    return {"sm75": 16 // bits, "w4a8": 2, "w4afp8": 2}.get(layout, 1)


@triton.constexpr_function
def run_length(layout: str) -> int:
    """The consecutive columns of one way."""
    return {"w4a8": 16, "w4afp8": 32}.get(layout, 8)


class PaddleParams(NamedTuple):
    """A code is stored as `(code + bias) mod 2**bits`, and `group` of a row share a scale."""

    name: str
    layout: str
    bits: int
    bias: int
    group: int | None  # None: whole rows

    @property
    def ways(self) -> int:
        return int(ways(self.layout, self.bits))

    @property
    def constants(self) -> dict[str, str | int]:
        return {"LAYOUT": self.layout, "BITS": self.bits, "BIAS": self.bias}

    def cells(self, weight: torch.Tensor) -> torch.Tensor:
        """The stored codes as `load_codes` and `store_fields` take them."""
        return weight.view(torch.int16 if self.layout == "sm75" else torch.uint8)

    def problem(self, operation: str, dense: torch.Tensor) -> Problem:
        variant = f"g{self.group}" if self.group else "row"
        variant += ".transposed" if is_transposed(dense) else ""
        N, K = dense.shape
        return Problem(f"{self.name}.{operation}.{self.layout}.{variant}", dense.dtype, N, K)


def is_transposed(dense: torch.Tensor) -> bool:
    """Whether memory runs along N, as it does in Paddle's own [K, N] weights."""
    return dense.stride(0) == 1 and dense.stride(1) != 1


@triton.jit
def position(
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The place of code (n, k) in the flat buffer, in codes. An even place is a low nibble.

    `n` and `k` broadcast, and their type must hold N * K.
    """
    PER_HALF: tl.constexpr = 16 // BITS  # codes in 16 bits
    if LAYOUT == "plain":
        pos = n * K + k
    elif LAYOUT == "sm70":
        within = n & (2 * PER_HALF - 1)
        pos = k * N + (n - within) + (within >> 1) + PER_HALF * (n & 1)
    elif LAYOUT == "w4afp8":
        pos = n * K + (k & -64) + 2 * (k & 31) + 1 - ((k >> 5) & 1)
    else:
        WAYS: tl.constexpr = ways(LAYOUT, BITS)
        RUN: tl.constexpr = run_length(LAYOUT)
        line = (n & -PER_HALF) * K + (k & -64) * PER_HALF + (n & (PER_HALF - 1)) * 64
        pos = (
            line + (k & (64 - WAYS * RUN)) + WAYS * (k & (RUN - 1)) + (k & (WAYS * RUN - 1)) // RUN
        )
    return pos


@triton.jit
def signed(field: tl.tensor, BITS: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """The code that the lowest BITS of an int32 stand for."""
    HALF: tl.constexpr = 1 << (BITS - 1)
    return ((field + (HALF - BIAS)) & (2 * HALF - 1)) - HALF


@triton.jit
def way_column(
    j: tl.tensor, WAY: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The `j`-th of the columns that belong to one way."""
    WAYS: tl.constexpr = ways(LAYOUT, BITS)
    RUN: tl.constexpr = run_length(LAYOUT)
    if WAYS > 1:
        j = (j // RUN * WAYS + WAY) * RUN + j % RUN
    return j


@triton.jit
def _cell(
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[rows, columns]: the cells of zipped codes, and their shifts.

    `k` holds each octet's first column eight times, which lets the compiler see consecutive cells.
    """
    WAYS: tl.constexpr = ways(LAYOUT, BITS)
    pos = position(n[:, None], k[None, :], N, K, LAYOUT, BITS)
    first = (pos >> (3 + WAYS // 2)) * 8
    return first + (tl.arange(0, k.shape[0]) % 8)[None, :], (pos & (WAYS - 1)).to(tl.int32) * BITS


@triton.jit
def store_fields(
    cells_ptr: tl.tensor,
    fields: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Store the tile at (top, left), given for each way as int32 fields: the stored codes."""
    ROWS: tl.constexpr = fields[0].shape[0]
    WIDTH: tl.constexpr = fields[0].shape[1] * len(fields)
    cell = tl.zeros_like(fields[0])
    for way in tl.static_range(len(fields)):
        cell += fields[way] << BITS * (1 - way if LAYOUT == "w4afp8" else way)

    j = tl.arange(0, WIDTH // len(fields))
    k = left + (j if len(fields) == 1 else way_column(j // 8 * 8, 0, LAYOUT, BITS))
    if LAYOUT == "sm70":
        if BITS == 4:
            # Nibbles of different rows meet four columns at a time, a quarter of the work.
            shifts = 8 * tl.arange(0, 4)
            quad = tl.sum(tl.reshape(cell, ROWS, WIDTH // 4, 4) << shifts[None, None, :], 2)
            quad = tl.permute(tl.reshape(quad, ROWS // 8, 4, 2, WIDTH // 4), 3, 0, 2, 1)
            low, high = tl.split(tl.reshape(quad, WIDTH // 4, ROWS // 2, 2))
            cell = (low | (high << 4))[:, None, :] >> shifts[None, :, None]
        else:
            cell = tl.permute(tl.reshape(cell, ROWS // 4, 2, 2, WIDTH), 3, 0, 2, 1)
        cell = tl.reshape(cell, WIDTH, ROWS * BITS // 8).to(tl.uint8)
        byte, pitch = _bytes_of_rows(top, N, ROWS, BITS)
        mask = (k < K)[:, None] & (byte < pitch)[None, :]
        tl.store(cells_ptr + k[:, None] * pitch + byte[None, :], cell, mask)
    else:
        n = top + tl.arange(0, ROWS)
        if LAYOUT == "plain":
            place = position(n[:, None], k[None, :], N, K, LAYOUT, BITS)
        else:
            place = _cell(n, k, N, K, LAYOUT, BITS)[0]
        cell = cell.to(cells_ptr.dtype.element_ty)
        tl.store(cells_ptr + place, cell, (n < N)[:, None] & (k < K)[None, :])


@triton.jit
def _bytes_of_rows(
    top: tl.tensor, N: tl.tensor, ROWS: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In "sm70", which bytes of a column hold these rows, and how many bytes a column has."""
    return top // 16 * (2 * BITS) + tl.arange(0, ROWS * BITS // 8), N // 16 * (2 * BITS)


@triton.jit
def load_codes(
    cells_ptr: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    BIAS: tl.constexpr,
) -> tl.tensor:
    """[ROWS, WIDTH]: the int32 codes at (top, left), which are multiples of 16. Not for "plain"."""
    tl.static_assert(LAYOUT != "plain")
    k = left + tl.arange(0, WIDTH)
    if LAYOUT == "sm70":
        byte, pitch = _bytes_of_rows(top, N, ROWS, BITS)
        mask = (k < K)[:, None] & (byte < pitch)[None, :]
        field = tl.load(cells_ptr + k[:, None] * pitch + byte[None, :], mask)
        if BITS == 4:
            field = tl.join(field, field >> 4)
        field = tl.permute(tl.reshape(field, WIDTH, ROWS * BITS // 32, 2, 16 // BITS), 1, 3, 2, 0)
        field = tl.reshape(field, ROWS, WIDTH).to(tl.int32)
    else:
        n = top + tl.arange(0, ROWS)
        place, shift = _cell(n, k // 8 * 8, N, K, LAYOUT, BITS)
        cell = tl.load(cells_ptr + place, (n < N)[:, None] & (k < K)[None, :])
        field = cell.to(tl.int32) >> shift
    return signed(field, BITS, BIAS)
