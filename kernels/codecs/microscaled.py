"""The encoder and decoder of `mxfp4`, `mxfp8` and `nvfp4`.

    format    codes    GROUP    scale of a group
    mxfp4     e2m1     32       e8m0, a power of two
    mxfp8     e4m3     32       e8m0
    nvfp4     e2m1     16       e4m3, divided by one fp32 global scale

Kernels recognise `nvfp4` by GROUP == 16. Each program takes a block of vectors, which when encoding
consists of whole groups. Both directions take one pass, except that `nvfp4` first reads the weight
in `find_absmax` if no global scale is given.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.bits import cdiv
from weightpress.kernels.codecs import Allocator
from weightpress.kernels.codecs.extremes import absmax_bits, from_bits
from weightpress.kernels.codecs.subnormal_scales import raise_if_clipped
from weightpress.kernels.codecs.vectors import as_matrices, launch_vectors, locate_block, vector_job
from weightpress.kernels.common import addressing, numerics
from weightpress.kernels.common.addressing import Matrix, entry, locate, repeat, tile, unstack
from weightpress.kernels.common.launch import index_type, launch
from weightpress.kernels.common.numerics import (
    from_e4m3,
    from_e8m0,
    narrow,
    round_to,
    to_e4m3,
    widen,
)
from weightpress.kernels.common.words import bytes_of, opaque_constant
from weightpress.specs import Tensors


class MicroscaledParams(NamedTuple):
    """The width of a code, the size of a group, and the name of the tensor of codes."""

    name: str
    bits: int
    group: int
    codes_name: str

    def arguments(self, dense: torch.Tensor, tensors: Tensors) -> list[Matrix]:
        """The weight, the codes and the scales as kernel arguments."""
        codes, scales = (tensors[n].view(torch.uint8) for n in (self.codes_name, "weight_scale"))
        return as_matrices(self.group, dense, codes, scales)


@triton.jit
def _to_e2m1(y: tl.tensor, signed: tl.tensor) -> tl.tensor:
    """Round `y` to e2m1, with the signs of `signed`, and pack each vector's codes into a uint32.

        |y|      0   0.5   1   1.5   2   3   4   6
        code     0   1     2   3     4   5   6   7     = min(2 |y|, |y| + 2, |y| / 2 + 4, 7)

    Adding 2**23, where one ulp is 1, rounds each term and leaves it in the low bits of the float.
    The minimum is taken on those bits, because one instruction can compare three integers.
    """
    magnitude = tl.abs(y)
    small = tl.fma(magnitude, 2.0, 2.0**23).to(tl.uint32, bitcast=True)
    middle = (magnitude + (2.0**23 + 2)).to(tl.uint32, bitcast=True)
    large = tl.fma(magnitude, 0.5, 2.0**23 + 4).to(tl.uint32, bitcast=True)
    rounded = tl.minimum(tl.minimum(tl.minimum(small, 0x4B000007), middle), large)
    signed = (signed + 0.0).to(tl.uint32, bitcast=True)  # adding 0 clears -0.0
    VECTORS: tl.constexpr = y.numel // 8
    magnitudes = unstack(tl.reshape(rounded, VECTORS, 8))
    sign_words = unstack(tl.reshape(signed, VECTORS, 8))
    codes, signs = magnitudes[7], sign_words[7] >> 28
    for i in tl.static_range(6, -1, -1):
        codes, signs = codes * opaque_constant(16) + magnitudes[i], signs << 4 | sign_words[i] >> 28
    # The bits of 2**23 in the eight shifted terms add up to 0xFB000000, modulo 2**32.
    return codes - 0xFB000000 | signs & 0x88888888


@triton.constexpr_function
def _underflow(dtype: tl.dtype) -> float:
    """The factor that takes the smallest subnormal of `dtype` to the smallest of fp32."""
    return {"bf16": 2.0**-16, "fp16": 2.0**-125, "fp32": 1.0}[str(dtype)]


@triton.jit(do_not_specialize=["total"])
def find_absmax(
    weight: Matrix,
    absmax_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Merge the bits of each block's `max |w|` into `absmax_ptr`, which starts as 0."""
    index = addressing.block_indices(addressing.reversed_program_id(), VECTORS, INDEX)
    row, vector = locate(index, per_row)
    start = (index if weight.stride_n is None else vector) * 8
    pointers, mask = tile(weight, row, start, index < total, 8)
    absmax = tl.max(absmax_bits((tl.load(pointers, mask, 0.0),)), 0)
    tl.atomic_max(absmax_ptr, absmax, sem="relaxed")


