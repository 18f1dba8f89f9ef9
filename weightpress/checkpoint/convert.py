"""`convert`: a quantized checkpoint in, the same weights as compressed-tensors or GGUF out."""

from dataclasses import replace
from functools import partial

import torch

from weightpress.backends import Backend
from weightpress.bits import same_bits
from weightpress.checkpoint.decompress import plain_side_files, write_dense
from weightpress.checkpoint.dialects.compressed_tensors.formats import NAMES
from weightpress.checkpoint.dialects.gguf.writing import GgufLayout
from weightpress.checkpoint.dialects.manifest import make_conversion_manifest
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.gguf_file import is_gguf
from weightpress.checkpoint.io.source import Address, Location
from weightpress.checkpoint.model_card import rewritten_card
from weightpress.checkpoint.read_back import require_readable
from weightpress.checkpoint.reader import Checkpoint, open_checkpoint
from weightpress.checkpoint.report import Progress, Report
from weightpress.checkpoint.runner.io_workers import IOWorker
from weightpress.checkpoint.runner.output import Locations, Output, open_output
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, WeightpressError, error_context
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.registry import make_format
from weightpress.ops import decode
from weightpress.packed import Packed
from weightpress.planning.conversion import plan_conversion
from weightpress.planning.gguf_recoding import from_blocks, to_blocks
from weightpress.planning.plan import ModelWeight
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
    """Write the quantized `src` to a new folder or .gguf file, changing no decoded weight.

    By default each layer keeps its bit width and its groups. `group_size` may split the groups.
    """
    wanted = None if format is None else make_format(format, {})
    if is_gguf(out) and (group_size is not None or not isinstance(wanted, GgufFormat | None)):
        raise InputError(
            "for a GGUF file, convert takes a block type such as q8_0, and no group size"
        )
    if wanted and not is_gguf(out) and wanted.name not in NAMES:
        known = ", ".join(NAMES)
        raise InputError(
            f"convert writes compressed-tensors, which has no {format}; it has {known}"
        )
    with open_output(
        out, max_shard_size, distributed, backend, device, progress, takes_gguf=True
    ) as output:
        checkpoint = open_checkpoint(Address(src, revision, subfolder, whole=True))
        options = {"format": format, "group_size": group_size, "settings": checkpoint.digest}
        source, before = checkpoint.source, checkpoint.weights
        output.begin(source, {"command": "convert", **options})
        if output.file:
            return _to_gguf(checkpoint, output, wanted if isinstance(wanted, GgufFormat) else None)
        # Stock loaders need the embedding and the head dense.
        weights = [
            replace(w, format=None) if source.is_gguf and w.is_table else w for w in before.values()
        ]
        plan = plan_conversion(weights, partial(_load, checkpoint), format, group_size)
        if not plan.packed:
            raise InputError(f"{source.name} holds no quantized weight; use compress")
        manifest = make_conversion_manifest(
            plan, source.config, before, checkpoint.config, checkpoint.cache_scales
        )
        output.warn(require_readable(manifest).warnings)
        output.card = rewritten_card(source, "converted to compressed-tensors")
        with plain_side_files(output):
            errors = output.write(manifest.weights, manifest.config, partial(_write, checkpoint))
    return output.report(manifest.weights, errors)


def _load(checkpoint: Checkpoint, weight: ModelWeight) -> Packed:
    with error_context(f"cannot convert {weight.name}"):
        return from_blocks(checkpoint.packed(weight))


def _to_gguf(checkpoint: Checkpoint, output: Output, wanted: GgufFormat | None) -> Report:
    layout = GgufLayout(checkpoint.source, {n: w.spec for n, w in checkpoint.weights.items()})
    planned = []
    for weight in map(checkpoint.weights.__getitem__, layout.links):
        new = ModelWeight(weight.name, weight.spec)
        with error_context(f"cannot convert {weight.name}"):
            if (
                weight.format
                and weight.name in layout.matrices
                and (own := to_blocks(checkpoint.packed(weight), wanted))
            ):
                new = replace(new, format=own._format, parts=own._format.specs(weight.spec))
        planned.append(new)
    if not any(weight.format for weight in planned):
        raise InputError(f"{checkpoint.source.name} holds no quantized weight; use compress")
    lost = checkpoint.cache_scales or any(w.activations for w in checkpoint.weights.values())
    output.warn(
        layout.warnings + ["GGUF keeps nothing of how activations are quantized."] * bool(lost)
    )
    weights = [*map(place, layout.arrange(planned))]
    errors = output.write_file(layout.shard(weights, None), partial(_write, checkpoint))
    return output.report(weights, errors)


def _write(
    checkpoint: Checkpoint, weight: StoredWeight, worker: IOWorker, dest: Locations
) -> float:
    """Repack one weight, and check that it decodes to the same bits. So its error is 0."""
    if weight.format is None:
        return write_dense(checkpoint, weight, worker, dest)
    before = checkpoint.packed(checkpoint.weights[weight.name], worker.device)
    with worker.compute_lock:
        if isinstance(weight.format, GgufFormat):
            after = to_blocks(before, weight.format) or before
        else:
            after = recode(from_blocks(before), weight.format)
        # To or from blocks, a zero may change its sign.
        signed = not any(isinstance(p._format, GgufFormat) for p in (before, after))
        dense = (decode(p, backend=worker.backend) for p in (before, after))
        if not same_bits(*(d if signed else d + 0.0 for d in dense)):
            raise WeightpressError(f"tensor {weight.name} would not decode as it did")
    for part, tensor in after.tensors.items():
        worker.store(dest[weight.keys[part]], tensor)
    for key in weight.extras:
        dest[key].write(checkpoint.source.read(key))
    return 0.0
