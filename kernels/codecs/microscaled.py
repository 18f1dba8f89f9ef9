"""The encoder and decoder of `mxfp4`, `mxfp8` and `nvfp4`. A group of 16 means `nvfp4`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem
from weightpress.kernels.codecs.scaled.codec import extremes, from_bits
from weightpress.kernels.common.addressing import (
    Matrix,
    as_matrix,
    backwards,
    entry,
    locate,
    octets_of,
    repeat,
    run_of,
    stack,
    tile,
    unstack,
    vector_default_config,
    vector_space,
)
from weightpress.kernels.common.launch import Tensors, cdiv, index_type, launch
from weightpress.kernels.common.numerics import (
    divide_exactly,
    from_e4m3,
    narrow,
    round_to,
    to_e4m3,
    widen,
)
from weightpress.kernels.common.words import bytes_of, held


class MicroscaledParams(NamedTuple):
    name: str
    bits: int
    group: int
    codes_name: str

    def arguments(self, dense: torch.Tensor, tensors: Tensors) -> tuple[Matrix, Matrix, Matrix]:
        """The weight, the codes and the scales. Where rows hold whole groups, each is one row."""
        codes, scales = (tensors[n].view(torch.uint8) for n in (self.codes_name, "weight_scale"))
        matrices = as_matrix(dense), as_matrix(codes), as_matrix(scales)
        if dense.shape[1] % self.group or not dense.is_contiguous():
            return matrices
        return matrices[0].flat(), matrices[1].flat(), matrices[2].flat()


@triton.jit
def _to_e2m1(y: tl.tensor, signed: tl.tensor) -> tl.tensor:
    """A word of codes for each octet. That of a magnitude is the least of three lines and 7.

    Beside 2**23 one ulp is 1, so the additions round them. One instruction compares three integers.
    """
    size = tl.abs(y)
    small = tl.fma(size, 2.0, 2.0**23).to(tl.uint32, bitcast=True)
    middle = (size + (2.0**23 + 2)).to(tl.uint32, bitcast=True)
    large = tl.fma(size, 0.5, 2.0**23 + 4).to(tl.uint32, bitcast=True)
    least = tl.minimum(tl.minimum(tl.minimum(small, 0x4B000007), middle), large)
    signed = (signed + 0.0).to(tl.uint32, bitcast=True)  # adding 0 clears -0.0
    OCTETS: tl.constexpr = y.numel // 8
    sizes, tops = unstack(tl.reshape(least, OCTETS, 8)), unstack(tl.reshape(signed, OCTETS, 8))
    codes, signs = sizes[7], tops[7] >> 28
    for i in tl.static_range(6, -1, -1):
        codes, signs = codes * held(16) + sizes[i], signs << 4 | tops[i] >> 28
    return codes - 0xFB000000 | signs & 0x88888888  # less what remains of eight times 2**23


@triton.constexpr_function
def _underflow(dtype: tl.dtype) -> float:
    """The factor that takes the least number of `dtype` to that of fp32."""
    return {"bf16": 2.0**-16, "fp16": 2.0**-125, "fp32": 1.0}[str(dtype)]


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    """2**(exponent - 127)."""
    return tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["total"])
def find_largest(
    weight: Matrix,
    largest_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(backwards(), OCTETS, INDEX)
    row, octet = locate(piece, per_row)
    pointers, mask = tile(
        weight, row, (piece if weight.stride_n is None else octet) * 8, piece < total, 8
    )
    largest = tl.max(extremes((tl.load(pointers, mask, 0.0),), True)[1], 0)
    tl.atomic_max(largest_ptr, largest, sem="relaxed")


@triton.jit
def _fitted(largest_ptr: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The global scale for a tensor whose largest magnitude has these bits."""
    largest = from_bits(tl.maximum(tl.load(largest_ptr), 1 << DTYPE.fp_mantissa_width), DTYPE)
    fitted = round_to(round_to(tl.math.div_rn(1.0, largest), DTYPE) * 2688.0, DTYPE)
    return tl.where(fitted < float("inf"), fitted, 1.0)


