"""Paddle's layouts: where each code is stored, and loads and stores of tiles of codes.

Three layouts interleave two or four consecutive segments of a row, the *ways*. A word of one or
two bytes holds one code from each way:

    layout    bits    segment    word     columns in word j, lowest bits first
    sm75      8       8          int16    j, j + 8
    sm75      4       8          int16    j, j + 8, j + 16, j + 24
    w4a8      4       16         uint8    j, j + 16
    w4afp8    4       32         uint8    j + 32, j

A vector of 8 weights therefore lies in 8 consecutive words, and a thread that holds one vector of
every way packs them without data from other threads. "sm75" and "w4a8" also interleave 16 / bits
rows, 64 columns at a time.

"sm70" is the transpose, [K, N]. Each 32 bits hold their even rows first, then their odd rows.
"plain" is row-major. A *field* is a code as it is stored, with the bias added.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Problem


@triton.constexpr_function
def ways(layout: str, bits: int) -> int:
    """How many codes of one row share a word."""
    return {"sm75": 16 // bits, "w4a8": 2, "w4afp8": 2}.get(layout, 1)


@triton.constexpr_function
def segment_length(layout: str) -> int:
    """How many consecutive columns belong to one way."""
    return {"w4a8": 16, "w4afp8": 32}.get(layout, 8)


class PaddleParams(NamedTuple):
    """A code is stored as `(code + bias) mod 2**bits`, and `group` columns share a scale."""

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

    def words(self, weight: torch.Tensor) -> torch.Tensor:
        """The stored codes, viewed as the words that `load_codes` and `store_fields` address."""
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
    n: tl.tensor, k: tl.tensor, N: tl.tensor, K: tl.tensor, LAYOUT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The index of code (n, k) in the flat buffer, counted in codes, low nibbles first.

    `n` and `k` broadcast, and their type must hold N * K.
    """
    PER_INT16: tl.constexpr = 16 // BITS  # codes in 16 bits
    if LAYOUT == "plain":
        pos = n * K + k
    elif LAYOUT == "sm70":
        within = n & (2 * PER_INT16 - 1)
        pos = k * N + (n - within) + (within >> 1) + PER_INT16 * (n & 1)
    elif LAYOUT == "w4afp8":
        pos = n * K + (k & -64) + 2 * (k & 31) + 1 - ((k >> 5) & 1)
    else:
        WAYS: tl.constexpr = ways(LAYOUT, BITS)
        SEGMENT: tl.constexpr = segment_length(LAYOUT)
        line = (n & -PER_INT16) * K + (k & -64) * PER_INT16 + (n & (PER_INT16 - 1)) * 64
        pos = (
            line
            + (k & (64 - WAYS * SEGMENT))
            + WAYS * (k & (SEGMENT - 1))
            + (k & (WAYS * SEGMENT - 1)) // SEGMENT
        )
    return pos


@triton.jit
def signed(field: tl.tensor, BITS: tl.constexpr, BIAS: tl.constexpr) -> tl.tensor:
    """The signed code for the field in the lowest BITS of an int32."""
    HALF: tl.constexpr = 1 << (BITS - 1)
    return ((field + (HALF - BIAS)) & (2 * HALF - 1)) - HALF


