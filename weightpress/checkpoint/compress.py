"""`compress`: a dense checkpoint in, a compressed one out."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from weightpress.backends import Backend, resolve_backend, resolve_device
from weightpress.checkpoint.output import require_free, write_checkpoint
from weightpress.checkpoint.plan import make_plan
from weightpress.checkpoint.reader import open_dense
from weightpress.checkpoint.report import Progress, Report, describe, relative_error, tracked
from weightpress.checkpoint.request import make_request
from weightpress.checkpoint.siblings import sharing
from weightpress.checkpoint.source import Location
from weightpress.checkpoint.tensorfile import Slot
from weightpress.checkpoint.weights import Weight, naming
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.ops import decode, encode_as


def compress(
    src: Location,
    out: Location,
    format: str,
    *,
    activations: str | None = None,
    ignore: str | Sequence[str] = (),
    prune: float | str | None = None,
    dry_run: bool = False,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the model `src` to the new or empty folder `out`, its linear layers in `format`."""
    request = make_request(format, options, activations, ignore, prune)
    folder = require_free(out)
    device = resolve_device(device)
    backend = resolve_backend(backend, device)
    source = open_dense(src, headers_only=dry_run)

    def load(weight: Weight) -> tuple[torch.Tensor, torch.Tensor]:
        """The source's matrix, and the one to encode."""
        matrix = weight.orient(source.slots[weight.name].read().to(device))
        pruning = request.pruning
        return matrix, pruning.apply(matrix, request.format, backend) if pruning else matrix

    plan = make_plan(source, request, None if dry_run else lambda weight: load(weight)[1])
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=2)
    remarks = tuple(plan.notes), tuple(plan.warnings)
    if dry_run:
        return Report(tuple(map(describe, plan.weights)), None, None, *remarks)

    rows, format_of = [], sharing(plan.weights, lambda weight: load(weight)[1])
    with write_checkpoint(folder, source, plan.config, [w.stored for w in plan.weights]) as slots:
        for weight in tracked(plan.weights, progress):
            with naming(f"tensor {weight.name}"):
                if weight.format:
                    error = _store(weight, format_of(weight), *load(weight), slots, backend)
                    rows.append(describe(weight, error))
                else:
                    slots[weight.name].write(source.slots[weight.name].read())
                    rows.append(describe(weight, 0.0))
    return Report(tuple(rows), backend, str(device), *remarks)


def _store(
    weight: Weight,
    format: Format,
    matrix: torch.Tensor,
    pruned: torch.Tensor,
    slots: dict[str, Slot],
    backend: Backend,
) -> float:
    """Write one packed weight, and return its error."""
    packed = encode_as(format, pruned, backend)
    for part, tensor in packed.tensors.items():
        slots[weight.keys[part]].write(tensor)
    error = relative_error(decode(packed, backend=backend), matrix)
    if error == float("inf"):
        raise InputError(
            f"its largest weights lie so near the limit of their dtype that {format.name} "
            "would decode them as infinity; ignore this tensor, or use a wider dtype"
        )
    return error
