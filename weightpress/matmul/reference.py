"""The matmul in torch, which decodes a bounded slab of the weight at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch

from weightpress.errors import InputError
from weightpress.layouts.tensor_core.layout import ComputeLayout
from weightpress.layouts.tensor_core.repacking import to_quantized
from weightpress.quant.slicing import cut_rows
from weightpress.quant.weight import QuantizedWeight
from weightpress.stacks import padded

_MOST = {"int8": 127.0, "fp8": 448.0}


def contents(layout: ComputeLayout, tensors: list[torch.Tensor]) -> QuantizedWeight:
    return to_quantized(layout, dict(zip(layout.names, tensors, strict=True)))


def round_activations(x: torch.Tensor, activations: str) -> torch.Tensor:
    """[M, K] in fp32, as 8 bits hold it with a scale for each token, or for each 128 of a token."""
    kind, (M, K) = activations.removesuffix("-block"), x.shape
    wide = x.float()
    if not wide.numel():
        return wide
    if kind != activations:
        wide = torch.nn.functional.pad(wide, (0, -K % 128)).reshape(-1, 128)
    largest = wide.abs().amax(1, keepdim=True).clamp(min=2.0**-100)
    most = torch.full_like(largest, _MOST[kind])
    scaled = wide * (most / largest)
    codes = scaled.round() if kind == "int8" else scaled.to(torch.float8_e4m3fn).float()
    return (codes * (largest / most)).reshape(M, -1)[:, :K]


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


def spans(ends: torch.Tensor, M: int) -> list[tuple[int, int]]:
    """Each expert's first token, and the end of its tokens."""
    found = list(pairwise([0, *ends.tolist()]))
    if any(not start <= end <= M for start, end in found):
        raise InputError(f"offsets must rise from 0 to at most {M}, got {ends}")
    return found


def busy_experts(
    ends: torch.Tensor, M: int, stack: QuantizedWeight, N: int
) -> Iterator[tuple[int, slice, QuantizedWeight]]:
    """Each that has tokens: its number, those, and its weight."""
    for number, (start, end) in enumerate(spans(ends, M)):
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
    for number, tokens, weight in busy_experts(ends, len(x), stack, N):
        y[tokens] = multiply(x[tokens], weight, None if bias is None else bias[number], activations)
    return y


def decode(weight: QuantizedWeight, dtype: torch.dtype) -> torch.Tensor:
    dense = torch.zeros(weight.N, weight.K, dtype=dtype, device=weight.device)
    for rows in weight.slabs():
        dense[rows if weight.kept is None else weight.kept[rows]] = weight.dense(rows, dtype)
    return dense
