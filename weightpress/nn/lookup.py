"""The operator `weightpress::look_up`: rows of a `lossless` table, from its compute layout."""

import torch

from weightpress.backends import resolve_backend
from weightpress.layouts.tensor_core.layout import parse
from weightpress.layouts.tensor_core.repacking import to_quantized
from weightpress.nn.holder import Holder
from weightpress.ops import run_into


def look_up(table: Holder, indices: torch.Tensor) -> torch.Tensor:
    """`indices` is a contiguous vector. One outside the table gives zeros."""
    tensors = [getattr(table, name) for name in table._names]
    rows: torch.Tensor = _rows(indices, tensors, table._key, table.backend)
    return rows


def _room(
    indices: torch.Tensor, tensors: list[torch.Tensor], key: str, backend: str
) -> torch.Tensor:
    return indices.new_empty((indices.shape[0], parse(key).K), dtype=torch.bfloat16)


@torch.library.custom_op("weightpress::look_up", mutates_args=())
def _rows(
    indices: torch.Tensor, tensors: list[torch.Tensor], key: str, backend: str
) -> torch.Tensor:
    layout, out = parse(key), _room(indices, tensors, key, backend)
    parts = dict(zip(layout.names, tensors, strict=True))

    def reference(out: torch.Tensor) -> None:
        contents = to_quantized(layout, parts)
        out.zero_()
        for rows in contents.slabs():
            wanted = ((indices >= rows.start) & (indices < rows.stop)).nonzero()[:, 0]
            if len(wanted):
                low, high = int(indices[wanted].min()), int(indices[wanted].max())
                out[wanted] = contents.codes(slice(low, high + 1))[indices[wanted] - low]

    if resolve_backend(backend, out.device) == "triton" and out.numel() and layout.N:
        from weightpress.kernels.embedding.lossless_lookup import job

        run_into(job(parts, layout.N, indices, out), out, reference)
    else:
        reference(out)
    return out


_rows.register_fake(_room)
