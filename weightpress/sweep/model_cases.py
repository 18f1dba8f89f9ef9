"""The cases of `weightpress tune MODEL`: each distinct layer, found from the headers alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from weightpress.checkpoint.io.source import Address, Location
from weightpress.checkpoint.reader import Checkpoint, checkpoint_of, open_any
from weightpress.errors import InputError
from weightpress.formats.registry import make_format
from weightpress.matmul import dispatch
from weightpress.nn.experts import GroupedLinear
from weightpress.nn.linear import Linear
from weightpress.planning import roles
from weightpress.planning.components import is_packable
from weightpress.planning.experts import count_experts, find_blocks
from weightpress.planning.inventory import inventory_of_files
from weightpress.planning.plan import ModelWeight
from weightpress.planning.planner import make_plan
from weightpress.planning.request import make_request
from weightpress.specs import FLOATS, Spec
from weightpress.sweep.cases import Case, shape_cases


def model_cases(
    src: Location,
    format: str | None,
    options: dict[str, Any],
    batch: Sequence[int],
    activations: str | None,
    fused: bool,
) -> list[Case]:
    """Encode, decode and a matmul for each M in `batch`, in the formats that `compress` would plan.

    A compressed model keeps its own formats, unless `format` or `options` asks for others.
    `fused` joins q/k/v and gate/up into one matmul each.
    """
    at = src if isinstance(src, Address) else Address(src)
    source = open_any(replace(at, pipeline=True), headers_only=True)
    models = [s for name, s in source.components.items() if is_packable(name, source.config)]
    if not (format or options):  # what a compressed pipeline has left dense runs no kernel of ours
        models = [model for model in models if checkpoint_of(model).config] or models
    cases = [
        case
        for model in (models if source.components else [source])
        for case in _cases_of(checkpoint_of(model), format, options, batch, activations, fused)
    ]
    if not cases:
        raise InputError(f"{source.name} has no layer to tune; name a --format")
    return list(dict.fromkeys(cases))


def live_cases(
    model: torch.nn.Module,
    batch: Sequence[int],
    activations: str | None,
    format: str | None,
    options: dict[str, Any],
) -> list[Case]:
    """The matmuls of a model's packed layers, by default in their own formats.

    With experts, `batch` counts the rows of all.
    """
    asked = make_format(format or "int4", options) if format or options else None
    cases = []
    for layer in model.modules():
        if isinstance(layer, Linear | GroupedLinear):
            ready, kind = layer._prepared, activations or layer.activations
            spec = Spec((layer.out_features, layer.in_features), ready.dtype)
            experts = layer.experts if isinstance(layer, GroupedLinear) else 0
            x_dtype = getattr(layer._buffers.get("weight"), "dtype", None)
            chosen = asked or ready._format
            cases += [Case("matmul", chosen, spec, M, kind, experts, x_dtype) for M in batch]
    if not cases:
        raise InputError(f"{type(model).__name__} has no packed layer; call pack_model first")
    return cases


def _cases_of(
    checkpoint: Checkpoint,
    format: str | None,
    options: dict[str, Any],
    batch: Sequence[int],
    activations: str | None,
    fused: bool,
) -> list[Case]:
    weights: list[ModelWeight] = [*checkpoint.weights.values()]
    config, specs = checkpoint.source.config, {weight.name: weight.spec for weight in weights}
    if format or options or not checkpoint.config:
        request = make_request(format or "int4", options, None, (), None)
        inventory = inventory_of_files(checkpoint.source.name, specs, config)
        weights = make_plan(inventory, request, None).weights

    def matmuls(parts: list[ModelWeight], experts: int = 0, top_k: int = 1) -> list[Case]:
        """The cases of the matrix that `parts` join into. Each token goes to `top_k` experts."""
        first, N = parts[0], sum(part.matrix.shape[0] for part in parts)
        assert first.format is not None
        shape = (N // experts if first.stacked else N, first.matrix.shape[1])
        declared = first.activations if first.activations in dispatch.ACTIVATIONS else None
        spec, kind = Spec(shape, first.spec.dtype), activations or declared
        return [Case("matmul", first.format, spec, M * top_k, kind, experts) for M in batch]

    cases, blocks = [], find_blocks(weights).values()
    expert_names = {weight.name for block in blocks for weight in block.weights}
    layers: dict[tuple[str, ...], list[ModelWeight]] = defaultdict(list)
    for weight in weights:
        if weight.format and len(weight.matrix.shape) == 2 and weight.spec.dtype in FLOATS:
            cases += shape_cases(weight.format, weight.matrix, (), None)
            if weight.name not in expert_names:
                layers[roles.sibling_key(weight.name) if fused else (weight.name,)].append(weight)
    for parts in layers.values():
        cases += matmuls(parts)
    top_k = config.get("num_experts_per_tok")
    for block in blocks:
        for side in (block.first, block.down):
            cases += matmuls(side[0], count_experts(side), top_k if type(top_k) is int else 2)
    return cases
