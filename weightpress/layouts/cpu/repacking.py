"""Repacks a `QuantizedWeight` into a CPU's layout, and reads one back from the layout."""

import math

import torch

from weightpress.bits import cdiv, tile_size
from weightpress.kernels.gemm.layout import ComputeLayout
from weightpress.layouts.cpu import nibbles
from weightpress.layouts.tensor_core.scales import groups_of_slots
from weightpress.quant.weight import QData, QuantizedWeight
from weightpress.specs import Tensors

_GROUPS = range(32, 257)  # the powers of two among these are those that the matmul takes
_SCALES = (2.0**-126, 2.0**120)  # normal numbers, also when multiplied by a code


def plan_layout(quantized: QuantizedWeight) -> ComputeLayout | None:
    """None unless one of torch's matmuls holds the weight without loss."""
    N, K, scales = quantized.N, quantized.K, quantized.scales
    plain = quantized.storage == "plain" and quantized.element in ("int4", "int8")
    if not plain or quantized.zeros is not None or scales is None or scales.dtype != torch.bfloat16:
        return None
    borders = (quantized.column_groups.diff().nonzero()[:, 0] + 1).tolist()
    group, rows = math.gcd(_GROUPS[-1], K, *borders), nibbles.block_rows()
    if not (N and K and rows and group in _GROUPS):
        return None
    if not all(_SCALES[0] <= float(bound) <= _SCALES[1] for bound in scales.aminmax()):
        return None
    rows = 1 if quantized.bits == 8 and not borders else rows
    kind = ("plain", quantized.element, group if borders else 0, "bfloat16", False, False)
    return ComputeLayout(*kind, N, K, N, cdiv(K, 128), False, quantized.narrow_bits, rows)


def group_of(layout: ComputeLayout) -> int:
    """The matmul's group size. It has none for whole rows."""
    return layout.group_size or math.gcd(_GROUPS[-1], layout.K)


def to_tensors(quantized: QuantizedWeight, layout: ComputeLayout) -> Tensors:
    assert quantized.scales is not None
    N, K, rows, group = layout.N, layout.K, layout.cpu_rows, group_of(layout)
    scales = quantized.scales[:, quantized.column_groups[:: layout.group_size or K]].T
    scales = torch.nn.functional.pad(scales, (0, -N % rows), value=1).contiguous()[:, :, None]
    if rows == 1:
        return {"codes": quantized.whole(), "scales": scales.view(torch.int16)}
    stored = scales.new_empty((scales.shape[1], K * layout.bits // 8), dtype=torch.uint8)
    height = rows * max(tile_size(quantized.device) // (rows * K), 1)
    for top in range(0, N, height):
        codes = quantized.codes(slice(top, min(top + height, N)))
        codes = torch.nn.functional.pad(codes, (0, 0, 0, -len(codes) % rows))
        stored[top : top + height] = nibbles.pack(codes, layout.bits, rows, group)
    return {"codes": stored, "scales": scales.view(torch.int16)}


def to_quantized(
    layout: ComputeLayout, parts: Tensors, groups: torch.Tensor | None
) -> QuantizedWeight:
    """As that of `tensor_core`."""
    codes, height = parts["codes"], layout.cpu_rows

    def read(rows: slice) -> torch.Tensor:
        found = codes[rows.start // height * height : cdiv(rows.stop, height) * height]
        if height > 1:
            found = nibbles.unpack(found, layout.bits, height, group_of(layout))
        return layout.element_type.to_fields(found[rows.start % height :][: rows.stop - rows.start])

    scales = parts["scales"].view(torch.bfloat16)[:, : layout.N, 0].T
    if layout.group_size:
        slots = torch.arange(layout.K, device="cpu") // layout.group_size
        groups, chosen = groups_of_slots(slots, groups)
        scales = scales[:, chosen]
    shape, qdata = (layout.N, layout.K), (QData(read),)
    return QuantizedWeight(
        "plain",
        layout.element,
        *shape,
        codes.device,
        qdata,
        scales,
        groups=groups if layout.group_size else None,
        narrow_bits=layout.narrow_bits,
    )
