"""Looks up and dequantizes rows in the compute layout of a quantized weight.

A tied output head multiplies from the same bytes. `kernels/gemm/__init__.py` draws their order.
"""

import torch
import triton
import triton.language as tl

from weightpress.autotune.space import Config, Job, Problem, combinations
from weightpress.bits import cdiv
from weightpress.kernels.common.addressing import locate
from weightpress.kernels.common.launch import launch
from weightpress.kernels.common.numerics import from_e4m3, from_e8m0, narrow, widen
from weightpress.kernels.gemm.layout import ComputeLayout
from weightpress.quant.elements import IQ4
from weightpress.quant.nf4_levels import LEVELS
from weightpress.specs import Tensors

_NF4_LEVELS, _IQ4_LEVELS = tl.constexpr(LEVELS), tl.constexpr(IQ4.levels)


@triton.jit
def _param_index(
    n: tl.tensor,
    k: tl.tensor,
    k_tiles: tl.tensor,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    STRIDE: tl.constexpr = 0,
) -> tl.tensor:
    """Where weight (n, k) has its param of BITS bits; see `layouts/tensor_core/scales.py`."""
    LINES: tl.constexpr = BITS // 2
    row = (n & 15).to(tl.int32)
    if GROUP == 0:
        word = (n >> 4) * LINES + row % LINES + k * 0
    else:
        word = ((n >> 4) * k_tiles + (k >> 7)) * max(STRIDE, LINES * 128 // GROUP)
        word += row % LINES * (128 // GROUP) + (k & 127) // GROUP
    return word * (32 // BITS) + row // LINES


@triton.jit
def _narrow_codes(
    block_ptr: tl.tensor, row: tl.tensor, k: tl.tensor, inside: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """As `_values`, for the planes that `kernels/gemm/bit_planes.py` draws."""
    lane, j, p, h = (row & 7) * 4 + (k >> 1 & 3), k >> 5 & 3, k >> 3 & 3, k & 1
    CELL: tl.constexpr = 4 if BITS < 4 else 8
    cell, merged = (p + 4 * h, j) if BITS < 4 else (2 * (p & 1) + h, 2 * j + (p >> 1))
    code = tl.zeros_like(k)
    for i in tl.static_range(3):
        if BITS & (4 >> i) != 0:
            first = (row >> 3) * 128 + lane * 4 if i == 0 else (2 * lane + (row >> 3)) * (4 >> i)
            word = 64 * (BITS & (8 - (8 >> i))) + first + merged * (4 >> i) // CELL
            bit = 32 * word + CELL * cell + merged * (4 >> i) % CELL
            field = tl.load(block_ptr + (bit >> 3), inside, 0).to(tl.int32) >> (bit & 7)
            code |= (field & ((1 << (4 >> i)) - 1)) << (BITS & (8 - (8 >> i)))
    return (code << (32 - BITS) >> (32 - BITS)).to(tl.float32)


@triton.jit
def _values(
    block_ptr: tl.tensor, row: tl.tensor, k: tl.tensor, inside: tl.tensor, ELEMENT: tl.constexpr
) -> tl.tensor:
    """The codes of a row as fp32. `block_ptr` points to the bytes of each column's block."""
    vector, p, h = row * 16 + (k >> 1 & 3) * 4 + (k >> 5 & 3), k >> 3 & 3, k & 1
    if ELEMENT == "int8" or ELEMENT == "fp8":
        byte = tl.load(block_ptr + (p >> 1) * 1024 + vector * 4 + (p & 1) * 2 + h, inside, 0)
        value = from_e4m3(byte) if ELEMENT == "fp8" else byte.to(tl.int8).to(tl.float32)
    else:
        nibble = 2 * p + h if ELEMENT == "nf4" or ELEMENT == "iq4" else p + 4 * h
        byte = tl.load(block_ptr + vector * 4 + (nibble >> 1), inside, 0)
        code = byte.to(tl.int32) >> 4 * (nibble & 1) & 15
        if ELEMENT == "int4":
            value = ((code ^ 8) - 8).to(tl.float32)
        elif ELEMENT == "e2m1":  # its bits make an fp16 that is 2**-14 of it
            tiny = ((code & 8) << 12 | (code & 7) << 9).to(tl.uint16)
            value = tiny.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
        else:
            value = tl.zeros(code.shape, tl.float32)
            for i in tl.static_range(16):
                value = tl.where(
                    code == i, (_NF4_LEVELS if ELEMENT == "nf4" else _IQ4_LEVELS)[i], value
                )
    return value


@triton.jit
def _apply_block_scales(
    w: tl.tensor,
    ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    k_tiles: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """See `layouts/tensor_core/block_scales.py`. `ptr` points to fp16, and k lies in the row."""
    SIZE: tl.constexpr = BLOCKS[0]
    FACTOR_BITS: tl.constexpr = BLOCKS[2]
    at = _param_index(n, k, k_tiles, SIZE, 16, BLOCKS[3])
    scale = tl.load(ptr + at).to(tl.float32)
    offset = tl.load(ptr + 2048 // SIZE * BLOCKS[1] + at).to(tl.float32)
    if FACTOR_BITS > 0:
        at = _param_index(n, k, k_tiles, GROUP * 16 // FACTOR_BITS, 16, BLOCKS[3])
        both = tl.load(ptr + 2048 // SIZE * (1 + BLOCKS[1]) + at).to(tl.uint16, bitcast=True)
        both = both.to(tl.int32) >> (k // GROUP * FACTOR_BITS & 8)
        if BLOCKS[1]:
            scale *= (both & ((1 << FACTOR_BITS // 2) - 1)).to(tl.float32)
            offset *= (both >> FACTOR_BITS // 2 & ((1 << FACTOR_BITS // 2) - 1)).to(tl.float32)
        else:
            scale *= both.to(tl.int8).to(tl.float32)
    return (w + (1 << BITS - 1)) * scale + offset if BLOCKS[1] else w * scale


@triton.jit(do_not_specialize=["N", "k_tiles"])
def gather_rows(
    out_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    codes_ptr: tl.tensor,  # bytes
    scales_ptr: tl.tensor,  # floats, or bytes
    zeros_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k_tiles: tl.tensor,
    ELEMENT: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BYTE_SCALE: tl.constexpr,
    BLOCKS: tl.constexpr,  # the layout's block_size, has_offsets, factor_bits and scale_words
    STEPS: tl.constexpr,  # K tiles for each program
) -> None:
    token, part = locate(tl.program_id(0), tl.cdiv(k_tiles, STEPS))
    index = tl.load(indices_ptr + token).to(tl.int64)
    n, k = tl.minimum(tl.maximum(index, 0), N - 1), part * (128 * STEPS) + tl.arange(0, 128 * STEPS)
    inside = k < 128 * k_tiles
    block_ptr = codes_ptr + ((n >> 4) * k_tiles + (k >> 7)) * (256 * BITS)
    if BITS % 4 == 0:
        w = _values(block_ptr, (n & 15).to(tl.int32), k, inside, ELEMENT)
    else:
        w = _narrow_codes(block_ptr, (n & 15).to(tl.int32), k, inside, BITS)
    if zeros_ptr is not None and BITS < 4:
        at = _param_index(n, k, k_tiles, GROUP, 4)
        byte = tl.load(zeros_ptr + (at >> 1), inside, 0).to(tl.int32)
        w -= (byte << (28 - 4 * (at & 1).to(tl.int32)) >> 28).to(tl.float32)
    elif zeros_ptr is not None:
        w -= tl.load(zeros_ptr + _param_index(n, k, k_tiles, GROUP, 8), inside, 0).to(tl.float32)
    if BLOCKS[0] > 0:
        w = _apply_block_scales(
            w, scales_ptr, n, tl.where(inside, k, 0), k_tiles, BITS, GROUP, BLOCKS
        )
        scale = 1.0
    elif BYTE_SCALE == "":
        at = _param_index(n, k, k_tiles, GROUP, scales_ptr.dtype.element_ty.primitive_bitwidth)
        scale = widen(tl.load(scales_ptr + at, inside))
    else:  # those of two groups make one param
        at = 2 * _param_index(n, k, k_tiles, 2 * GROUP, 16) + k // GROUP % 2
        byte = tl.load(scales_ptr + at, inside, 0)
        scale = from_e4m3(byte) if BYTE_SCALE == "e4m3" else from_e8m0(byte.to(tl.int32))
    if global_scale_ptr is not None:
        scale = tl.math.div_rn(scale, tl.load(global_scale_ptr + n + k * 0))
    w = narrow(tl.where(index + k * 0 == n, w * scale, 0.0), out_ptr.dtype.element_ty)
    column = k if perm_ptr is None else tl.load(perm_ptr + k, inside, K)
    tl.store(out_ptr + token.to(tl.int64) * K + column, w, column < K)


def job(
    layout: ComputeLayout, parts: Tensors, indices: torch.Tensor, out: torch.Tensor
) -> Job[torch.Tensor]:
    """Fill the contiguous `out`. An index outside the table gives zeros."""
    dtypes = {
        "codes": torch.uint8,
        "scales": getattr(torch, layout.scale_type, torch.uint8),
        "zeros": torch.int8,
        "global_scale": torch.float32,
        "perm": torch.int32,
    }
    tensors = [parts[n].view(-1).view(dtype) if n in parts else None for n, dtype in dtypes.items()]
    constants = {"ELEMENT": layout.element, "BITS": layout.bits}
    constants |= {"GROUP": layout.group_size, "BYTE_SCALE": layout.byte_scales}
    constants["BLOCKS"] = (
        layout.block_size,
        int(layout.has_offsets),
        layout.factor_bits,
        layout.scale_words,
    )

    def run(config: Config) -> torch.Tensor:
        args = (out, indices, *tensors, layout.N, layout.K, layout.k_tiles)
        programs = len(indices) * cdiv(layout.k_tiles, config["STEPS"])
        launch(gather_rows, programs, args, **constants, **config)
        return out

    def space() -> list[Config]:
        return combinations(STEPS=(2, 4, 8), num_warps=(2, 4))

    problem = Problem(f"quantized.lookup.{layout.codes_name}", out.dtype, len(indices), layout.K)
    return Job(problem, out.device, {"STEPS": 4, "num_warps": 4}, space, run, [gather_rows])
