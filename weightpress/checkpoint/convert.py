"""`convert`: a quantized checkpoint in, the same weights as current compressed-tensors out."""

import warnings
from dataclasses import replace

import torch

from weightpress._version import __version__
from weightpress.backends import Backend, resolve_backend, resolve_device
from weightpress.bits import same_bits
from weightpress.checkpoint import ct, layers
from weightpress.checkpoint.loaders import loader_warnings
from weightpress.checkpoint.output import require_free, write_checkpoint
from weightpress.checkpoint.reader import PRODUCER, Checkpoint, dense_config, open_checkpoint
from weightpress.checkpoint.recoding import recode, target_of
from weightpress.checkpoint.report import Progress, Report, describe, tracked
from weightpress.checkpoint.settings import model_dtype
from weightpress.checkpoint.source import Json, Location
from weightpress.checkpoint.weights import Weight, module_of, naming, place
from weightpress.errors import InputError, WeightpressError
from weightpress.formats.base import FLOATS, Spec, dtype_name
from weightpress.formats.registry import FORMATS, make_format
from weightpress.formats.stock import StockFormat
from weightpress.ops import decode


def convert(
    src: Location,
    out: Location,
    format: str | None = None,
    *,
    group_size: int | None = None,
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the quantized `src` to the new or empty folder `out`, changing no decoded weight.

    By default each layer keeps its width and its groups. `group_size` may split those.
    """
    if format is not None and not isinstance(make_format(format, {}), StockFormat):
        known = ", ".join(name for name, cls in FORMATS.items() if issubclass(cls, StockFormat))
        raise InputError(
            f"convert writes compressed-tensors, which has no {format}; it has {known}"
        )
    folder = require_free(out)
    device = resolve_device(device)
    backend = resolve_backend(backend, device)
    checkpoint = open_checkpoint(src)
    planned = _plan(checkpoint, format, group_size)
    config, remarks = _configure(checkpoint, planned)
    for remark in remarks:
        warnings.warn(remark, stacklevel=2)

    source = checkpoint.source
    with write_checkpoint(folder, source, config, [w.stored for w in planned]) as slots:
        for weight in tracked(planned, progress):
            original = checkpoint.weights[weight.name]
            if isinstance(weight.format, StockFormat):
                before = checkpoint.packed(original).to(device)
                after = recode(before, weight.format)
                if not same_bits(decode(after, backend=backend), decode(before, backend=backend)):
                    raise WeightpressError(f"tensor {weight.name} would not decode as it did")
                for part, tensor in after.tensors.items():
                    slots[weight.keys[part]].write(tensor)
                for key in weight.stored.keys() - weight.keys.values():
                    slots[key].write(source.slots[key].read())
            else:
                slots[weight.name].write(checkpoint.dense(original, backend, device))
    rows = tuple(describe(weight, 0.0) for weight in planned)
    return Report(rows, backend, str(device), warnings=tuple(remarks))


def _plan(checkpoint: Checkpoint, name: str | None, group_size: int | None) -> list[Weight]:
    targets: dict[str, tuple[StockFormat, torch.dtype]] = {}
    for weight in checkpoint.weights.values():
        if weight.format is None:
            continue
        packed = checkpoint.packed(weight)
        with naming(f"cannot convert {weight.name}"):
            if not (found := target_of(packed, name, group_size)):
                continue
            if weight.transposed:
                raise InputError("compressed-tensors holds only the weights of linear layers")
        targets[weight.name] = found
    if not targets:
        raise InputError(f"{checkpoint.source.name} holds no quantized weight; use compress")

    # Layers that engines fuse must agree on having zero points.
    offset = {layers.fusion_key(n) for n, (format, _) in targets.items() if format.has_zero_point}
    planned = []
    for weight in checkpoint.weights.values():
        if weight.name not in targets:
            planned.append(Weight.dense(weight.name, weight.spec))
            continue
        format, scales = targets[weight.name]
        if layers.fusion_key(weight.name) in offset and "symmetric" in format.options:
            format = type(format)(**format.options | {"symmetric": False})
        parts = format.specs(Spec(weight.spec.shape, scales))
        new = place(weight.name, weight.spec, format, parts)
        new.stored.update(
            {k: s for k, s in weight.stored.items() if k not in weight.keys.values() and s.numel}
        )
        planned.append(replace(new, activations=weight.activations))
    return planned


def _configure(checkpoint: Checkpoint, planned: list[Weight]) -> tuple[Json, list[str]]:
    """OUT's config.json, and the warnings about it."""
    model, packed = checkpoint.source.config, [weight for weight in planned if weight.format]
    groups, remarks = {}, []
    for weight in packed:
        assert isinstance(weight.format, StockFormat)
        module = module_of(weight.name) or ""
        if checkpoint.config["quant_method"] == ct.METHOD:
            declared = ct.declared_activations(checkpoint.config, module)
        else:
            with naming(f"cannot convert {weight.name}"):
                declared = ct.dynamic_activations(weight.activations)
        groups[module] = ct.describe_group(weight.format, declared)
    for format in dict.fromkeys(weight.format for weight in packed if weight.format):
        alike = [weight for weight in packed if weight.format == format]
        remarks += loader_warnings(format, alike, model, True, bool(alike[0].activations))

    dense = ((weight.name, weight.spec) for weight in planned if not weight.format)
    config = ct.write_groups(groups, layers.ignore_list(dense, model))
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
