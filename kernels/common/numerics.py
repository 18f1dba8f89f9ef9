"""Conversions and arithmetic that are exact on every target.

Inline PTX belongs here and in `words`. Each use has a portable fallback, which serves AMD, older
NVIDIA cards and Triton's interpreter (whose own bf16 and fp8 casts are wrong).
"""

import triton
import triton.language as tl


@triton.constexpr_function
def has_ptx(major: int, minor: int) -> bool:
    """Whether the kernel is being compiled for an NVIDIA GPU of at least this capability."""
    if triton.knobs.runtime.interpret:
        return False
    return bool(tl.target_info.cuda_capability_geq(major, minor))


@triton.jit
def asm(
    CODE: tl.constexpr,
    CONSTRAINTS: tl.constexpr,
    operands: tl.tuple,
    DTYPE: tl.constexpr,
    PACK: tl.constexpr = 1,
    PURE: tl.constexpr = True,
) -> tl.tensor:
    """Inline PTX, by default for one element at a time and without side effects."""
    return tl.inline_asm_elementwise(CODE, CONSTRAINTS, operands, DTYPE.value, PURE, PACK)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Convert bf16, fp16 or fp32 to fp32."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round the fp32 result of arithmetic to DTYPE, ties to even.

    Every NaN comes out with all bits but the sign set, as NVIDIA's hardware makes it.
    """
    PAIRS: tl.constexpr = has_ptx(8, 0) and x.numel > 1
    if PAIRS and tl.bfloat16 == DTYPE:
        y = asm("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, PACK=2)
    elif PAIRS and tl.float16 == DTYPE:
        y = asm("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, PACK=2)
    elif has_ptx(8, 0) and tl.float32 == DTYPE:
        y = x
    else:
        BITS: tl.constexpr = tl.core.get_int_dtype(DTYPE.primitive_bitwidth, True)
        if tl.bfloat16 == DTYPE:
            wide = x.to(tl.uint32, bitcast=True)
            bits = ((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16).to(BITS)
        else:
            bits = x.to(DTYPE).to(BITS, bitcast=True)
        nan = tl.full((), (1 << (DTYPE.primitive_bitwidth - 1)) - 1, BITS)
        y = tl.where(x == x, bits, nan).to(DTYPE, bitcast=True)
    return y


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of DTYPE and keep it in fp32."""
    if has_ptx(8, 0) and tl.bfloat16 == DTYPE:
        # A bf16x2 whose low half is zero has the same bits as the fp32 of its high half.
        x = asm("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32)
    elif tl.float32 != DTYPE:
        x = widen(narrow(x, DTYPE))
    return x


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return asm("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32)


@triton.jit
def divide(w: tl.tensor, s: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`round_to(w / s, DTYPE)` for fp32 forms of DTYPE values, with 0 < s <= 2**126.

    One `s` may broadcast over many `w`, which then share its reciprocal (good to one ulp). A zero
    may lose its sign, and a subnormal bf16 quotient its last bit, though it is zero only if the
    true one is.
    """
    return round_to(quotient(w, s, DTYPE), DTYPE)


@triton.jit
def quotient(w: tl.tensor, s: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`w / s` in fp32, exact enough for `divide` to round it to DTYPE correctly."""
    if has_ptx(8, 0) and tl.bfloat16 == DTYPE:
        # A quotient of 8-bit significands lies 2**-17 or more from every bf16 tie, and this
        # product is off by under 2**-22. The boost keeps the reciprocal of a subnormal finite.
        boost = tl.where(s < 2.0**-64, 2.0**64, 1.0)
        q = (w * boost) * _reciprocal(s * boost)
    elif has_ptx(8, 0) and tl.float16 == DTYPE:
        # A quotient of 11-bit significands lies 2**-36 or more from every fp32 tie, and one
        # Newton step leaves an error near 2**-44.
        r = _reciprocal(s)
        q = w * r
        q = tl.fma(tl.fma(q, s * -1.0, w), r, q)
    else:
        q = tl.math.div_rn(w, s)
    return q


@triton.jit
def divide_exactly(w: tl.tensor, s: tl.tensor, MODERATE: tl.constexpr = False) -> tl.tensor:
    """`w / s` in fp32 for s > 0, correctly rounded if it lies between 2**-20 and 2**20 in size.

    One `s` may broadcast over many `w`. Given its correctly rounded reciprocal, one step of
    correction is enough (Brisebarre, Muller and Raina, 2004). The boost keeps that step normal; it
    is not needed if `s` is MODERATE: between 2**-64 and 2**64.
    """
    if has_ptx(8, 0):
        if not MODERATE:
            boost = tl.where(s < 2.0**-64, 2.0**64, tl.where(s > 2.0**64, 2.0**-64, 1.0))
            w, s = w * boost, s * boost
        r = tl.math.div_rn(1.0, s)
        q = w * r
        q = tl.fma(tl.fma(q, s * -1.0, w), r, q)
    else:
        q = tl.math.div_rn(w, s)
    return q


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Round fp32 below 2**22 in size to int32, ties to even.

    Beside 1.5 * 2**23 one ulp is 1, so an addition rounds, at an eighth of a conversion's cost.
    """
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def clamp_unsigned(x: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """Clamp int32 to 0..MOST. From sm_90 on, this and an addition before it are one instruction."""
    if has_ptx(9, 0):
        most = tl.full(x.shape, MOST, tl.int32)
        x = asm("min.relu.s32 $0, $1, $2;", "=r,r,r", [x, most], tl.int32)
    else:
        x = tl.maximum(tl.minimum(x, MOST), 0)
    return x


@triton.jit
def difference(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a - b` as fp32, for int32 values below 2**22 in size: `nearest_integer` in reverse."""
    minuend = (a + 0x4B400000).to(tl.float32, bitcast=True)
    return minuend - (b + 0x4B400000).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Convert fp32 to the bytes of float8_e4m3fn, saturating at 448, ties to even."""
    if has_ptx(8, 9):
        code = asm(
            """{
            .reg .b16 low, high;
            cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
            cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
            mov.b32 $0, {low, high};
            }""",
            "=r,r,r,r,r",
            [x],
            tl.uint8,
            PACK=4,
        )
    else:
        size = tl.minimum(tl.abs(x), 448.0)
        # Adding 2**20 times the binade leaves the four leading bits, rounded, at the bottom.
        binade = tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
        shifted = size + (binade + (20 << 23)).to(tl.float32, bitcast=True)
        magnitude = shifted.to(tl.int32, bitcast=True) + (binade >> 20) - (121 << 3)
        code = (magnitude | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return code


@triton.jit
def from_e4m3(code: tl.tensor) -> tl.tensor:
    """Convert the bytes of float8_e4m3fn to fp32."""
    if has_ptx(8, 9):
        x = asm(
            """{
            .reg .b16 low, high;
            mov.b32 {low, high}, $2;
            cvt.rn.f16x2.e4m3x2 $0, low;
            cvt.rn.f16x2.e4m3x2 $1, high;
            }""",
            "=r,=r,r",
            [code],
            tl.float16,
            PACK=4,
        ).to(tl.float32)
    else:
        # Sign extension fills the top exponent bit of an fp16 too, so the mask clears it.
        half = (code.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        x = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        x = tl.where(tl.abs(x) == 480.0, float("nan"), x)
    return x


@triton.jit
def from_e8m0(exponent: tl.tensor) -> tl.tensor:
    """Decode e8m0: 2**(exponent - 127) in fp32, where exponent 0 gives a subnormal."""
    return tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.maximum` of two integer tiles, leaving 16-bit elements packed in pairs."""
    if has_ptx(9, 0) and a.dtype == tl.int16:
        c = asm("max.s16x2 $0, $1, $2;", "=r,r,r", [a, b], a.dtype, PACK=2)
    elif has_ptx(9, 0) and a.dtype == tl.uint16:
        c = asm("max.u16x2 $0, $1, $2;", "=r,r,r", [a, b], a.dtype, PACK=2)
    else:
        c = tl.maximum(a, b)
    return c


@triton.jit
def popcount(x: tl.tensor) -> tl.tensor:
    """The number of set bits in each uint32, as int32."""
    if has_ptx(2, 0):
        count = asm("popc.b32 $0, $1;", "=r,r", [x], tl.int32)
    else:
        x -= (x >> 1) & 0x55555555
        x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
        count = ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
    return count