@triton.jit(do_not_specialize=["total"])
def encode_groups(
    weight: Matrix,
    codes: Matrix,
    scales_ptr: tl.tensor,
    global_ptr: tl.tensor,
    largest_ptr: tl.tensor,  # None if the global scale is given
    total: tl.tensor,
    per_row: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    piece = run_of(tl.program_id(0), OCTETS * 8 // GROUP, INDEX)
    inside = piece < total
    row, group = locate(piece, per_row)
    start = (piece if weight.stride_n is None else group) * GROUP
    pointers, mask = tile(weight, row, start, inside, GROUP)
    w = tl.load(pointers, mask, 0.0)
    largest = from_bits(extremes((w,), True)[1], DTYPE)

    if GROUP == 16:
        if largest_ptr is None:
            divisor = tl.load(global_ptr)
        else:
            divisor = _fitted(largest_ptr, DTYPE)
            tl.store(global_ptr, divisor, tl.program_id(0) == 0)
        stored = to_e4m3(round_to(tl.math.div_rn(largest, 6.0), DTYPE) * divisor)
        stored = tl.where(stored == 0, 0x20, stored).to(tl.uint8)
        scale = tl.math.div_rn(from_e4m3(stored), divisor)[:, None]
        # Then no quotient underflows and loses its sign. One that overflows into NaN saturates.
        if DTYPE.primitive_bitwidth == 16 and ((divisor >= 2.0**-7) & (divisor <= 2.0**50)):
            words = _to_e2m1(divide_exactly(widen(w), scale, True), widen(w))
        else:
            y = tl.math.div_rn(widen(w), scale)
            words = _to_e2m1(y, y)
    else:
        size = tl.maximum(largest, 2.0**-14) if tl.float16 == DTYPE else largest
        exponent = (size.to(tl.int32, bitcast=True) + 0x200000) >> 23
        stored = tl.maximum(exponent - (2 if BITS == 4 else 8), 0)
        if tl.float16 == DTYPE:
            stored = tl.where(largest < 0.75 * 2.0**-14, 127, stored)
        y = widen(w) * _power(254 - stored)[:, None]
        if BITS == 4:  # rounding y to DTYPE matters only where it makes a zero, which has no sign
            words = _to_e2m1(y, y * _underflow(DTYPE))
    stored = tl.where(largest < float("inf"), stored, 0x7F if GROUP == 16 else 0xFF)
    tl.store(scales_ptr + piece, stored.to(tl.uint8), inside)

    octet = octets_of(start, GROUP)
    row, inside = repeat(row, GROUP // 8), repeat(inside, GROUP // 8)
    if BITS == 4:
        fields = stack(bytes_of(words, tl.uint8))
    else:
        fields = tl.reshape(to_e4m3(round_to(y, DTYPE) + 0.0), OCTETS, 8)
    pointers, mask = tile(codes, row, octet * BITS, inside, BITS)
    tl.store(pointers, fields, mask)


@triton.jit(do_not_specialize=["total"])
def decode_octets(
    out: Matrix,
    codes: Matrix,
    scales: Matrix,
    global_ptr: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    INDEX: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    piece = run_of(tl.program_id(0), OCTETS, INDEX)
    inside = piece < total
    row, octet = locate(piece, per_row)
    place = piece if out.stride_n is None else octet
    pointers, mask = tile(codes, row, place * BITS, inside, BITS)
    fields = tl.load(pointers, mask)
    if BITS == 4:
        # Astride the exponent and mantissa of an fp32, a code is worth 2**-126 of itself.
        nibbles = tl.reshape(tl.join(fields & 15, fields >> 4), OCTETS, 8).to(tl.uint32)
        values = (nibbles * 0x10400000 & 0x81C00000).to(tl.float32, bitcast=True) * 2.0**126
    else:
        values = from_e4m3(fields)

    stored = tl.load(entry(scales, row, locate(place, GROUP // 8)[0]), inside)
    if GROUP == 16:
        scale = tl.math.div_rn(from_e4m3(stored), tl.load(global_ptr))
    else:
        scale = _power(stored.to(tl.int32))
    pointers, mask = tile(out, row, place * 8, inside, 8)
    tl.store(pointers, narrow(values * scale[:, None], out.ptr.dtype.element_ty), mask)


def encoder(
    scheme: MicroscaledParams,
    weight: torch.Tensor,
    given: float | None,
    allocate: Callable[[], Tensors],
) -> Job[Tensors]:
    """`given` is the global scale, if it is not to be fitted."""
    (N, K), group = weight.shape, scheme.group
    per_row, octets = cdiv(K, group), cdiv(K, 8)
    index = index_type(N * per_row * group, [weight])

    def run(config: Config) -> Tensors:
        tensors, largest = allocate(), None
        dense, codes, scales = scheme.arguments(weight, tensors)
        divisor = tensors.get("weight_global_scale")
        if divisor is not None and given is not None:
            divisor.fill_(given)
        elif divisor is not None:
            largest, count = weight.new_zeros(1, dtype=torch.int32), 4 * config["OCTETS"]
            args = (dense, largest, N * octets, octets)
            warps = 4 * config["num_warps"]
            launch(
                find_largest,
                cdiv(N * octets, count),
                args,
                INDEX=index,
                OCTETS=count,
                num_warps=min(warps, 16),
            )
        launch(
            encode_groups,
            cdiv(N * per_row * group, 8 * config["OCTETS"]),
            (dense, codes, scales.ptr, divisor, largest, N * per_row, per_row),
            BITS=scheme.bits,
            GROUP=group,
            INDEX=index,
            **config,
        )
        return tensors

    rule = vector_default_config(as_matrix(weight))
    problem = Problem(f"{scheme.name}.encode" + ".given" * bool(given), weight.dtype, N, K)
    return Job(problem, weight.device, rule, vector_space, run, [encode_groups, find_largest])


def decoder(scheme: MicroscaledParams, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
    N, K = out.shape
    octets, matrices = cdiv(K, 8), scheme.arguments(out, tensors)

    def run(config: Config) -> torch.Tensor:
        launch(
            decode_octets,
            cdiv(N * octets, config["OCTETS"]),
            (*matrices, tensors.get("weight_global_scale"), N * octets, octets),
            BITS=scheme.bits,
            GROUP=scheme.group,
            INDEX=index_type(N * octets * 8, [out]),
            **config,
        )
        return out

    problem = Problem(f"{scheme.name}.decode", out.dtype, N, K)
    return Job(
        problem, out.device, vector_default_config(matrices[0]), vector_space, run, [decode_octets]
    )
