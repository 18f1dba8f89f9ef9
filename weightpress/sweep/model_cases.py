"""The cases of `weightpress tune MODEL`: each distinct layer, found from the headers alone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from weightpress.checkpoint.io.source import Location
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.errors import InputError
from weightpress.matmul import dispatch
from weightpress.planning import roles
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
    checkpoint = open_checkpoint(src, headers_only=True)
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
    if not cases:
        raise InputError(f"{checkpoint.source.name} has no layer to tune; name a --format")
    return list(dict.fromkeys(cases))
