"""The reference matmul in torch. It dequantizes one bounded slab of the weight's rows at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch

from weightpress.errors import InputError
from weightpress.kernels.gemm.layout import ComputeLayout
from weightpress.layouts import to_quantized
from weightpress.quant.elements import ELEMENTS
from weightpress.quant.slicing import cut_rows
from weightpress.quant.weight import QuantizedWeight
from weightpress.stacks import padded


def quantized_weight(layout: ComputeLayout, tensors: list[torch.Tensor]) -> QuantizedWeight:
    return to_quantized(layout, layout.named(tensors))


def round_activations(x: torch.Tensor, activations: str) -> torch.Tensor:
    """Fake-quantize x [M, K] to fp32, with a dynamic scale per token or per 128 elements."""
    kind, (M, K) = activations.removesuffix("-block"), x.shape
    wide = x.float()
    if not wide.numel():
        return wide
    if kind != activations:
        wide = torch.nn.functional.pad(wide, (0, -K % 128)).reshape(-1, 128)
    amax = wide.abs().amax(1, keepdim=True).clamp(min=2.0**-100)
    qmax = torch.full_like(amax, ELEMENTS[kind].max)
    scaled = wide * (qmax / amax)
    codes = scaled.round() if kind == "int8" else scaled.to(torch.float8_e4m3fn).float()
    return (codes * (amax / qmax)).reshape(M, -1)[:, :K]


def multiply(
    x: torch.Tensor, weight: QuantizedWeight, bias: torch.Tensor | None, activations: str | None
) -> torch.Tensor:
    matrix = x.reshape(x.shape[:-1].numel(), weight.K)
    wide = round_activations(matrix, activations) if activations else matrix.float()
    y = wide.new_zeros(len(matrix), weight.N)
    with torch.autocast(x.device.type, enabled=False):
        for rows in weight.slabs():
            dense = weight.dense(rows, torch.float32 if activations else x.dtype)
            y[:, rows if weight.kept is None else weight.kept[rows]] = wide @ dense.float().T
    return (y if bias is None else y + bias).to(x.dtype).view(*x.shape[:-1], weight.N)


def expert_ranges(ends: torch.Tensor, M: int) -> list[tuple[int, int]]:
    """The (start, end) of the tokens of each expert. This reads `ends` on the host."""
    found = list(pairwise([0, *ends.tolist()]))
    if any(not start <= end <= M for start, end in found):
        raise InputError(f"offsets must rise from 0 to at most {M}, got {ends}")
    return found


def active_experts(
    ends: torch.Tensor, M: int, stack: QuantizedWeight, N: int
) -> Iterator[tuple[int, slice, QuantizedWeight]]:
    """For each expert that has tokens: its number, its rows of x, and its weight."""
    for number, (start, end) in enumerate(expert_ranges(ends, M)):
        if start < end:
            top = number * padded(N)
            yield number, slice(start, end), cut_rows(stack, top, top + N)


def multiply_experts(
    x: torch.Tensor,
    ends: torch.Tensor,
    stack: QuantizedWeight,
    N: int,
    bias: torch.Tensor | None,
    activations: str | None,
) -> torch.Tensor:
    y = x.new_zeros(len(x), N)
    for number, tokens, weight in active_experts(ends, len(x), stack, N):
        y[tokens] = multiply(x[tokens], weight, None if bias is None else bias[number], activations)
    return y


def decode(weight: QuantizedWeight, dtype: torch.dtype) -> torch.Tensor:
    dense = torch.zeros(weight.N, weight.K, dtype=dtype, device=weight.device)
    for rows in weight.slabs():
        dense[rows if weight.kept is None else weight.kept[rows]] = weight.dense(rows, dtype)
    return dense
