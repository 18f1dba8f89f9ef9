"""Solves llama.cpp's blocks. Their own search gives the scales, with `diag H` as the importance."""

from dataclasses import replace

import torch

from weightpress.backends import Backend
from weightpress.calibration.solver.codes import ColumnSolver
from weightpress.calibration.solver.scales import Grid
from weightpress.formats.gguf import GgufFormat
from weightpress.ops import encode_as
from weightpress.quant.elements import scale_values
from weightpress.quant.weight import QData
from weightpress.specs import Spec


def solve_blocks(
    format: GgufFormat,
    columns: torch.Tensor,
    hessians: torch.Tensor,
    solver: ColumnSolver,
    backend: Backend,
) -> torch.Tensor:
    """From `columns` [experts, K, N], the blocks of all experts' rows in turn."""
    (experts, K, N), element, run = columns.shape, format.block.element, format.block.group
    searched = [
        encode_as(replace(format, importance=hessian.diagonal()), own.T, backend).tensors["blocks"]
        for own, hessian in zip(columns, hessians, strict=True)
    ]
    weight = format.to_quantized(
        {"blocks": torch.cat(searched)}, Spec((experts * N, K), columns.dtype), False
    )
    tables = {name: table.view(experts, N, -1).mT for name, table in weight.tables.items()}
    scales, zeros = tables["scales"], None
    if fixed := len(tables) > 1 or bool(weight.byte_scales):  # only a lone fp16 scale is refitted
        scales = scale_values(scales, weight.byte_scales) * tables.get("scale_factors", 1)
    if "offsets" in tables:  # an offset is a zero point that is no integer
        offsets = tables["offsets"].float() * tables.get("offset_factors", 1)
        zeros = (element.min - offsets / scales).masked_fill(scales == 0, 0)

    grid, levels = solver.solve(Grid(format.scheme, run, scales, zeros, None), refit=not fixed)
    levels = levels if zeros is None else levels + zeros.repeat_interleave(run, 1)
    fields = element.container.to_fields(element.to_codes(levels.mT.flatten(0, 1).contiguous()))
    weight = replace(weight, qdata=(QData(fields.__getitem__),))
    weight = weight if fixed else replace(weight, scales=grid.scales.mT.flatten(0, 1))
    return format.from_quantized(weight)[1]["blocks"]
