"""`decompress`: a compressed checkpoint in, an ordinary dense one out."""

from functools import partial

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.dialects.manifest import dense_config
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.source import Address, Location
from weightpress.checkpoint.reader import Checkpoint, open_checkpoint
from weightpress.checkpoint.report import Progress, Report
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.output import Locations, open_output
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError
from weightpress.ops import decode


def decompress(
    src: Location,
    out: Location,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    distributed: bool = False,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the checkpoint `src` to the new or empty folder `out`, every weight decoded."""
    with open_output(out, max_shard_size, distributed, backend, device, progress) as output:
        checkpoint = open_checkpoint(Address(src, revision, subfolder, whole=True))
        source, weights = checkpoint.source, checkpoint.weights.values()
        if not weights:
            raise InputError(f"{source.name} holds no tensors")
        output.begin(source, {"command": "decompress", "settings": checkpoint.digest})
        if not any(weight.format for weight in weights):
            output.warn([f"{source.name} holds no compressed weight, so the output is a copy."])
        dense = [StoredWeight(weight.name, weight.spec) for weight in weights]
        output.write(dense, dense_config(source.config), partial(write_dense, checkpoint))
    return output.report(dense, {})


def write_dense(
    checkpoint: Checkpoint, target: StoredWeight, worker: IOWorker, dest: Locations
) -> float:
    """Write one weight of `checkpoint` as a dense tensor. That is exact, so the error is 0."""
    weight = checkpoint.weights[target.name]
    if weight.format is None:
        dest[weight.name].write(checkpoint.source.read(weight.name))
        return 0.0
    packed = checkpoint.packed(weight, worker.device)
    with worker.compute_lock:
        dense = weight.orient(decode(packed, backend=worker.backend))
    worker.store(dest[weight.name], dense)
    return 0.0
