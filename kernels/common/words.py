"""Operations on uint32 words, and the dot with its helpers.

A word holds a *quad* of four bytes, or a *pair* of 16-bit floats (CUDA's `half2`). As in
`numerics`, each use of inline PTX has a portable fallback.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from weightpress.kernels.common.numerics import asm, from_e4m3, has_ptx, narrow, widen

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted_range(start: Any, stop: Any, step: Any, num_stages: int) -> range:
    return range(start.handle.data.item(), stop.handle.data.item(), step)


# `tl.range`, which Triton 3.6's interpreter cannot run to a runtime bound.
pipelined_range = _interpreted_range if _INTERPRETED else tl.range


def _inline(function: Callable[..., object]) -> Any:
    """`triton.jit`, except in the interpreter, where entering a jit function is slow."""
    return function if _INTERPRETED else triton.jit(function)


@_inline
def word(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.uint32)


@_inline
def permute(a: tl.tensor, b: tl.tensor, selector: tl.tensor, SIGNS: tl.constexpr = 0) -> tl.tensor:
    """PTX's `prmt`: nibble i of `selector` picks byte i of the result, 0-3 from a, 4-7 from b.

    A nibble with 8 added fills the byte with the sign of the byte that it picks. SIGNS must have
    0xFF in just those bytes, for the fallback's sake.
    """
    a, b, selector = word(a), word(b), word(selector)
    if has_ptx(2, 0):
        picked = asm("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.uint32)
    else:
        both = a.to(tl.uint64) | (b.to(tl.uint64) << 32)
        picked = word(both >> (selector << 3 & 56)) & 0xFF
        for i in tl.static_range(1, 4):
            picked |= (word(both >> (selector >> 4 * i - 3 & 56)) & 0xFF) << 8 * i
        if SIGNS != 0:
            picked = picked & (SIGNS ^ 0xFFFFFFFF) | (picked >> 7 & (SIGNS & 0x01010101)) * 0xFF
    return picked


@triton.jit
def and_xor(x: tl.tensor, MASK: tl.constexpr, FLIP: tl.constexpr) -> tl.tensor:
    """`x & MASK ^ FLIP`. With two literals, the compiler would spend two instructions."""
    if has_ptx(5, 0):
        x = asm(
            "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [x, word(MASK), word(FLIP)], tl.uint32
        )
    else:
        x = x & MASK ^ FLIP
    return x


@triton.jit
def select_bits(a: tl.tensor, b: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """The bits of `a` where MASK is set, and those of `b` elsewhere."""
    if has_ptx(5, 0):
        a = asm("lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", [a, b, word(MASK)], tl.uint32)
    else:
        a = (a ^ b) & MASK ^ b
    return a


@triton.jit
def add_byte(total: tl.tensor, quad: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """`total` plus byte BYTE of a word. As a `dp4a` it spares the ALU, the busiest pipe."""
    if has_ptx(6, 1):
        operands = [quad, opaque_constant(1 << 8 * BYTE), word(total)]
        total = asm("dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32)
    else:
        total += quad >> 8 * BYTE & 0xFF
    return total


@triton.jit
def high_half(x: tl.tensor) -> tl.tensor:
    """`x >> 16`, as a `dp2a`, which spares the ALU."""
    if has_ptx(6, 1):
        x = asm("dp2a.lo.u32.u32 $0, $1, $2, 0;", "=r,r,r", [x, opaque_constant(0x100)], tl.uint32)
    else:
        x >>= 16
    return x


@triton.jit
def advance(pointer: tl.tensor, count: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """`pointer` plus `count * BYTES` bytes, as one multiply-add in place of two shifts."""
    bytes_ptr = pointer.to(tl.pointer_type(tl.uint8))
    moved = bytes_ptr + word(count).to(tl.uint64) * opaque_constant(BYTES)
    return moved.to(tl.pointer_type(pointer.dtype.element_ty))


@triton.jit
def min_u16x2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The minimum of two words in each unsigned 16-bit half."""
    b = word(b)
    if has_ptx(9, 0):
        c = asm("min.u16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.uint32)
    else:
        c = tl.minimum(a & 0xFFFF, b & 0xFFFF) | tl.minimum(a, b) & 0xFFFF0000
    return c


@triton.jit
def opaque_constant(VALUE: tl.constexpr) -> tl.tensor:
    """A constant that ptxas cannot see, so keeps in a register and does not rematerialize."""
    value = word(VALUE)
    if has_ptx(2, 0):
        value = asm(
            """{
            .reg .b32 own, lower;
            mov.u32 own, %lanemask_eq;
            mov.u32 lower, %lanemask_lt;
            and.b32 own, own, lower;
            or.b32 $0, own, $1;
            }""",
            "=r,r",
            [value],
            tl.uint32,
        )
    return value


@triton.jit
def broadcast_half(pair: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """One half of a word, copied to both halves. As an operand of pair arithmetic it is free."""
    half = (pair >> 16 * HIGH).to(tl.uint16)
    if has_ptx(2, 0):
        pair = asm("mov.b32 $0, {$1, $1};", "=r,h", [half], tl.uint32)
    else:
        pair = word(half) * 0x10001
    return pair


@_inline
def split_pair(pair: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low, high = pair.to(tl.uint16), (pair >> 16).to(tl.uint16)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def pack_pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return word(low.to(tl.uint16, bitcast=True)) | (word(high.to(tl.uint16, bitcast=True)) << 16)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`a * b + c` on pairs. The product must be exact in fp32. The fallback rounds twice."""
    b, c = word(b), word(c)
    if has_ptx(8, 0) and tl.bfloat16 == DTYPE:
        d = asm("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32)
    elif has_ptx(6, 0) and tl.float16 == DTYPE:
        d = asm("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32)
    else:
        x, y, z = split_pair(a, DTYPE), split_pair(b, DTYPE), split_pair(c, DTYPE)
        low = narrow(widen(x[0]) * widen(y[0]) + widen(z[0]), DTYPE)
        d = pack_pair(low, narrow(widen(x[1]) * widen(y[1]) + widen(z[1]), DTYPE))
    return d


@triton.jit
def subtract_pairs(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`a - b`, for pairs that hold small integers."""
    return _fma(word(b), 0xBF80BF80 if tl.bfloat16 == DTYPE else 0xBC00BC00, a, DTYPE)


@triton.jit
def multiply_pairs(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _fma(a, b, 0x80008000, DTYPE)


@triton.jit
def scale_pairs(a: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """bf16 pairs of up to 5 significant bits, times the fp32 form of an fp16 scale.

    The scale is split into two bf16. The smaller product is exact, so there is one rounding.
    """
    bits = scale.to(tl.uint32, bitcast=True)
    rest = scale - (bits & 0xFFFF0000).to(tl.float32, bitcast=True)
    small = multiply_pairs(a, broadcast_half(rest.to(tl.uint32, bitcast=True), 1), tl.bfloat16)
    return _fma(a, broadcast_half(bits, 1), small, tl.bfloat16)


@triton.jit
def e4m3_pair(quad: tl.tensor, HIGH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert the low or the high two e4m3 bytes of a word to a pair."""
    if has_ptx(8, 9):
        two = (quad >> 16 * HIGH).to(tl.uint16)
        pair = asm("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [two], tl.uint32)
    else:
        small = (permute(quad, 0, 0xB3A2 if HIGH else 0x9180, 0xFF00FF00) << 7) & 0xBF80BF80
        pair = multiply_pairs(small, 0x5C005C00, tl.float16)  # 256
        # A NaN has become 480. Only that overflows when multiplied by 140, and infinity * 0 is NaN.
        pair = _fma(multiply_pairs(pair, 0x58605860, tl.float16), 0, pair, tl.float16)
    if tl.bfloat16 == DTYPE:
        low, high = split_pair(pair, tl.float16)
        low, high = widen(low).to(tl.uint32, bitcast=True), widen(high).to(tl.uint32, bitcast=True)
        pair = permute(low, high, 0x7632)
    return pair


@triton.jit
def bytes_of(quad: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The four bytes of a word, lowest first."""
    if has_ptx(2, 0):
        # Where the compiler sees how the word was made, it computes each byte apart and packs them.
        quad = asm("mov.b32 $0, $1;", "=r,r", [quad], tl.uint32)
    return quad.to(DTYPE), (quad >> 8).to(DTYPE), (quad >> 16).to(DTYPE), (quad >> 24).to(DTYPE)


@_inline
def _select(index: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """`TABLE[index % 16]` in fp32. Each bit of the index halves the candidates."""
    candidates: tl.tuple = ()
    for i in tl.static_range(16):
        candidates += (tl.full((), TABLE[i], tl.float32),)
    for bit in tl.static_range(4):
        odd = index & (1 << bit) != 0
        kept: tl.tuple = ()
        for i in tl.static_range(8 >> bit):
            kept += (tl.where(odd, candidates[2 * i + 1], candidates[2 * i]),)
        candidates = kept
    return candidates[0]


@triton.jit
def shuffle_lookup(index: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """`TABLE[index % 16]` in fp32. Each lane of a warp holds an entry, and a shuffle reads it."""
    if has_ptx(3, 0):
        lane = asm("mov.u32 $0, %laneid;", "=r", [], tl.uint32)
        operands = [_select(lane, TABLE), index]
        entry = asm("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", "=r,r,r", operands, tl.float32)
    else:
        entry = _select(index, TABLE)
    return entry


@triton.constexpr_function
def _pipelines_no_assembly() -> bool:
    """In a loop around sm_100's tensor cores, Triton's pipeliner refuses impure assembly."""
    return bool(has_ptx(10, 0) and not has_ptx(12, 0))


@triton.jit
def prefetch(pointers: tl.tensor, PIPELINED: tl.constexpr) -> None:
    """Ask for the 128-byte lines at `pointers` to be brought into L2."""
    if has_ptx(2, 0) and not (PIPELINED and _pipelines_no_assembly()):
        asm("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, PURE=False)


@triton.jit
def load_unpipelined(pointers: tl.tensor) -> tl.tensor:
    """Load 32 or 64 bits into a register. Triton would pipeline a gather through shared memory."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if has_ptx(8, 0) and not _pipelines_no_assembly() and DTYPE.primitive_bitwidth == 64:
        value = asm("ld.global.b64 $0, [$1];", "=l,l", [pointers], DTYPE, PURE=False)
    elif has_ptx(8, 0) and not _pipelines_no_assembly():
        value = asm("ld.global.b32 $0, [$1];", "=r,l", [pointers], DTYPE, PURE=False)
    else:
        value = tl.load(pointers)
    return value


@triton.constexpr_function
def _ptxas_overwrites_operands() -> bool:
    if not has_ptx(9, 0) or has_ptx(10, 0):
        return False
    from triton.backends.nvidia.compiler import get_ptxas

    return tuple(map(int, get_ptxas(90).version.split("."))) < (13, 3)


@triton.jit
def protect_operands() -> None:
    """Call this first in a pipelined loop around `dot`, or Hopper may give wrong products.

    A `wgmma` reads its left operand from registers while later instructions run. ptxas before 13.3
    lets the loop's next pass overwrite them (triton-lang/triton issue 9433), so the pass waits.
    Waiting here, and not after the dot, lets the tensor cores work while the next loads are issued.
    """
    if _ptxas_overwrites_operands():
        asm("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;", "=r", [], tl.int32, PURE=False)


@triton.jit
def load_operand(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load the right operand of `dot`. A cast after the load would take it through registers."""
    if pointers.dtype.element_ty == tl.uint8 and has_ptx(8, 9):
        tile = tl.load(pointers.to(tl.pointer_type(tl.float8e4nv)), mask, 0.0)
    else:
        tile = tl.load(pointers, mask, 0)
    return tile


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`, never through tf32. Unsigned bytes stand for e4m3."""
    if a.dtype == tl.uint8 and has_ptx(8, 9):
        total = tl.dot(a.to(tl.float8e4nv, bitcast=True), b, total)
    elif a.dtype == tl.uint8:
        total = tl.dot(from_e4m3(a).to(tl.float16), from_e4m3(b).to(tl.float16), total)
    elif a.dtype == tl.int8:
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif _INTERPRETED or a.dtype == tl.float32:
        total = tl.dot(widen(a), widen(b), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total
