"""Corrects for the outliers of the storage `lossless`, which the main loop sees as placeholders.

`layouts/tensor_core/lossless.py` describes their list, and its bands and cells.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.numerics import narrow, widen
from weightpress.kernels.common.words import dot


@triton.jit
def _from_bf16_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    weight = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return weight if tl.bfloat16 == DTYPE else narrow(widen(weight), DTYPE)


@triton.jit
def add_outliers(
    acc: tl.tensor,
    outliers_ptr: tl.tensor,
    x_ptr: tl.tensor,  # [1, tokens]: the start of each row
    m_mask: tl.tensor,
    top: tl.tensor,  # the first row of `acc`
    N: tl.tensor,
    k_tiles: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ALIGNED: tl.constexpr,  # whether `top` is a multiple of ROWS, and not only of 16
) -> tl.tensor:
    """Correct the sum over K tiles `begin` to `end` for the outliers among its weights.

    The placeholder's product is subtracted before the outlier's is added, so that a sum with one
    nonzero term comes out exact.
    """
    X: tl.constexpr = x_ptr.dtype.element_ty
    ROWS: tl.constexpr = acc.shape[0]
    COUNT: tl.constexpr = 32 if acc.shape[1] <= 64 else 16
    for b in tl.static_range((ROWS + 127) // 128 + (not ALIGNED)):
        band_ptr = outliers_ptr + tl.minimum((top >> 7) + b, (N - 1) >> 7) * k_tiles
        i, stop = tl.load(band_ptr + begin), tl.load(band_ptr + end)
        if not ALIGNED:
            stop = tl.where(top % 128 + ROWS > 128 * b, stop, i)
        row = (top % 128 - 128 * b + tl.arange(0, ROWS))[:, None]
        while i < stop:
            valid = tl.arange(0, COUNT) < stop - i
            entry = tl.load(outliers_ptr + i + tl.arange(0, COUNT), valid, 0)
            x = tl.load(x_ptr + (entry >> 32)[:, None], m_mask & valid[:, None], 0)
            here = row == (entry.to(tl.int32) >> 24)[None, :]
            minus_placeholder = _from_bf16_bits(entry >> 8 & 0x7F00 | 0x8000, X)
            weight = _from_bf16_bits(entry, X)
            acc = dot(tl.where(here, minus_placeholder[None, :], tl.zeros((1, 1), X)), x, acc)
            acc = dot(tl.where(here, weight[None, :], tl.zeros((1, 1), X)), x, acc)
            i += COUNT
    return acc


@triton.jit
def insert_outliers(
    w: tl.tensor,
    outliers_ptr: tl.tensor,
    first: tl.tensor,  # the first and last cell that `w` overlaps, all in one band
    last: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    """Replace the placeholders in `w`, whose rows and columns are `n` and `k`."""
    i, stop = tl.load(outliers_ptr + first), tl.load(outliers_ptr + last + 1)
    while i < stop:
        entry = tl.load(outliers_ptr + i)
        here = (n % 128 == entry.to(tl.int32) >> 24) & (k == (entry >> 32).to(tl.int32))
        w = tl.where(here, _from_bf16_bits(entry, w.dtype), w)
        i += 1
    return w
