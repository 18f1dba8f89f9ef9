"""The operator `weightpress::look_up`: rows of a table, from the compute layout of its matmul."""

from functools import partial

import torch

from weightpress.backends import resolve_backend
from weightpress.formats.base import Format
from weightpress.kernels.gemm.layout import ComputeLayout, parse
from weightpress.layouts import for_kernels, take_row_blocks, to_quantized
from weightpress.nn.holder import Holder
from weightpress.ops import run_into
from weightpress.specs import Tensors


def can_look_up(format: Format) -> bool:
    """`lossless`, and the quantized formats that are not sparse."""
    return format.name == "lossless" or (hasattr(format, "scheme") and not format.sparse)


def look_up(table: Holder, indices: torch.Tensor) -> torch.Tensor:
    """The rows at `indices`, a contiguous vector. An index outside the table gives zeros."""
    tensors = [getattr(table, name) for name in table._names]
    rows: torch.Tensor = _rows(indices, tensors, table._key, table._prepared._dtype, table.backend)
    return rows


def _empty_output(
    indices: torch.Tensor, tensors: object, key: str, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    return indices.new_empty((indices.shape[0], parse(key).K), dtype=dtype)


def _reference(
    layout: ComputeLayout, parts: Tensors, indices: torch.Tensor, out: torch.Tensor
) -> None:
    out.zero_()
    rows = indices.where((indices >= 0) & (indices < layout.N), -1)
    if layout.storage == "plain" and layout.N:  # decode only the row blocks that are asked for
        height = layout.block_rows
        blocks, places = torch.unique(rows.clamp(min=0) // height, return_inverse=True)
        layout, parts = take_row_blocks(layout, parts, blocks)
        rows = (height * places + rows % height).where(rows >= 0, -1)
    quantized = to_quantized(layout, parts)
    for slab in quantized.slabs():
        wanted = ((rows >= slab.start) & (rows < slab.stop)).nonzero()[:, 0]
        if len(wanted):
            low, high = int(rows[wanted].min()), int(rows[wanted].max())
            out[wanted] = quantized.dense(slice(low, high + 1), out.dtype)[rows[wanted] - low]


@torch.library.custom_op("weightpress::look_up", mutates_args=())
def _rows(
    indices: torch.Tensor, tensors: list[torch.Tensor], key: str, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    layout, out = parse(key), _empty_output(indices, tensors, key, dtype, backend)
    reference = partial(_reference, layout, layout.named(tensors), indices)
    if resolve_backend(backend, out.device) == "triton" and out.numel() and layout.N:
        from weightpress.kernels.embedding import lossless_lookup, quantized_lookup

        layout, tensors = for_kernels(layout, tensors)
        parts = layout.named(tensors)
        if layout.scale_type:
            job = quantized_lookup.job(layout, parts, indices, out)
        else:
            job = lossless_lookup.job(parts, layout.N, indices, out)
        run_into(job, out, reference)
    elif out.numel():
        reference(out)
    return out


_rows.register_fake(_empty_output)
