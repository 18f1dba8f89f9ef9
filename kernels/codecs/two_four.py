"""Keeps two weights of each four, and spreads them again. A thread holds an octet: two fours.

Each of a four's columns is a *word*. Those of 16-bit floats hold both fours, one in each half, so
that an instruction serves both. Flags are integers, because predicates would keep the ALU too busy.
"""

import triton
import triton.language as tl

from weightpress.kernels.common.words import smaller_halves

_SIZES = tl.constexpr(0x7FFF7FFF)  # the magnitudes in a word of two


@triton.jit
def _not(x: tl.tensor) -> tl.tensor:
    """`~x`, which Triton 3.8's interpreter cannot take of an unsigned integer."""
    return x ^ 0xFFFFFFFF if x.dtype == tl.uint32 else ~x


@triton.jit
def _words(bits: tl.tensor, PAIRED: tl.constexpr) -> tl.tuple:
    """[octets] each if PAIRED, or else [octets, 2]."""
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
def _by_four(words: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    if PAIRED:
        words = tl.join(words, words >> 16).to(tl.int16)
    return words


@triton.jit
def _take(
    w: tl.tuple, a: tl.tensor, b: tl.tensor, d: tl.tensor, PAIRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Kept weights [octets, 2, 2] and masks [octets, 2], from flags for columns 0, 1 and 3."""
    marks = (0x80008 if PAIRED else 8) + 4 * d - 3 * a - 2 * b  # column 2 makes them two
    if PAIRED:
        a, b, d = a * 0xFFFF, b * 0xFFFF, d * 0xFFFF
        first = w[0] & a | (w[1] & b | w[2] & _not(b)) & _not(a)
        last = w[3] & d | (w[1] & a & b | w[2] & _not(a & b)) & _not(d)
    else:
        first = tl.where(a != 0, w[0], tl.where(b != 0, w[1], w[2]))
        last = tl.where(d != 0, w[3], tl.where(a & b != 0, w[1], w[2]))
    return tl.join(_by_four(first, PAIRED), _by_four(last, PAIRED)), _by_four(marks, PAIRED)


@triton.jit
def _nonzero(word: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    return smaller_halves(word & _SIZES, 0x10001) if PAIRED else tl.minimum(word & 0x7FFFFFFF, 1)


@triton.jit
def keep_nonzeros(w: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A float tile's kept weights and masks; and for each octet, bit 2 or 18 if it loses one."""
    PAIRED: tl.constexpr = w.dtype.primitive_bitwidth == 16
    words = _words(w.to(tl.int16 if PAIRED else tl.int32, bitcast=True), PAIRED)
    a, b = _nonzero(words[0], PAIRED), _nonzero(words[1], PAIRED)
    c, d = _nonzero(words[2], PAIRED), _nonzero(words[3], PAIRED)
    ONE: tl.constexpr = 0x10001 if PAIRED else 1
    lossy = a + b + c + d + ONE
    kept, marks = _take(words, a, b | _not(a + c + d >> 1) & ONE, d, PAIRED)
    if not PAIRED:
        lossy = tl.split(lossy)[0] | tl.split(lossy)[1]
    kept = tl.reshape(kept, w.shape[0], w.shape[1] // 2).to(w.dtype, bitcast=True)
    return kept, marks, lossy.to(tl.uint32)


@triton.jit
def _key(x: tl.tensor, NAN: tl.constexpr, ZERO: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    """An unsigned integer that ranks as the magnitude does; see `formats.sparse24.Ranking`."""
    if PAIRED:
        key = smaller_halves(x & _SIZES, NAN * 0x10001)
    else:
        WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
        wide = x.to(tl.int64 if WIDTH == 64 else tl.int32)
        key = tl.minimum(wide & ((1 << (WIDTH - 1)) - 1), NAN) if NAN else tl.abs(wide)
        if ZERO:
            key = tl.where(wide == -128, 0, key + 1)
        key = key.to(tl.uint64 if WIDTH == 64 else tl.uint32)
    return key


@triton.jit
def _ordered(a: tl.tensor, b: tl.tensor, PAIRED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if PAIRED:
        less = smaller_halves(a, b)
        more = a ^ b ^ less
    else:
        less, more = tl.minimum(a, b), tl.maximum(a, b)
    return less, more


@triton.jit
def _below(a: tl.tensor, b: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """`a < b`; if PAIRED, in the top bit of each half."""
    return b + _SIZES - a if PAIRED else a < b


@triton.jit
def _flag(condition: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    return condition >> 15 & 0x10001 if PAIRED else condition.to(tl.int32)


@triton.jit
def keep_largest(
    bits: tl.tensor, NAN: tl.constexpr, ZERO: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `_take`, for a tile of integers or floats' bits; and which octets lose a nonzero."""
    PAIRED: tl.constexpr = bits.dtype.primitive_bitwidth == 16 and NAN != 0
    w = _words(bits, PAIRED)
    a, b = _key(w[0], NAN, ZERO, PAIRED), _key(w[1], NAN, ZERO, PAIRED)
    c, d = _key(w[2], NAN, ZERO, PAIRED), _key(w[3], NAN, ZERO, PAIRED)
    left, right = _ordered(a, b, PAIRED), _ordered(c, d, PAIRED)
    stronger_loser = _ordered(left[0], right[0], PAIRED)[1]
    third, second = _ordered(stronger_loser, _ordered(left[1], right[1], PAIRED)[0], PAIRED)

    # Where second and third tie, this is the choice that torch.topk makes on a CPU.
    clear, a_leads = _below(third, second, PAIRED), _below(second, a, PAIRED)
    d_out = _below(d, second, PAIRED)
    b_tied = _below(second, b, PAIRED) | _below(c, second, PAIRED) | d_out
    a_in = a_leads | clear & _not(_below(a, second, PAIRED))
    b_in = clear & _not(_below(b, second, PAIRED)) | _not(clear) & b_tied
    d_in = _not(d_out) & (clear | _not(a_leads))
    kept, marks = _take(w, _flag(a_in, PAIRED), _flag(b_in, PAIRED), _flag(d_in, PAIRED), PAIRED)
    return kept, marks, third != 0 if PAIRED else tl.max(third, 1) > ZERO


@triton.jit
def spread(first: tl.tensor, last: tl.tensor, zero: tl.tensor, masks: tl.tensor) -> tl.tensor:
    """[octets, 8], from the kept weights of each four and each octet's byte of the mask."""
    kept = masks.to(tl.int32)[:, None] >> 4 * tl.arange(0, 2)[None, :]
    w0 = tl.where(kept & 1 != 0, first, zero)
    w1 = tl.where(kept & 2 != 0, tl.where(kept & 1 != 0, last, first), zero)
    w2 = tl.where(kept & 4 != 0, tl.where(kept & 8 != 0, first, last), zero)
    w3 = tl.where(kept & 8 != 0, last, zero)
    return tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), masks.shape[0], 8)