@triton.jit
def _global_scale(absmax_ptr: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """448 * 6 / absmax, which maps absmax to the top of e4m3 times e2m1; 1 if that overflows."""
    absmax = from_bits(tl.load(absmax_ptr), DTYPE)
    scale = round_to(round_to(tl.math.div_rn(1.0, absmax), DTYPE) * 2688.0, DTYPE)
    if tl.float16 == DTYPE:  # which overflows for weights as large as 0.04, so those get fp32
        scale = tl.where(scale < float("inf"), scale, tl.math.div_rn(2688.0, absmax))
    return tl.where(scale < float("inf"), scale, 1.0)


@triton.jit(do_not_specialize=["total"])
def encode_groups(
    weight: Matrix,
    codes: Matrix,
    scales_ptr: tl.tensor,
    global_ptr: tl.tensor,
    absmax_ptr: tl.tensor,  # None if the global scale is given
    total: tl.tensor,
    per_row: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    index, inside, row, group = locate_block(weight, total, per_row, INDEX, VECTORS * 8 // GROUP)
    start = group * GROUP
    pointers, mask = tile(weight, row, start, inside, GROUP)
    w = tl.load(pointers, mask, 0.0)
    absmax = from_bits(absmax_bits((w,)), DTYPE)

    if GROUP == 16:
        if absmax_ptr is None:
            global_scale = tl.load(global_ptr)
        else:
            global_scale = _global_scale(absmax_ptr, DTYPE)
            tl.store(global_ptr, global_scale, tl.program_id(0) == 0)
        wanted = round_to(tl.math.div_rn(absmax, 6.0), DTYPE)
        wanted = raise_if_clipped(wanted, absmax, 6.0, DTYPE) * global_scale
        # Rounding down to 0 or to the least e4m3, 2**-9, would wipe or clip a group: favour up.
        stored = to_e4m3(tl.where(wanted < 2.0**-8, wanted + 2.0**-11, wanted))
        stored = tl.where(stored == 0, 0x20, stored).to(tl.uint8)  # a scale of 0 becomes 1/8
        scale = tl.math.div_rn(from_e4m3(stored), global_scale)[:, None]
        # Fast path: in this range no quotient underflows, so a code has its weight's sign.
        # A quotient that overflows into NaN saturates.
        if DTYPE.primitive_bitwidth == 16 and (global_scale >= 2.0**-7) & (global_scale <= 2.0**50):
            words = _to_e2m1(numerics.divide_exactly(widen(w), scale, True), widen(w))
        else:
            y = tl.math.div_rn(widen(w), scale)
            words = _to_e2m1(y, y)
    else:
        size = absmax
        if tl.float16 == DTYPE:  # the peer rounds these up too
            size = tl.where(absmax < 0.75 * 2.0**-14, absmax, tl.maximum(absmax, 2.0**-14))
        # Round absmax to a power of two, upwards from a significand of 1.75, then subtract the
        # largest exponent of the element type.
        exponent = (size.to(tl.int32, bitcast=True) + 0x200000) >> 23
        stored = tl.maximum(exponent - (2 if BITS == 4 else 8), 0)
        if tl.float16 == DTYPE:  # a scale of 2**-23 tells all subnormals apart
            stored = tl.where(absmax == 0, 127, tl.maximum(stored, 127 - 23))
        y = widen(w) * from_e8m0(254 - stored)[:, None]
        if BITS == 4:
            # Rounding y to DTYPE matters only where y underflows to 0 and so drops its sign.
            words = _to_e2m1(y, y * _underflow(DTYPE))
    # A group with an infinity or a NaN gets NaN as its scale.
    stored = tl.where(absmax < float("inf"), stored, 0x7F if GROUP == 16 else 0xFF)
    tl.store(scales_ptr + index, stored.to(tl.uint8), inside)

    vector = addressing.vectors_of(start, GROUP)
    row, inside = repeat(row, GROUP // 8), repeat(inside, GROUP // 8)
    if BITS == 4:
        fields = addressing.stack(bytes_of(words, tl.uint8))
    else:
        fields = tl.reshape(to_e4m3(round_to(y, DTYPE) + 0.0), VECTORS, 8)
    pointers, mask = tile(codes, row, vector * BITS, inside, BITS)
    tl.store(pointers, fields, mask)


@triton.jit(do_not_specialize=["total"])
def decode_vectors(
    out: Matrix,
    codes: Matrix,
    scales: Matrix,
    global_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    _, inside, row, vector = locate_block(out, total, per_row, INDEX, VECTORS)
    pointers, mask = tile(codes, row, vector * BITS, inside, BITS)
    fields = tl.load(pointers, mask)
    if BITS == 4:
        # Move the code's bits (s, ee, m) into an fp32, which is then 2**-126 times the value:
        #     s 000000ee m0000000000000000000000
        nibbles = tl.reshape(tl.join(fields & 15, fields >> 4), VECTORS, 8).to(tl.uint32)
        values = (nibbles * 0x10400000 & 0x81C00000).to(tl.float32, bitcast=True) * 2.0**126
    else:
        values = from_e4m3(fields)

    stored = tl.load(entry(scales, row, locate(vector, GROUP // 8)[0]), inside)
    if GROUP == 16:
        scale = tl.math.div_rn(from_e4m3(stored), tl.load(global_ptr))
    else:
        scale = from_e8m0(stored.to(tl.int32))
    pointers, mask = tile(out, row, vector * 8, inside, 8)
    tl.store(pointers, narrow(values * scale[:, None], out.ptr.dtype.element_ty), mask)


def encoder(
    params: MicroscaledParams, weight: torch.Tensor, global_scale: float | None, allocate: Allocator
) -> Job[Tensors]:
    """The job that encodes `weight` into the tensors that `allocate` returns.

    `nvfp4` uses `global_scale` if that is given, and else computes it from the weight.
    """
    (N, K), group = weight.shape, params.group
    per_row = cdiv(K, group)
    index = index_type(N * per_row * group, [weight])

    def run(config: Config) -> Tensors:
        tensors, absmax = allocate(), None
        dense, codes, scales = params.arguments(weight, tensors)
        stored_scale = tensors.get("weight_global_scale")
        if stored_scale is not None and global_scale is not None:
            stored_scale.fill_(global_scale)
        elif stored_scale is not None:
            absmax = weight.new_zeros(1, dtype=torch.int32)
            # Larger blocks make fewer atomics on the one address.
            warps = min(4 * config["num_warps"], 16)
            larger = {"VECTORS": 4 * config["VECTORS"], "num_warps": warps}
            launch_vectors(find_absmax, weight, (dense, absmax), INDEX=index, **larger)
        programs = cdiv(N * per_row * group, 8 * config["VECTORS"])
        args = (dense, codes, scales.ptr, stored_scale, absmax, N * per_row, per_row)
        launch(encode_groups, programs, args, BITS=params.bits, GROUP=group, INDEX=index, **config)
        return tensors

    problem = Problem(f"{params.name}.encode" + ".given" * bool(global_scale), weight.dtype, N, K)
    return vector_job(problem, addressing.as_matrix(weight), run, encode_groups, find_absmax)


def decoder(params: MicroscaledParams, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    """The job that decodes `tensors` into `out`."""
    dense, codes, scales = params.arguments(out, tensors)
    args = (dense, codes, scales, tensors.get("weight_global_scale"))

    def run(config: Config) -> torch.Tensor:
        launch_vectors(decode_vectors, out, args, BITS=params.bits, GROUP=params.group, **config)
        return out

    problem = Problem(f"{params.name}.decode", out.dtype, *out.shape)
    return vector_job(problem, dense, run, decode_vectors)
