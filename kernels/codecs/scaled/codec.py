"""The parameters and the arithmetic that the scaled formats share.

The arithmetic is that of compressed-tensors' eager path. Every intermediate result is rounded to
the weight's dtype, and leaving out any of those roundings would change the stored bytes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Problem
from weightpress.kernels.codecs.extremes import from_bits
from weightpress.kernels.codecs.subnormal_scales import raise_if_clipped
from weightpress.kernels.common import numerics
from weightpress.kernels.common.addressing import Matrix, as_matrix
from weightpress.kernels.common.constants import Constants
from weightpress.kernels.common.numerics import clamp_unsigned, nearest_integer, round_to, widen
from weightpress.specs import Tensors


@dataclass(frozen=True, eq=False, repr=False)
class Codec(Constants):
    """What differs between the scaled formats, as one constexpr of numbers and jit functions.

    A *field* is a code as it is stored: BITS unsigned bits.
    """

    BITS: int
    QMAX: float  # a symmetric scale is absmax / QMAX
    to_code: Any  # (w / scale + zero point, BITS) -> field
    to_value: Any  # (field, zero point, BITS) -> w / scale in fp32
    store_zero: Any = None  # (zeros, row, group, zero point, mask, BITS)
    load_zero: Any = None  # (zeros, row, group, mask, BITS) -> zero point


class ScaledParams(NamedTuple):
    """A codec and a granularity: each block of `rows` by `group` weights shares a scale."""

    name: str
    codec: Codec
    rows: int | None  # None: all rows
    group: int | None  # None: whole rows
    symmetric: bool

    def group_size(self, K: int) -> int:
        """How many consecutive weights of a row share a scale."""
        return min(self.group or K, K)

    def unpadded(self, K: int) -> bool:
        """Whether a row's codes fill whole vectors and words, so that rows can be joined."""
        return K % (8 if self.codec.BITS in (4, 8) else 32) == 0

    def problem(self, operation: str, dense: torch.Tensor) -> Problem:
        if self.rows == 1:
            variant = f"g{self.group}" if self.group else "row"
        else:
            variant = "block" if self.rows else "tensor"
        variant += "" if self.symmetric else ".asymmetric"
        return Problem(f"{self.name}.{operation}.{variant}", dense.dtype, *dense.shape)

    def arguments(
        self, dense: torch.Tensor, tensors: Tensors, flatten: bool = True
    ) -> tuple[Matrix, Matrix, Matrix, Matrix | None]:
        """The weight, the codes, the scales and the zero points as kernel arguments.

        With `flatten`, the weight and the codes each become one row where their layout allows.
        Per-tensor scales and zero points have strides of 0.
        """

        def qparams(tensor: torch.Tensor) -> Matrix:
            return Matrix(tensor, None, *(tensor.stride() if self.rows else (0, 0)))

        stored = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
        if self.codec.BITS != 4:
            stored = stored.view(torch.int16 if self.codec.BITS in (2, 6) else torch.uint8)
        weight, codes = as_matrix(dense), as_matrix(stored)
        if flatten and self.unpadded(dense.shape[1]) and dense.is_contiguous():
            weight, codes = weight.flat(), codes.flat()
        zeros = None if self.symmetric else qparams(tensors["weight_zero_point"])
        return weight, codes, qparams(tensors["weight_scale"]), zeros


@triton.jit
def choose_qparams(
    range_bits: tl.tuple, CODEC: tl.constexpr, SYMMETRIC: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the zero point, both in fp32, from the two results of `extremes`."""
    neg_bits, pos_bits = range_bits
    extent = from_bits(pos_bits, DTYPE)
    if SYMMETRIC:
        scale = round_to(tl.math.div_rn(extent, CODEC.QMAX), DTYPE)
        scale = raise_if_clipped(scale, extent, CODEC.QMAX, DTYPE)
        zero = tl.zeros_like(scale)
    else:
        HALF: tl.constexpr = 1 << (CODEC.BITS - 1)
        neg_max = from_bits(neg_bits, DTYPE)
        extent = round_to(extent + neg_max, DTYPE)
        scale = round_to(tl.math.div_rn(extent, 2.0 * HALF - 1), DTYPE)
        scale = raise_if_clipped(scale, extent, 2.0 * HALF - 1, DTYPE)
        zero = tl.minimum(round_to(numerics.divide(neg_max, scale, DTYPE) - HALF, DTYPE), HALF - 1)
        # If the scale underflowed, -min / scale is infinite and saturates, or NaN and gives 0.
        zero = tl.where(scale == 0, tl.where(neg_max == 0, 0.0, HALF - 1.0), zero)
        zero = (zero + 12582912.0) - 12582912.0  # round to an integer: at 1.5 * 2**23, one ulp is 1
    return tl.where(scale == 0, 2.0**-DTYPE.fp_mantissa_width, scale), zero


@triton.jit
def quantize(
    w: tl.tensor, scale: tl.tensor, zero: tl.tensor, CODEC: tl.constexpr, SYMMETRIC: tl.constexpr
) -> tl.tensor:
    """The fields that encode `w`."""
    scaled = numerics.divide(widen(w), scale, w.dtype)
    if not SYMMETRIC:
        scaled = round_to(scaled + zero, w.dtype)
    return CODEC.to_code(scaled, CODEC.BITS)


@triton.jit
def offset_code(scaled: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Round and clamp to a signed BITS-bit integer, and add 2**(BITS - 1) to make it unsigned."""
    return clamp_unsigned(nearest_integer(scaled) + (1 << (BITS - 1)), (1 << BITS) - 1)
