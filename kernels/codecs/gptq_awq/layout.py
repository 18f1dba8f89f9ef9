"""What the encoder and the decoder of `gptq` and `awq` share.

A *run* is 32 weights of a row, which in `gptq` fill b words. A *unit* is as many of its codes as
one uint32 holds: eight, or of 8 bits four. Only units change threads, never weights.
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
    lowered: bool  # whether 1 is taken from the zero points

    def problem(self, operation: str, dense: torch.Tensor) -> Problem:
        variant = f"int{self.bits}." + (f"g{self.group}" if self.group else "row")
        return Problem(f"{self.name}.{operation}.{variant}", dense.dtype, *dense.shape)

    @property
    def constants(self) -> dict[str, Any]:
        kind = {"AWQ": self.name == "awq", "LOWERED": int(self.lowered)}
        return kind | {"BITS": self.bits, "GROUP": self.group}


@triton.jit
def nibble_of(n: tl.tensor) -> tl.tensor:
    """Which of its word's nibbles a row has in `awq`."""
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
    if LAYOUT == "awq":
        field = (k * pitch + (n >> 3)) * 8 + nibble_of(n)
    else:
        field = (k // (32 // BITS) * pitch + n) * (32 // BITS) + k % (32 // BITS)
    return field


@triton.jit
def regroup(items: tl.tuple, OLD: tl.constexpr, NEW: tl.constexpr) -> tl.tuple:
    """A stream of bits in pieces of OLD, cut into pieces of NEW, which may hold junk on top."""
    pieces: tl.tuple = ()
    for i in tl.static_range(len(items) * OLD // NEW):
        piece = items[i * NEW // OLD] >> i * NEW % OLD
        for j in tl.static_range(i * NEW // OLD + 1, ((i + 1) * NEW + OLD - 1) // OLD):
            piece |= items[j] << j * OLD - i * NEW
        pieces += (piece,)
    return pieces


@triton.jit
def flip_nibbles(words: tl.tuple) -> tl.tuple:
    """Transpose eight words of eight nibbles, by swapping ever smaller squares."""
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
