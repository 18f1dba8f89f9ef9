"""The routed experts of a mixture-of-experts layer, computed from packed weights."""

from collections.abc import Callable

import torch

from weightpress.backends import Backend
from weightpress.matmul import grouped
from weightpress.matmul.dispatch import check_activations
from weightpress.nn.holder import Holder
from weightpress.stacks import Stack


class GroupedLinear(Holder):
    """One projection of all experts, as a module around `grouped_linear`."""

    _prefix, _format_key = "packed.", "packed_format"

    def __init__(self, stack: Stack, activations: str | None, backend: Backend) -> None:
        super().__init__(stack._rows, backend)
        check_activations(stack._rows._layout, activations)
        self.experts, self.out_features, self.in_features = stack.shape
        self.activations = activations

    def forward(
        self, x: torch.Tensor, ends: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        tensors = [self._buffers[name] for name in self._names]
        arguments = (self._key, self.out_features, self.activations, self.backend)
        return grouped.run(x, ends, bias, tensors, *arguments)

    def extra_repr(self) -> str:
        shape = [self.experts, self.out_features, self.in_features]
        return f"{shape}, format={self._prepared.format}"


def forward_experts(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    first: GroupedLinear,
    gate: Callable[[torch.Tensor], torch.Tensor],
    down: GroupedLinear,
    biases: tuple[torch.Tensor | None, torch.Tensor | None],
) -> torch.Tensor:
    """The weighted sum of `down(gate(first(x)))` over each token's experts, with no host sync.

    An id that is out of range, as for an expert on another rank, adds nothing.
    """
    count, top_k = first.experts, topk_ids.shape[1]
    expert_ids, order = torch.where(topk_ids < 0, count, topk_ids).flatten().sort(stable=True)
    experts = torch.arange(count, device=x.device, dtype=expert_ids.dtype)
    ends = torch.searchsorted(expert_ids, experts, right=True, out_int32=True)
    y = down(gate(first(x[order // top_k], ends, biases[0])), ends, biases[1])
    y = torch.empty_like(y).index_copy(0, order, y).view(-1, top_k, down.out_features)
    total: torch.Tensor = (y * topk_weights[..., None]).sum(1)
    return total.to(x.dtype)
