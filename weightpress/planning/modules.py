"""What the modules of a torch model are, and which of them ours can replace."""

from collections import defaultdict
from typing import Any

import torch


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: torch.nn.Module) -> bool:
    """Whether the module computes `x @ W.T + bias` and no more, so that ours can take its place."""
    kind = type(module)
    plain = kind.forward is torch.nn.Linear.forward or kind.__name__ == "FalconLinear"
    has_weight = isinstance(module._parameters.get("weight"), torch.Tensor)
    return (plain or is_conv1d(module)) and has_weight


def is_experts(module: Any) -> bool:
    """Whether it is a block of fused experts with transformers' common interface, or wraps one."""
    module = vars(module).get("original", module)
    known = all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))
    return known and not getattr(module, "has_post_expert_norm", False)


def read_by_parents(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The layers whose parents use their weights directly, so that the weights must be dense."""
    read: set[torch.nn.Module] = set()
    for module in model.modules():
        if isinstance(module, torch.nn.MultiheadAttention | torch.nn.TransformerEncoderLayer):
            read.update(module.children())
        elif hasattr(module, "A_log"):  # a Mamba mixer
            read.update(m for name, m in module.named_children() if name in ("dt_proj", "x_proj"))
    return read


def tied_parameters(model: torch.nn.Module) -> dict[str, tuple[str, ...]]:
    """For each parameter that has several names, all of them."""
    names: dict[int, list[str]] = defaultdict(list)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    pending = getattr(model, "all_tied_weights_keys", {})  # transformers ties these after loading
    for name, parameter in parameters.items():
        origin = (
            parameters.get(pending.get(name, ""), parameter) if parameter.is_meta else parameter
        )
        names[id(origin)].append(name)
    return {name: tuple(group) for group in names.values() if len(group) > 1 for name in group}
