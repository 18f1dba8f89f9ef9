"""What the scaled formats have in common, and the few functions in which they differ.

The arithmetic is compressed-tensors' eager path: every intermediate result is rounded to the
weight's dtype, and each of those roundings changes bytes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Problem
from weightpress.kernels.common.addressing import Matrix, as_matrix
from weightpress.kernels.common.constants import Constants
from weightpress.kernels.common.launch import Tensors
from weightpress.kernels.common.numerics import (
    clamp_unsigned,
    divide,
    maximum,
    nearest_integer,
    round_to,
    widen,
)


@dataclass(frozen=True, eq=False, repr=False)
class Codec(Constants):
    """A scaled format, as one constexpr argument made of numbers and jit functions."""

    BITS: int  # of a stored code
    SPAN: float  # a symmetric scale is the largest magnitude over this
    to_code: Any  # (weight over scale, plus zero point; BITS) -> field
    to_value: Any  # (field, zero point, BITS) -> fp32 multiple of the scale
    store_zero: Any = None  # (zeros, row, group, zero point, mask, BITS)
    load_zero: Any = None  # (zeros, row, group, mask, BITS) -> zero point


class ScaledParams(NamedTuple):
    """A codec, and which weights share a scale."""

    name: str
    codec: Codec
    rows: int | None  # None: all of them
    group: int | None  # None: whole rows
    symmetric: bool

    def span(self, K: int) -> int:
        """The weights of a row that share a scale."""
        return min(self.group or K, K)

    def unpadded(self, K: int) -> bool:
        """Whether the rows' codes follow each other in whole octets, as one long row."""
        return K % (8 if self.codec.BITS in (4, 8) else 32) == 0

    def problem(self, operation: str, dense: torch.Tensor) -> Problem:
        if self.rows == 1:
            variant = f"g{self.group}" if self.group else "row"
        else:
            variant = "block" if self.rows else "tensor"
        variant += "" if self.symmetric else ".asymmetric"
        return Problem(f"{self.name}.{operation}.{variant}", dense.dtype, *dense.shape)

    def arguments(self, tensors: Tensors) -> tuple[Matrix, Matrix, Matrix | None]:
        """Codes, scales and zero points for a kernel. One entry for all rows has stride 0."""

        def table(tensor: torch.Tensor) -> Matrix:
            return Matrix(tensor, None, *(tensor.stride() if self.rows else (0, 0)))

        codes = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
        if self.codec.BITS != 4:
            codes = codes.view(torch.int16 if self.codec.BITS in (2, 6) else torch.uint8)
        zeros = None if self.symmetric else table(tensors["weight_zero_point"])
        return as_matrix(codes), table(tensors["weight_scale"]), zeros


@triton.jit
def extremes(chunks: tl.tuple, SYMMETRIC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`max(0, -min)` and `max(0, max)` of each row of equal tiles; if SYMMETRIC, `max |w|` twice.

    The results are the bits of those floats, as int32. Bits order like magnitudes, and NaN and
    infinity order above every number, so neither can hide.
    """
    WIDTH: tl.constexpr = chunks[0].dtype.primitive_bitwidth
    SIGNED: tl.constexpr = tl.int16 if WIDTH == 16 else tl.int32
    UNSIGNED: tl.constexpr = tl.uint16 if WIDTH == 16 else tl.uint32
    MAGNITUDE: tl.constexpr = (1 << (WIDTH - 1)) - 1
    for i in tl.static_range(len(chunks)):
        signed = chunks[i].to(SIGNED, bitcast=True)
        unsigned = chunks[i].to(UNSIGNED, bitcast=True)
        if SYMMETRIC:
            signed &= MAGNITUDE
        if i == 0:
            high, low = signed, unsigned
        else:
            high, low = maximum(high, signed), maximum(low, unsigned)
    above = tl.max(high, 1).to(tl.int32)
    if SYMMETRIC:
        below = above
    else:
        above = tl.maximum(above, 0)
        below = (tl.maximum(tl.max(low, 1).to(tl.uint32), MAGNITUDE + 1) & MAGNITUDE).to(tl.int32)
    return below, above


@triton.jit
def from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float32 != DTYPE:
        bits = bits.to(tl.int16)
    return widen(bits.to(DTYPE, bitcast=True))


@triton.jit
def calibrate(
    below: tl.tensor,
    above: tl.tensor,
    CODEC: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the zero point, both in fp32, from the result of `extremes`."""
    extent = from_bits(above, DTYPE)
    if SYMMETRIC:
        scale = round_to(tl.math.div_rn(extent, CODEC.SPAN), DTYPE)
        zero = tl.zeros_like(scale)
    else:
        HALF: tl.constexpr = 1 << (CODEC.BITS - 1)
        depth = from_bits(below, DTYPE)
        extent = round_to(extent + depth, DTYPE)
        scale = round_to(tl.math.div_rn(extent, 2.0 * HALF - 1), DTYPE)
        zero = tl.minimum(round_to(divide(depth, scale, DTYPE) - HALF, DTYPE), HALF - 1)
        # Over a scale that underflowed, any depth is infinite, and none at all gives 0.
        zero = tl.where(scale == 0, tl.where(depth == 0, 0.0, HALF - 1.0), zero)
        zero = (zero + 12582912.0) - 12582912.0
    return tl.where(scale == 0, 2.0**-DTYPE.fp_mantissa_width, scale), zero


@triton.jit
def quantize(
    w: tl.tensor, scale: tl.tensor, zero: tl.tensor, CODEC: tl.constexpr, SYMMETRIC: tl.constexpr
) -> tl.tensor:
    """The fields that stand for `w`."""
    scaled = divide(widen(w), scale, w.dtype)
    if not SYMMETRIC:
        scaled = round_to(scaled + zero, w.dtype)
    return CODEC.to_code(scaled, CODEC.BITS)


@triton.jit
def offset_code(scaled: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The nearest signed BITS-bit integer, plus 2**(BITS - 1)."""
    return clamp_unsigned(nearest_integer(scaled) + (1 << (BITS - 1)), (1 << BITS) - 1)
