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
    """Whether it is a block of fused experts that ours can replace, or is ours."""
    module = vars(module).get("original", module)
    common = all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))
    plain = common and not getattr(module, "has_post_expert_norm", False)
    return plain or is_batched_experts(module)


def is_batched_experts(module: torch.nn.Module) -> bool:
    """Llama 4's experts, which lack transformers' common interface: each gets every token."""
    return type(vars(module).get("original", module)).__name__ == "Llama4TextExperts"


def is_transposed(experts: Any) -> bool:
    """Whether the block holds [experts, K, N]."""
    experts = vars(experts).get("original", experts)
    return is_batched_experts(experts) or bool(experts.is_transposed)


def expert_projections(experts: Any) -> tuple[str, str]:
    """The names of the block's two stacks of weights."""
    experts = vars(experts).get("original", experts)
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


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
