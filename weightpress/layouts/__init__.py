"""Compute layouts: weights repacked as a device's matmul wants them. They are never stored.

`tensor_core/` holds every weight, for the Triton kernels. `cpu/` holds some, for torch's own packed
matmuls. The reference reads both, and the functions here serve both.
"""

import torch

from weightpress.kernels.gemm.layout import ComputeLayout
from weightpress.layouts.cpu import repacking as cpu
from weightpress.layouts.tensor_core import repacking as tensor_core
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Tensors


def to_layout(
    quantized: QuantizedWeight, backend: str, use_kernels: bool
) -> tuple[ComputeLayout, Tensors]:
    """The layout that `backend` multiplies from on the weight's device, and its tensors."""
    if (
        backend == "auto"
        and quantized.device.type == "cpu"
        and (layout := cpu.plan_layout(quantized))
    ):
        return layout, cpu.to_tensors(quantized, layout)
    return tensor_core.to_compute_layout(quantized, use_kernels)


def to_quantized(
    layout: ComputeLayout, parts: Tensors, groups: torch.Tensor | None = None
) -> QuantizedWeight:
    """Read a layout back. `groups` are those of the weight that it was made from."""
    read = cpu.to_quantized if layout.cpu_rows else tensor_core.to_quantized
    return read(layout, parts, groups)


def for_kernels(
    layout: ComputeLayout, tensors: list[torch.Tensor]
) -> tuple[ComputeLayout, list[torch.Tensor]]:
    """The weight as the Triton kernels read it: itself, unless it is in a CPU's layout."""
    if not layout.cpu_rows:
        return layout, tensors
    layout, parts = tensor_core.to_compute_layout(
        to_quantized(layout, layout.named(tensors)), False
    )
    return layout, list(parts.values())


def take_row_blocks(
    layout: ComputeLayout, parts: Tensors, blocks: torch.Tensor | slice
) -> tuple[ComputeLayout, Tensors]:
    """Some row blocks of a "plain" weight, padding included."""
    height = layout.block_rows
    if layout.cpu_rows:
        codes = torch.unflatten(parts["codes"], 0, (-1, height))[blocks].flatten(0, 1)
        scales = torch.unflatten(parts["scales"], 1, (-1, height))[:, blocks].flatten(1, 2)
        parts, N = {"codes": codes, "scales": scales}, len(codes)
    else:
        parts = {name: t if name == "perm" else t[blocks] for name, t in parts.items()}
        N = height * len(parts["codes"])
    return layout._replace(N=N, stored=N), parts