@triton.jit
def way_column(
    j: tl.tensor, WAY: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The `j`-th column among those that belong to way WAY."""
    WAYS: tl.constexpr = ways(LAYOUT, BITS)
    SEGMENT: tl.constexpr = segment_length(LAYOUT)
    if WAYS > 1:
        j = (j // SEGMENT * WAYS + WAY) * SEGMENT + j % SEGMENT
    return j


@triton.jit
def _locate_words(
    n: tl.tensor, k: tl.tensor, N: tl.tensor, K: tl.tensor, LAYOUT: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[rows, columns]: the index of each interleaved code's word, and the code's shift in it.

    `k` repeats each vector's first column 8 times, which lets the compiler see consecutive words.
    """
    WAYS: tl.constexpr = ways(LAYOUT, BITS)
    pos = position(n[:, None], k[None, :], N, K, LAYOUT, BITS)
    first = (pos >> (3 + WAYS // 2)) * 8
    return first + (tl.arange(0, k.shape[0]) % 8)[None, :], (pos & (WAYS - 1)).to(tl.int32) * BITS


@triton.jit
def store_fields(
    packed_ptr: tl.tensor,
    fields: tl.tuple,
    n0: tl.tensor,
    k0: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Store the tile at row `n0` and column `k0`. `fields` has one int32 tile for each way."""
    ROWS: tl.constexpr = fields[0].shape[0]
    WIDTH: tl.constexpr = fields[0].shape[1] * len(fields)
    word = tl.zeros_like(fields[0])
    for way in tl.static_range(len(fields)):
        word += fields[way] << BITS * (1 - way if LAYOUT == "w4afp8" else way)

    j = tl.arange(0, WIDTH // len(fields))
    k = k0 + (j if len(fields) == 1 else way_column(j // 8 * 8, 0, LAYOUT, BITS))
    if LAYOUT == "sm70":
        if BITS == 4:
            # Put four columns in one int32 first, so that pairing rows is a quarter of the work.
            shifts = 8 * tl.arange(0, 4)
            quad = tl.sum(tl.reshape(word, ROWS, WIDTH // 4, 4) << shifts[None, None, :], 2)
            quad = tl.permute(tl.reshape(quad, ROWS // 8, 4, 2, WIDTH // 4), 3, 0, 2, 1)
            low, high = tl.split(tl.reshape(quad, WIDTH // 4, ROWS // 2, 2))
            word = (low | (high << 4))[:, None, :] >> shifts[None, :, None]
        else:
            word = tl.permute(tl.reshape(word, ROWS // 4, 2, 2, WIDTH), 3, 0, 2, 1)
        word = tl.reshape(word, WIDTH, ROWS * BITS // 8).to(tl.uint8)
        byte, pitch = _bytes_of_rows(n0, N, ROWS, BITS)
        mask = (k < K)[:, None] & (byte < pitch)[None, :]
        tl.store(packed_ptr + k[:, None] * pitch + byte[None, :], word, mask)
    else:
        n = n0 + tl.arange(0, ROWS)
        if LAYOUT == "plain":
            offset = position(n[:, None], k[None, :], N, K, LAYOUT, BITS)
        else:
            offset = _locate_words(n, k, N, K, LAYOUT, BITS)[0]
        word = word.to(packed_ptr.dtype.element_ty)
        tl.store(packed_ptr + offset, word, (n < N)[:, None] & (k < K)[None, :])


@triton.jit
def _bytes_of_rows(
    n0: tl.tensor, N: tl.tensor, ROWS: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For "sm70": which bytes of a column hold ROWS rows from `n0` on, and a column's bytes."""
    return n0 // 16 * (2 * BITS) + tl.arange(0, ROWS * BITS // 8), N // 16 * (2 * BITS)


@triton.jit
def load_codes(
    packed_ptr: tl.tensor,
    n0: tl.tensor,
    k0: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
    BIAS: tl.constexpr,
) -> tl.tensor:
    """[ROWS, WIDTH]: the int32 codes at (n0, k0), both multiples of 16. Not for "plain"."""
    tl.static_assert(LAYOUT != "plain")
    k = k0 + tl.arange(0, WIDTH)
    if LAYOUT == "sm70":
        byte, pitch = _bytes_of_rows(n0, N, ROWS, BITS)
        mask = (k < K)[:, None] & (byte < pitch)[None, :]
        field = tl.load(packed_ptr + k[:, None] * pitch + byte[None, :], mask)
        if BITS == 4:
            field = tl.join(field, field >> 4)
        field = tl.permute(tl.reshape(field, WIDTH, ROWS * BITS // 32, 2, 16 // BITS), 1, 3, 2, 0)
        field = tl.reshape(field, ROWS, WIDTH).to(tl.int32)
    else:
        n = n0 + tl.arange(0, ROWS)
        offset, shift = _locate_words(n, k // 8 * 8, N, K, LAYOUT, BITS)
        word = tl.load(packed_ptr + offset, (n < N)[:, None] & (k < K)[None, :])
        field = word.to(tl.int32) >> shift
    return signed(field, BITS, BIAS)
