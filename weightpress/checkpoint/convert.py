"""`convert`: a quantized checkpoint in, the same weights as current compressed-tensors out."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from weightpress._version import __version__
from weightpress.backends import Backend
from weightpress.bits import same_bits
from weightpress.checkpoint.decompress import write_dense
from weightpress.checkpoint.dialects import compressed_tensors
from weightpress.checkpoint.dialects.compressed_tensors import formats as ct_formats
from weightpress.checkpoint.dialects.loader_compatibility import loader_warnings
from weightpress.checkpoint.dialects.settings import model_dtype
from weightpress.checkpoint.io.shards import DEFAULT_SIZE
from weightpress.checkpoint.io.source import Json, Location
from weightpress.checkpoint.io.tensorfile import TensorLocation
from weightpress.checkpoint.reader import PRODUCER, Checkpoint, dense_config, open_checkpoint
from weightpress.checkpoint.report import Progress, Report
from weightpress.checkpoint.runner.output import open_output
from weightpress.checkpoint.runner.pipeline import IOWorker
from weightpress.checkpoint.weights import StoredWeight, module_of, naming, place
from weightpress.errors import InputError, WeightpressError
from weightpress.formats.base import FLOATS, Format, Spec, dtype_name
from weightpress.formats.registry import make_format
from weightpress.ops import decode
from weightpress.planning import roles
from weightpress.planning.conversion import recode, target_of


def convert(
    src: Location,
    out: Location,
    format: str | None = None,
    *,
    group_size: int | None = None,
    max_shard_size: int | str = DEFAULT_SIZE,
    distributed: bool = False,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the quantized `src` to the new or empty folder `out`, changing no decoded weight.

    By default each layer keeps its width and its groups. `group_size` may split those.
    """
    if format is not None and make_format(format, {}).name not in ct_formats.NAMES:
        known = ", ".join(ct_formats.NAMES)
        raise InputError(
            f"convert writes compressed-tensors, which has no {format}; it has {known}"
        )
    with open_output(
        out,
        max_shard_size=max_shard_size,
        distributed=distributed,
        backend=backend,
        device=device,
        progress=progress,
    ) as output:
        checkpoint = open_checkpoint(src)
        options = {"format": format, "group_size": group_size, "settings": checkpoint.digest}
        output.begin(checkpoint.source, {"command": "convert", **options})
        planned = _plan(checkpoint, format, group_size)
        config, remarks = _configure(checkpoint, planned)
        output.warn(remarks)
        errors = output.write(planned, config, partial(_move, checkpoint, output.backend))
    return output.report(planned, errors)


def _move(
    checkpoint: Checkpoint,
    backend: Backend,
    weight: StoredWeight,
    worker: IOWorker,
    locations: Mapping[str, TensorLocation],
) -> float:
    if weight.format is None:
        return write_dense(checkpoint, weight.name, worker, locations, backend)
    before = checkpoint.packed(checkpoint.weights[weight.name], worker.fetch)
    with worker.turn:
        after = recode(before, weight.format)
        if not same_bits(decode(after, backend=backend), decode(before, backend=backend)):
            raise WeightpressError(f"tensor {weight.name} would not decode as it did")
    for part, tensor in after.tensors.items():
        worker.store(locations[weight.keys[part]], tensor)
    for key in weight.stored.keys() - weight.keys.values():
        worker.copy(checkpoint.source.locations[key], locations[key])
    return 0.0


def _plan(checkpoint: Checkpoint, name: str | None, group_size: int | None) -> list[StoredWeight]:
    targets: dict[str, tuple[Format, torch.dtype]] = {}
    for weight in checkpoint.weights.values():
        if weight.format is None:
            continue
        packed = checkpoint.packed(weight)
        with naming(f"cannot convert {weight.name}"):
            if not (found := target_of(packed, name, group_size)):
                continue
            if weight.transposed or weight.stacked:
                raise InputError("compressed-tensors holds only the weights of linear layers")
        targets[weight.name] = found
    if not targets:
        raise InputError(f"{checkpoint.source.name} holds no quantized weight; use compress")

    # Layers that engines fuse must agree on having zero points.
    offset = {
        roles.fusion_key(n)
        for n, (format, _) in targets.items()
        if format.options.get("symmetric") is False
    }
    planned = []
    for weight in checkpoint.weights.values():
        if weight.name not in targets:
            planned.append(StoredWeight.dense(weight.name, weight.spec))
            continue
        format, scales = targets[weight.name]
        if roles.fusion_key(weight.name) in offset and "symmetric" in format.options:
            format = type(format)(**format.options | {"symmetric": False})
        parts = format.specs(Spec(weight.spec.shape, scales))
        new = place(weight.name, weight.spec, format, parts)
        for key, spec in weight.stored.items():  # such as the scales of static activations
            if key not in weight.keys.values() and spec.numel:
                new.stored[key] = spec
        planned.append(replace(new, activations=weight.activations))
    return planned


def _configure(checkpoint: Checkpoint, planned: list[StoredWeight]) -> tuple[Json, list[str]]:
    """OUT's config.json, and the warnings about it."""
    model, packed = checkpoint.source.config, [weight for weight in planned if weight.format]
    groups, declared_for = {}, compressed_tensors.declared_activations(checkpoint.config)
    for weight in packed:
        assert weight.format is not None
        module = module_of(weight.name) or ""
        if checkpoint.config["quant_method"] == compressed_tensors.METHOD:
            declared = declared_for(module)
        else:
            with naming(f"cannot convert {weight.name}"):
                declared = compressed_tensors.dynamic_activations(weight.activations)
        groups[module] = compressed_tensors.describe_group(weight.format, declared)
    remarks = loader_warnings(planned, model, stock=True)

    dense = ((weight.name, weight.spec) for weight in planned if not weight.format)
    config = compressed_tensors.write_groups(groups, roles.ignore_list(dense, model), model)
    config["producer"] = {"name": f"{PRODUCER} convert", "version": __version__}
    scales = [weight.stored[weight.keys["weight_scale"]].dtype for weight in packed]
    if scales != (dtypes := [weight.spec.dtype for weight in packed]):
        if len(set(dtypes)) > 1:
            raise InputError("the weights differ in dtype, and their scales cannot say so")
        config["producer"]["dtype"] = dtype_name(dtypes[0])
    loaded = model_dtype(model, {})
    for dtype in sorted({d for d in scales if d in FLOATS and d != loaded}, key=str):
        remarks.append(
            f"The scales are {dtype_name(dtype)}, which stock loaders round to the model's dtype."
            f" To keep every weight, load it in {dtype_name(dtype)}, not {dtype_name(loaded)}."
        )
    return {**dense_config(checkpoint.source), "quantization_config": config}, remarks
