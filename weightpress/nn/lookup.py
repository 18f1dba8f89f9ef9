"""The operator `weightpress::look_up`: rows of a `lossless` table, from its compute layout."""

import torch

from weightpress.backends import resolve_backend
from weightpress.kernels.gemm.layout import parse
from weightpress.layouts.tensor_core.repacking import to_quantized
from weightpress.nn.holder import Holder
from weightpress.ops import run_into


def look_up(table: Holder, indices: torch.Tensor) -> torch.Tensor:
    """The rows at `indices`, a contiguous vector. An index outside the table gives zeros."""
    tensors = [getattr(table, name) for name in table._names]
    rows: torch.Tensor = _rows(indices, tensors, table._key, table.backend)
    return rows


def _empty_output(indices: torch.Tensor, tensors: object, key: str, backend: str) -> torch.Tensor:
    return indices.new_empty((indices.shape[0], parse(key).K), dtype=torch.bfloat16)


@torch.library.custom_op("weightpress::look_up", mutates_args=())
def _rows(
    indices: torch.Tensor, tensors: list[torch.Tensor], key: str, backend: str
) -> torch.Tensor:
    layout, out = parse(key), _empty_output(indices, tensors, key, backend)
    parts = layout.named(tensors)

    def reference(out: torch.Tensor) -> None:
        quantized = to_quantized(layout, parts)
        out.zero_()
        for rows in quantized.slabs():
            wanted = ((indices >= rows.start) & (indices < rows.stop)).nonzero()[:, 0]
            if len(wanted):
                low, high = int(indices[wanted].min()), int(indices[wanted].max())
                out[wanted] = quantized.codes(slice(low, high + 1))[indices[wanted] - low]

    if resolve_backend(backend, out.device) == "triton" and out.numel() and layout.N:
        from weightpress.kernels.embedding.lossless_lookup import job

        run_into(job(parts, layout.N, indices, out), out, reference)
    else:
        reference(out)
    return out


_rows.register_fake(_empty_output)
