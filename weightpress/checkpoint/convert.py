"""`convert`: a quantized checkpoint in, the same weights as current compressed-tensors out."""

from functools import partial

import torch

from weightpress.backends import Backend
from weightpress.bits import same_bits
from weightpress.checkpoint.decompress import plain_side_files, write_dense
from weightpress.checkpoint.dialects.compressed_tensors.formats import NAMES
from weightpress.checkpoint.dialects.manifest import make_conversion_manifest
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.source import Address, Location
from weightpress.checkpoint.read_back import require_readable
from weightpress.checkpoint.reader import Checkpoint, open_checkpoint
from weightpress.checkpoint.report import Progress, Report
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.output import Locations, open_output
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError, WeightpressError
from weightpress.formats.registry import make_format
from weightpress.ops import decode
from weightpress.planning.conversion import plan_conversion
from weightpress.planning.recoding import recode


def convert(
    src: Location,
    out: Location,
    format: str | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    group_size: int | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    distributed: bool = False,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the quantized `src` to the new or empty folder `out`, changing no decoded weight.

    By default each layer keeps its bit width and its groups. `group_size` may split the groups.
    """
    if format is not None and make_format(format, {}).name not in NAMES:
        known = ", ".join(NAMES)
        raise InputError(
            f"convert writes compressed-tensors, which has no {format}; it has {known}"
        )
    with open_output(out, max_shard_size, distributed, backend, device, progress) as output:
        checkpoint = open_checkpoint(Address(src, revision, subfolder, whole=True))
        options = {"format": format, "group_size": group_size, "settings": checkpoint.digest}
        source, before = checkpoint.source, checkpoint.weights
        output.begin(source, {"command": "convert", **options})
        plan = plan_conversion([*before.values()], checkpoint.packed, format, group_size)
        if not plan.packed:
            raise InputError(f"{source.name} holds no quantized weight; use compress")
        manifest = make_conversion_manifest(
            plan, source.config, before, checkpoint.config, checkpoint.cache_scales
        )
        output.warn(require_readable(manifest).warnings)
        with plain_side_files(output):
            errors = output.write(manifest.weights, manifest.config, partial(_write, checkpoint))
    return output.report(manifest.weights, errors)


def _write(
    checkpoint: Checkpoint, weight: StoredWeight, worker: IOWorker, dest: Locations
) -> float:
    """Repack one weight, and check that it decodes to the same bits. So its error is 0."""
    if weight.format is None:
        return write_dense(checkpoint, weight, worker, dest)
    before = checkpoint.packed(checkpoint.weights[weight.name], worker.device)
    with worker.compute_lock:
        after, backend = recode(before, weight.format), worker.backend
        if not same_bits(decode(after, backend=backend), decode(before, backend=backend)):
            raise WeightpressError(f"tensor {weight.name} would not decode as it did")
    for part, tensor in after.tensors.items():
        worker.store(dest[weight.keys[part]], tensor)
    for key in weight.extras:
        dest[key].write(checkpoint.source.read(key))
    return 0.0
