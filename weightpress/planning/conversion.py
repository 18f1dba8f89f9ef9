"""Makes the `Plan` of `convert`: for each quantized weight, a format that holds the same values."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from weightpress.errors import InputError, error_context
from weightpress.formats.base import Format
from weightpress.formats.registry import make_format
from weightpress.packed import Packed
from weightpress.planning.plan import ModelWeight, Plan
from weightpress.planning.recoding import target_of
from weightpress.specs import Spec


def plan_conversion(
    weights: Sequence[ModelWeight],
    load: Callable[[ModelWeight], Packed],
    name: str | None,
    group_size: int | None,
) -> Plan:
    """A weight that is only sparse becomes dense. By default the others keep their widths."""
    targets: dict[str, tuple[Format, torch.dtype]] = {}
    for weight in (weight for weight in weights if weight.format):
        packed = load(weight)
        with error_context(f"cannot convert {weight.name}"):
            if target := target_of(packed, name, group_size):
                targets[weight.name] = target
                if weight.transposed or weight.stacked:
                    raise InputError("compressed-tensors holds only the weights of linear layers")

    # Layers that engines fuse must agree on having zero points.
    options = {name: format.options for name, (format, _) in targets.items()}
    asymmetric = {
        w.format_group for w in weights if options.get(w.name, {}).get("symmetric") is False
    }
    planned = []
    for weight in weights:
        new = ModelWeight(weight.name, weight.spec)
        if weight.name in targets:
            format, scale_dtype = targets[weight.name]
            if weight.format_group in asymmetric and "symmetric" in format.options:
                format = make_format(format.name, format.options | {"symmetric": False})
            parts = format.specs(Spec(weight.spec.shape, scale_dtype))
            new = replace(new, format=format, parts=parts, activations=weight.activations)
        planned.append(new)
    return Plan(planned)
