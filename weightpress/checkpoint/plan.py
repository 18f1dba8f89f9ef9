"""Decides, before anything is written, the output's tensors and its config."""

from dataclasses import dataclass

from weightpress._version import __version__
from weightpress.checkpoint.dialects import bitsandbytes, compressed_tensors, gptq_awq, native
from weightpress.checkpoint.dialects.compressed_tensors import formats as ct_formats
from weightpress.checkpoint.dialects.loader_compatibility import loader_warnings
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.reader import COPIED_BY, PRODUCER, dense_config
from weightpress.checkpoint.weights import StoredWeight, module_of
from weightpress.formats.awq import Awq
from weightpress.formats.base import dtype_name
from weightpress.formats.gptq import Gptq
from weightpress.planning import pruning, roles
from weightpress.planning.planner import Measure, choose_weights, hides_dtype
from weightpress.planning.request import Request


@dataclass(frozen=True)
class Plan:
    weights: list[StoredWeight]
    config: Json  # OUT's whole config.json
    notes: list[str]
    warnings: list[str]


def make_plan(source: Source, request: Request, measure: Measure | None) -> Plan:
    chosen = choose_weights(source, request, measure)
    weights, notes, warnings = chosen.weights, chosen.notes, chosen.warnings
    packed = [weight for weight in weights if weight.format]
    producer: Json = {"name": PRODUCER, "version": __version__}
    if not packed:
        return Plan(weights, {**source.config, COPIED_BY: producer}, notes, warnings)

    if chosen.stock and any(hides_dtype(weight.format) for weight in packed if weight.format):
        producer["dtype"] = dtype_name(packed[0].spec.dtype)
    config = _stock_config(weights, source.config) if chosen.stock else native.write_config(weights)
    config["producer"] = producer
    if request.pruning:
        producer["prune"] = request.pruning.amount
        warnings.append(pruning.WARNING)
    warnings += loader_warnings(weights, source.config, chosen.stock)
    return Plan(weights, {**dense_config(source), "quantization_config": config}, notes, warnings)


def _stock_config(weights: list[StoredWeight], model: Json) -> Json:
    dense = [(weight.name, weight.spec) for weight in weights if not weight.format]
    packed = {module_of(weight.name) or "": weight for weight in weights if weight.format}
    groups = {
        module: compressed_tensors.describe_group(
            w.format, compressed_tensors.dynamic_activations(w.activations)
        )
        for module, w in packed.items()
        if w.format and w.format.name in ct_formats.NAMES
    }
    if groups:
        return compressed_tensors.write_groups(groups, roles.ignore_list(dense, model), model)
    matrices = (name for name, spec in dense if len(spec.shape) == 2)
    spared = [module for name in matrices if (module := module_of(name))]
    first = next(iter(packed.values()))
    if isinstance(first.format, Gptq | Awq):
        return gptq_awq.write_config(first.format, list(packed), spared)
    patterns = [name.removeprefix("re:") for name in roles.ignore_list(dense, model)]
    return bitsandbytes.write_config(first.spec.dtype, [*spared, *patterns])
