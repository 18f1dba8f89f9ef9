"""`decompress`: a compressed checkpoint in, an ordinary dense one out."""

from collections.abc import Mapping

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.io.shards import DEFAULT_SIZE
from weightpress.checkpoint.io.source import Location
from weightpress.checkpoint.io.tensorfile import TensorLocation
from weightpress.checkpoint.reader import Checkpoint, dense_config, open_checkpoint
from weightpress.checkpoint.report import Progress, Report
from weightpress.checkpoint.runner.output import open_output
from weightpress.checkpoint.runner.pipeline import IOWorker
from weightpress.checkpoint.weights import StoredWeight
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

        def work(
            weight: StoredWeight, worker: IOWorker, locations: Mapping[str, TensorLocation]
        ) -> float:
            return write_dense(checkpoint, weight.name, worker, locations, output.backend)

        dense = [StoredWeight.dense(weight.name, weight.spec) for weight in weights]
        output.write(dense, dense_config(source), work)
    return output.report(dense, {})


def write_dense(
    checkpoint: Checkpoint,
    name: str,
    worker: IOWorker,
    locations: Mapping[str, TensorLocation],
    backend: Backend,
) -> float:
    weight = checkpoint.weights[name]
    if weight.format is None:
        worker.copy(checkpoint.source.locations[name], locations[name])
    else:
        packed = checkpoint.packed(weight, worker.fetch)
        with worker.turn:
            dense = weight.orient(decode(packed, backend=backend))
        worker.store(locations[name], dense)
    return 0.0
