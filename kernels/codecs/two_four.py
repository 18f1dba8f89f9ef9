"""Selects two weights from each 2:4 group, and expands them again, within one thread.

A vector is two groups. Kernels work on its four *columns*, each of which holds one weight of both
groups. For 16-bit floats (PAIRED), a column is one uint32, so each instruction serves both groups:

    vector       w0 w1 w2 w3 | w4 w5 w6 w7

    column       0     1     2     3
    high half    w4    w5    w6    w7
    low half     w0    w1    w2    w3

Otherwise a column has the shape [vectors, 2]. Flags are integers, 0 or 1 in each half, because
predicates would take more work on the ALU. A group's mask is a nibble, with bit i for column i.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.words import min_u16x2

_NO_SIGNS = tl.constexpr(0x7FFF7FFF)  # clears the signs of two 16-bit floats


@triton.jit
def _not(x: tl.tensor) -> tl.tensor:
    """`~x`, which Triton 3.8's interpreter cannot take of an unsigned integer."""
    return x ^ 0xFFFFFFFF if x.dtype == tl.uint32 else ~x


@triton.jit
def _columns(bits: tl.tensor, PAIRED: tl.constexpr) -> tl.tuple:
    """The four columns of a tile's vectors: each [vectors] if PAIRED, else [vectors, 2]."""
    even, odd = tl.split(tl.reshape(bits, bits.numel // 8, 2, 2, 2))
    columns = (tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1])
    words: tl.tuple = ()
    for i in tl.static_range(4):
        if PAIRED:
            low, high = tl.split(columns[i].to(tl.uint16, bitcast=True).to(tl.uint32))
            words += (low | high << 16,)
        else:
            words += (columns[i],)
    return words


@triton.jit
def _by_group(words: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """A column as [vectors, 2], with one element for each group."""
    if PAIRED:
        words = tl.join(words, words >> 16).to(tl.int16)
    return words


@triton.jit
def _select(
    w: tl.tuple, a: tl.tensor, b: tl.tensor, d: tl.tensor, PAIRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The kept weights [vectors, 2, 2] and the masks [vectors, 2].

    `a`, `b` and `d` flag whether columns 0, 1 and 3 of `w` are kept.
    """
    # The mask is a + 2 b + 4 c + 8 d, and exactly two flags are set, so c = 2 - a - b - d.
    masks = (0x80008 if PAIRED else 8) + 4 * d - 3 * a - 2 * b
    if PAIRED:
        a, b, d = a * 0xFFFF, b * 0xFFFF, d * 0xFFFF
        first = w[0] & a | (w[1] & b | w[2] & _not(b)) & _not(a)
        last = w[3] & d | (w[1] & a & b | w[2] & _not(a & b)) & _not(d)
    else:
        first = tl.where(a != 0, w[0], tl.where(b != 0, w[1], w[2]))
        last = tl.where(d != 0, w[3], tl.where(a & b != 0, w[1], w[2]))
    return tl.join(_by_group(first, PAIRED), _by_group(last, PAIRED)), _by_group(masks, PAIRED)


@triton.jit
def _nonzero(word: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """Flag the floats other than +0 and -0."""
    return min_u16x2(word & _NO_SIGNS, 0x10001) if PAIRED else tl.minimum(word & 0x7FFFFFFF, 1)


@triton.jit
def keep_nonzeros(w: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Compress a tile of floats that should be 2:4 already.

    Returns the kept weights [rows, width / 2], the masks [vectors, 2], and for each vector a word
    in which bit 2 or bit 18 is set if a group has more than two nonzeros.
    """
    PAIRED: tl.constexpr = w.dtype.primitive_bitwidth == 16
    words = _columns(w.to(tl.int16 if PAIRED else tl.int32, bitcast=True), PAIRED)
    a, b = _nonzero(words[0], PAIRED), _nonzero(words[1], PAIRED)
    c, d = _nonzero(words[2], PAIRED), _nonzero(words[3], PAIRED)
    ONE: tl.constexpr = 0x10001 if PAIRED else 1
    lossy = a + b + c + d + ONE
    # A group with fewer than two nonzeros is filled up with zeros from columns 1 and 2.
    kept, masks = _select(words, a, b | _not(a + c + d >> 1) & ONE, d, PAIRED)
    if not PAIRED:
        lossy = tl.split(lossy)[0] | tl.split(lossy)[1]
    kept = tl.reshape(kept, w.shape[0], w.shape[1] // 2).to(w.dtype, bitcast=True)
    return kept, masks, lossy.to(tl.uint32)


@triton.jit
def _key(x: tl.tensor, NAN: tl.constexpr, ZERO: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    """An unsigned integer that orders like the magnitude of `x`.

    NAN is the bits of the dtype's least NaN, so that all NaNs tie; it is 0 for integers. ZERO is 1
    for e4m3, whose -0.0 ranks below +0.0. `formats/sparse24.py` lists both for each dtype.
    """
    if PAIRED:
        key = min_u16x2(x & _NO_SIGNS, NAN * 0x10001)
    else:
        WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
        wide = x.to(tl.int64 if WIDTH == 64 else tl.int32)
        key = tl.minimum(wide & ((1 << (WIDTH - 1)) - 1), NAN) if NAN else tl.abs(wide)
        if ZERO:
            key = tl.where(wide == -128, 0, key + 1)
        key = key.to(tl.uint64 if WIDTH == 64 else tl.uint32)
    return key


@triton.jit
def _min_max(a: tl.tensor, b: tl.tensor, PAIRED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The minimum and the maximum of two keys."""
    if PAIRED:
        less = min_u16x2(a, b)
        more = a ^ b ^ less
    else:
        less, more = tl.minimum(a, b), tl.maximum(a, b)
    return less, more


@triton.jit
def _less(a: tl.tensor, b: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """`a < b`. If PAIRED, the result is the top bit of each half."""
    return b + _NO_SIGNS - a if PAIRED else a < b


@triton.jit
def _flag(condition: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """A result of `_less` as 0 or 1."""
    return condition >> 15 & 0x10001 if PAIRED else condition.to(tl.int32)


@triton.jit
def keep_largest(
    bits: tl.tensor, NAN: tl.constexpr, ZERO: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Prune a tile of integers, or of floats' bits, to the two largest magnitudes of each group.

    Returns the kept weights [vectors, 2, 2], the masks [vectors, 2], and whether each vector loses
    a nonzero.
    """
    PAIRED: tl.constexpr = bits.dtype.primitive_bitwidth == 16 and NAN != 0
    w = _columns(bits, PAIRED)
    a, b = _key(w[0], NAN, ZERO, PAIRED), _key(w[1], NAN, ZERO, PAIRED)
    c, d = _key(w[2], NAN, ZERO, PAIRED), _key(w[3], NAN, ZERO, PAIRED)
    # A sorting network finds the second and the third largest key.
    left, right = _min_max(a, b, PAIRED), _min_max(c, d, PAIRED)
    stronger_loser = _min_max(left[0], right[0], PAIRED)[1]
    third, second = _min_max(stronger_loser, _min_max(left[1], right[1], PAIRED)[0], PAIRED)

    # Keep the keys that reach `second`. If `third` ties with it, follow torch.topk on the CPU.
    no_tie, a_leads = _less(third, second, PAIRED), _less(second, a, PAIRED)
    d_out = _less(d, second, PAIRED)
    b_tied = _less(second, b, PAIRED) | _less(c, second, PAIRED) | d_out
    a_in = a_leads | no_tie & _not(_less(a, second, PAIRED))
    b_in = no_tie & _not(_less(b, second, PAIRED)) | _not(no_tie) & b_tied
    d_in = _not(d_out) & (no_tie | _not(a_leads))
    kept, masks = _select(w, _flag(a_in, PAIRED), _flag(b_in, PAIRED), _flag(d_in, PAIRED), PAIRED)
    return kept, masks, third != 0 if PAIRED else tl.max(third, 1) > ZERO


@triton.jit
def expand(first: tl.tensor, last: tl.tensor, zero: tl.tensor, masks: tl.tensor) -> tl.tensor:
    """[vectors, 8], from each group's two kept weights and each vector's mask byte."""
    kept = masks.to(tl.int32)[:, None] >> 4 * tl.arange(0, 2)[None, :]
    w0 = tl.where(kept & 1 != 0, first, zero)
    w1 = tl.where(kept & 2 != 0, tl.where(kept & 1 != 0, last, first), zero)
    w2 = tl.where(kept & 4 != 0, tl.where(kept & 8 != 0, first, last), zero)
    w3 = tl.where(kept & 8 != 0, last, zero)
    return tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), masks.shape[0], 8)
