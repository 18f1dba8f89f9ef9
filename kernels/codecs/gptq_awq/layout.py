"""The parameters of `gptq` and `awq`, and where they store the code of W[n, k].

With 4 bits, an int32 of `qweight` holds:

    nibble                   0    1    2    3    4    5    6    7
    gptq [K / 8, N]     k +  0    1    2    3    4    5    6    7     of one row n
    awq  [K, N / 8]     n +  0    2    4    6    1    3    5    7     of one column k

At any width, 32 codes of a `gptq` row fill BITS words, as a bit stream with the lowest bit first.

Both formats are transposed, so data has to move between threads. It moves as *packs*, never as
weights. A pack is a uint32 with PACK_FACTOR consecutive codes of one row: 8, or 4 of 8 bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Problem


class GptqAwqParams(NamedTuple):
    name: str
    bits: int
    group: int  # 0 for whole rows
    symmetric: bool
    lowered: bool  # whether zero points are stored minus 1, as in GPTQ's version 1

    def problem(self, operation: str, dense: torch.Tensor) -> Problem:
        variant = f"int{self.bits}." + (f"g{self.group}" if self.group else "row")
        return Problem(f"{self.name}.{operation}.{variant}", dense.dtype, *dense.shape)

    @property
    def constants(self) -> dict[str, Any]:
        kind = {"AWQ": self.name == "awq", "ZERO_BIAS": int(self.lowered)}
        return kind | {"BITS": self.bits, "GROUP": self.group}


@triton.jit
def awq_nibble(n: tl.tensor) -> tl.tensor:
    """The nibble that row `n` has in its `awq` word."""
    return (n >> 1 & 3) + (n & 1) * 4


@triton.jit
def position(
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    pitch: tl.tensor,  # the words in a row of qweight
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The index of code (n, k) in the flattened `qweight`, in fields of BITS bits."""
    if LAYOUT == "awq":
        field = (k * pitch + (n >> 3)) * 8 + awq_nibble(n)
    else:
        field = (k // (32 // BITS) * pitch + n) * (32 // BITS) + k % (32 // BITS)
    return field


@triton.jit
def reslice_bits(items: tl.tuple, OLD: tl.constexpr, NEW: tl.constexpr) -> tl.tuple:
    """Cut a bit stream, given as words of OLD bits each, into words of NEW bits each.

    The results may hold junk above their NEW bits.
    """
    sliced: tl.tuple = ()
    for i in tl.static_range(len(items) * OLD // NEW):
        word = items[i * NEW // OLD] >> i * NEW % OLD
        for j in tl.static_range(i * NEW // OLD + 1, ((i + 1) * NEW + OLD - 1) // OLD):
            word |= items[j] << j * OLD - i * NEW
        sliced += (word,)
    return sliced


@triton.jit
def transpose_nibbles(words: tl.tuple) -> tl.tuple:
    """Transpose an 8 x 8 matrix of nibbles, given as eight words.

    Three rounds swap the off-diagonal blocks, of 4 x 4, then 2 x 2, then single nibbles:

        A B        A C
        C D   ->   B D
    """
    for level in tl.static_range(3):
        swapped: tl.tuple = ()
        for i in tl.static_range(8):
            low = 0x0000FFFF if level == 0 else 0x00FF00FF if level == 1 else 0x0F0F0F0F
            mask, other = tl.cast(low, tl.uint32), words[i ^ 4 >> level]
            if i & 4 >> level:
                swapped += (other >> (16 >> level) & mask | words[i] & (mask ^ 0xFFFFFFFF),)
            else:
                swapped += (words[i] & mask | other << (16 >> level) & (mask ^ 0xFFFFFFFF),)
        words = swapped
    return words
