"""`decompress`: a compressed checkpoint in, an ordinary dense one out."""

from collections.abc import Mapping
from functools import partial

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.dialects.manifest import dense_config
from weightpress.checkpoint.io.container import DEFAULT_SIZE
from weightpress.checkpoint.io.safetensors_file import TensorLocation
from weightpress.checkpoint.io.source import Location
from weightpress.checkpoint.reader import Checkpoint, open_checkpoint
from weightpress.checkpoint.report import Progress, Report
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.output import open_output
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError
from weightpress.ops import decode


def decompress(
    src: Location,
    out: Location,
    *,
    max_shard_size: int | str = DEFAULT_SIZE,
    distributed: bool = False,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the checkpoint `src` to the new or empty folder `out`, every weight decoded."""
    with open_output(
        out,
        max_shard_size=max_shard_size,
        distributed=distributed,
        backend=backend,
        device=device,
        progress=progress,
    ) as output:
        checkpoint = open_checkpoint(src)
        source, weights = checkpoint.source, checkpoint.weights.values()
        if not weights:
            raise InputError(f"{source.name} holds no tensors")
        output.begin(source, {"command": "decompress", "settings": checkpoint.digest})
        if not any(weight.format for weight in weights):
            output.warn([f"{source.name} holds no compressed weight, so the output is a copy."])
        dense = [StoredWeight(weight.name, weight.spec) for weight in weights]
        write = partial(write_dense, checkpoint, output.backend)
        output.write(dense, dense_config(source.config), write)
    return output.report(dense, {})


def write_dense(
    checkpoint: Checkpoint,
    backend: Backend,
    target: StoredWeight,
    worker: IOWorker,
    locations: Mapping[str, TensorLocation],
) -> float:
    weight = checkpoint.weights[target.name]
    if weight.format is None:
        locations[weight.name].write(checkpoint.source.read(weight.name))
        return 0.0
    packed = checkpoint.packed(weight, worker.device)
    with worker.turn:
        dense = weight.orient(decode(packed, backend=backend))
    worker.store(locations[weight.name], dense)
    return 0.0
