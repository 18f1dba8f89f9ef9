"""`decompress`: a compressed checkpoint in, an ordinary dense one out."""

import warnings

import torch

from weightpress.backends import Backend, resolve_backend, resolve_device
from weightpress.checkpoint.output import require_free, write_checkpoint
from weightpress.checkpoint.reader import dense_config, open_checkpoint
from weightpress.checkpoint.report import Progress, Report, describe, tracked
from weightpress.checkpoint.source import Location
from weightpress.checkpoint.weights import Weight


def decompress(
    src: Location,
    out: Location,
    *,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the checkpoint `src` to the new or empty folder `out`, every weight decoded."""
    folder = require_free(out)
    device = resolve_device(device)
    backend = resolve_backend(backend, device)
    checkpoint = open_checkpoint(src)
    weights = checkpoint.weights.values()
    remarks: tuple[str, ...] = ()
    if not any(weight.format for weight in weights):
        remarks = (
            f"{checkpoint.source.name} holds no compressed weight, so the output is a copy.",
        )
        warnings.warn(remarks[0], stacklevel=2)

    dense = [Weight.dense(weight.name, weight.spec) for weight in weights]
    layers = [weight.stored for weight in dense]
    config = dense_config(checkpoint.source)
    with write_checkpoint(folder, checkpoint.source, config, layers) as slots:
        for weight in tracked(weights, progress):
            slots[weight.name].write(checkpoint.dense(weight, backend, device))
    return Report(tuple(map(describe, dense)), backend, str(device), warnings=remarks)
