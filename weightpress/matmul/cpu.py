"""Multiplies by a weight in a CPU's layout, with torch's own packed matmuls.

They sum in fp32 and round once to bf16, with weights that are not rounded, so they keep the bound
of `linear`. Adding a bias afterwards would not, so it goes in as one more group of columns.
"""

from typing import Any

import torch
from torch.nn.functional import pad

from weightpress.kernels.gemm.layout import ComputeLayout, Runner
from weightpress.layouts import take_row_blocks
from weightpress.layouts.cpu import nibbles
from weightpress.layouts.cpu.repacking import group_of
from weightpress.matmul import reference
from weightpress.stacks import padded

_SLAB = 1 << 23  # weights, of a call that must copy its codes
_MOST_TOKENS = 96  # for one nibble. With more, decoding slabs for a dense matmul is faster


def serves(layout: ComputeLayout, x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """torch's matmuls are vectorized only for bf16."""
    if not (layout.cpu_rows and x.is_cpu and x.dtype == torch.bfloat16):
        return False
    takes_bias = bias is None or (bias.dtype == x.dtype and layout.cpu_rows > 1)
    return takes_bias and 0 < x.numel() <= layout.K * _MOST_TOKENS // (1 + (layout.bits > 4))


def bind(layout: ComputeLayout, like: torch.Tensor) -> Runner:
    """The function that multiplies any x with the shape of `like`. `serves` must hold."""
    N, K, rows, bits, group = layout.N, layout.K, layout.cpu_rows, layout.bits, group_of(layout)
    shape, slab = (*like.shape[:-1], N), rows * max(_SLAB // (rows * K), 1)

    def int8_matmul(x: torch.Tensor, _: Any, tensors: list[torch.Tensor], __: Any) -> torch.Tensor:
        x = x.reshape(-1, K).contiguous()
        x = x.clone() if x.data_ptr() % 64 else x  # the matmul's loads are aligned ones
        scales = tensors[1].view(torch.bfloat16).view(-1)
        return torch._weight_int8pack_mm(x, tensors[0], scales).view(shape)

    def one_slab(x: torch.Tensor, bias: Any, codes: Any, scales: Any) -> torch.Tensor:
        codes = nibbles.unfold(codes, bits, rows, group)
        scales = scales if layout.group_size else scales.expand(K // group, -1, -1)
        pairs = nibbles.scales_and_offsets(scales, bits)
        if bias is not None:  # the offset of a group whose scale is 0, and whose x adds up to 1
            pairs = torch.cat([bias.view(torch.int16).int()[None, :, None] << 16, pairs])
            blocks = codes.view(len(codes) // rows, -1)
            codes = pad(blocks, (group * rows // 2, 0)).view(len(codes), -1)
        return torch._weight_int4pack_mm_for_cpu(x, codes, group, pairs.view(torch.bfloat16))

    def nibble_matmul(x: torch.Tensor, bias: Any, tensors: Any, _: Any) -> torch.Tensor:
        x = (
            x.reshape(-1, 1, group).expand(-1, 2, -1).reshape(-1, 2 * K)
            if bits > 4
            else x.reshape(-1, K)
        )
        x, (codes, scales) = x.contiguous(), tensors
        if bias is not None:
            x, bias = pad(x, (group, 0), value=1 / group), pad(bias, (0, -N % rows)).contiguous()
        if slab >= N or (bias is None and bits % 4 == 0):
            y = one_slab(x, bias, codes, scales)
        else:
            spans = (slice(top, top + slab) for top in range(0, N, slab))
            parts = ((None if bias is None else bias[s], codes[s], scales[:, s]) for s in spans)
            y = torch.cat([one_slab(x, *part) for part in parts], 1)
        return (y[:, :N].contiguous() if N % rows else y).view(shape)

    return int8_matmul if rows == 1 else nibble_matmul


def multiply_experts(
    layout: ComputeLayout,
    N: int,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    tensors: list[torch.Tensor],
    ends: torch.Tensor,
) -> torch.Tensor:
    """A `Runner` for a stack, given its first two arguments. Each expert starts a row block."""
    y, blocks = x.new_zeros(len(x), N), padded(N) // layout.cpu_rows
    for number, (start, end) in enumerate(reference.expert_ranges(ends, len(x))):
        if start < end:
            own, parts = take_row_blocks(
                layout, layout.named(tensors), slice(number * blocks, (number + 1) * blocks)
            )
            own, held = own._replace(N=N, stored=N), list(parts.values())
            tokens, added = x[start:end], None if bias is None else bias[number]
            if serves(own, tokens, added) and padded(N) - N < layout.cpu_rows:
                y[start:end] = bind(own, tokens)(tokens, added, held, None)
            else:
                y[start:end] = reference.multiply(
                    tokens, reference.quantized_weight(own, held), added, None
                )
    return y
