"""`decompress`: a compressed checkpoint in, an ordinary dense one out."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.dialects.config_files import side_files_without_settings
from weightpress.checkpoint.dialects.manifest import dense_config
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.source import Address, Location, Source
from weightpress.checkpoint.model_card import rewritten_card
from weightpress.checkpoint.pipeline import write_pipeline
from weightpress.checkpoint.reader import Checkpoint, checkpoint_of, open_any
from weightpress.checkpoint.report import Progress, Report
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.output import Locations, Output, open_output
from weightpress.checkpoint.split_experts import SplitExperts
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError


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
        source = open_any(Address(src, revision, subfolder, whole=True, pipeline=True))
        card = rewritten_card(source, "decoded to dense weights")
        if not source.components:
            output.card = card
            return _decompress_model(output, source)
        packed = [name for name, part in source.components.items() if checkpoint_of(part).config]
        if not packed:
            output.warn([f"{source.name} holds no compressed weight, so the output is a copy."])
        writers = dict.fromkeys(packed, _decompress_model)
        return write_pipeline(output, source, {"command": "decompress"}, writers, card)


def _decompress_model(output: Output, source: Source) -> Report:
    checkpoint = checkpoint_of(source)
    if not (weights := checkpoint.weights.values()):
        raise InputError(f"{source.name} holds no tensors")
    output.begin(source, {"command": "decompress", "settings": checkpoint.digest})
    if not any(weight.format for weight in weights):
        output.warn([f"{source.name} holds no compressed weight, so the output is a copy."])
    experts = SplitExperts(checkpoint)
    dense = experts.fuse([StoredWeight(weight.name, weight.spec) for weight in weights])
    if count := len(checkpoint.cache_scales) + sum(map(_activation_scales, weights)):
        output.notes.append(f"Left out: {count} scales of activations or of the KV cache.")
    with plain_side_files(output):
        write = experts.writer(partial(write_dense, checkpoint))
        output.write(dense, dense_config(source.config), write)
    return output.report(dense, {})


def _activation_scales(weight: StoredWeight) -> int:
    return len(weight.extras.keys() - {weight.name})


@contextmanager
def plain_side_files(output: Output) -> Iterator[None]:
    """Within this, the side files that `output` copies say nothing of the source's quantization."""
    with tempfile.TemporaryDirectory() as scratch:
        before = output.source.side_files
        after = side_files_without_settings(before, Path(scratch))
        if gone := sorted(before.keys() - after.keys()):
            output.notes.append(f"Left out, as quantization settings: {', '.join(gone)}.")
        output.source = replace(output.source, side_files=after)
        yield


def write_dense(
    checkpoint: Checkpoint, target: StoredWeight, worker: IOWorker, dest: Locations
) -> float:
    """Write one weight of `checkpoint` as a dense tensor. That is exact, so the error is 0."""
    weight = checkpoint.weights.get(target.name, target)  # a scale of the KV cache is no weight
    if weight.format is None:
        dest[weight.name].write(checkpoint.source.read(weight.name))
        return 0.0
    decode = checkpoint.decoder(weight, worker.backend, worker.device)
    with worker.compute_lock:
        dense = decode()
    worker.store(dest[weight.name], dense)
    return 0.0
