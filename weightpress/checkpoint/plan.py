"""Decides, before anything is written, the output's tensors and its config."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from weightpress._version import __version__
from weightpress.checkpoint import bnb, ct, gptq, layers, native, pruning
from weightpress.checkpoint.loaders import loader_warnings
from weightpress.checkpoint.reader import COPIED_BY, PRODUCER, dense_config
from weightpress.checkpoint.request import Request
from weightpress.checkpoint.selection import choose_weights, hides_dtype
from weightpress.checkpoint.source import Json, Source
from weightpress.checkpoint.weights import Weight, module_of
from weightpress.errors import InputError
from weightpress.formats.base import Format, dtype_name
from weightpress.formats.stock import StockFormat
from weightpress.formats.transposed import Transposed


@dataclass(frozen=True)
class Plan:
    weights: list[Weight]
    config: Json  # OUT's whole config.json
    notes: list[str]
    warnings: list[str]


def make_plan(
    source: Source, request: Request, load: Callable[[Weight], torch.Tensor] | None
) -> Plan:
    chosen = choose_weights(source, request, load)
    weights, format, notes, warnings = chosen.weights, chosen.format, chosen.notes, chosen.warnings
    producer: Json = {"name": PRODUCER, "version": __version__}
    if not any(weight.format for weight in weights):
        return Plan(weights, {**source.config, COPIED_BY: producer}, notes, warnings)

    if chosen.stock:
        if hides_dtype(format):
            producer["dtype"] = dtype_name(next(w.spec.dtype for w in weights if w.format))
        config = _stock_config(format, weights, source.config, request.activations)
    elif request.activations:
        raise InputError("activations cannot be declared for GPT-2's Conv1D layers")
    else:
        config = native.write_config(weights)
    config["producer"] = producer
    if request.pruning:
        producer["prune"] = request.pruning.amount
        warnings.append(pruning.WARNING)
    warnings += loader_warnings(format, weights, source.config, chosen.stock, request.activations)
    return Plan(weights, {**dense_config(source), "quantization_config": config}, notes, warnings)


def _stock_config(format: Format, weights: list[Weight], model: Json, activations: bool) -> Json:
    dense = [(weight.name, weight.spec) for weight in weights if not weight.format]
    if isinstance(format, StockFormat):
        return ct.write_config(format, layers.ignore_list(dense, model), activations)
    packed = [weight for weight in weights if weight.format]
    spared = [
        module for name, spec in dense if len(spec.shape) == 2 and (module := module_of(name))
    ]
    if isinstance(format, Transposed):
        return gptq.write_config(format, [module_of(w.name) or "" for w in packed], spared)
    return bnb.write_config(packed[0].spec.dtype, spared)
