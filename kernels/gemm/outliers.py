"""The outliers of the storage "lossless", which `layouts/tensor_core/lossless.py` describes."""

import triton
import triton.language as tl

from weightpress.kernels.common.numerics import narrow, widen
from weightpress.kernels.common.words import dot


@triton.jit
def _weight(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    weight = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return weight if tl.bfloat16 == DTYPE else narrow(widen(weight), DTYPE)


@triton.jit
def add_exceptions(
    total: tl.tensor,
    list_ptr: tl.tensor,
    x_ptr: tl.tensor,  # [1, tokens]: the start of each row
    wanted: tl.tensor,
    top: tl.tensor,  # the first row of `total`
    N: tl.tensor,
    steps: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ALIGNED: tl.constexpr,  # whether `top` is a multiple of its rows, or may be of 16 only
) -> tl.tensor:
    """Put right a sum over steps `begin` to `end`, in which exceptions counted as their base.

    That is taken away before the weight is added, so that a lone product comes out exact.
    """
    X: tl.constexpr = x_ptr.dtype.element_ty
    ROWS: tl.constexpr = total.shape[0]
    COUNT: tl.constexpr = 32 if total.shape[1] <= 64 else 16
    for b in tl.static_range((ROWS + 127) // 128 + (not ALIGNED)):
        band_ptr = list_ptr + tl.minimum((top >> 7) + b, (N - 1) >> 7) * steps
        i, stop = tl.load(band_ptr + begin), tl.load(band_ptr + end)
        if not ALIGNED:
            stop = tl.where(top % 128 + ROWS > 128 * b, stop, i)
        row = (top % 128 - 128 * b + tl.arange(0, ROWS))[:, None]
        while i < stop:
            listed = tl.arange(0, COUNT) < stop - i
            entry = tl.load(list_ptr + i + tl.arange(0, COUNT), listed, 0)
            x = tl.load(x_ptr + (entry >> 32)[:, None], wanted & listed[:, None], 0)
            here = row == (entry.to(tl.int32) >> 24)[None, :]
            base, weight = _weight(entry >> 8 & 0x7F00 | 0x8000, X), _weight(entry, X)
            total = dot(tl.where(here, base[None, :], tl.zeros((1, 1), X)), x, total)
            total = dot(tl.where(here, weight[None, :], tl.zeros((1, 1), X)), x, total)
            i += COUNT
    return total


@triton.jit
def put_exceptions(
    w: tl.tensor,
    list_ptr: tl.tensor,
    first: tl.tensor,  # the cells of the list, all in one band, that `w` lies in
    last: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    i, stop = tl.load(list_ptr + first), tl.load(list_ptr + last + 1)
    while i < stop:
        entry = tl.load(list_ptr + i)
        here = (n % 128 == entry.to(tl.int32) >> 24) & (k == (entry >> 32).to(tl.int32))
        w = tl.where(here, _weight(entry, w.dtype), w)
        i += 1
    return w
