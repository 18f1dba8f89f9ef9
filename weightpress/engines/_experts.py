"""Takes the place of transformers' modules of fused experts."""

from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.nn.experts import GroupedLinear, forward_experts
from weightpress.planning.modules import expert_projections, is_transposed
from weightpress.stacks import Stack


def sizes_of(module: Any) -> tuple[int, int, int]:
    """The number of experts, and the hidden and the inner size."""
    count, a, b = module.down_proj.shape
    return (count, b, a) if is_transposed(module) else (count, a, b)


class ModelExperts(torch.nn.Module):
    """A block of packed experts. It keeps the original module, emptied, for its activation."""

    original: Any

    def __init__(
        self, original: Any, first: Stack, down: Stack, activations: str | None, backend: Backend
    ) -> None:
        super().__init__()
        vars(self)["original"] = original
        self.num_experts = sizes_of(original)[0]
        self.first = GroupedLinear(first, activations, backend)
        self.down = GroupedLinear(down, activations, backend)
        self._biases = tuple(f"{name}_bias" for name in expert_projections(original))
        for name in self._biases:
            self.register_parameter(name, original._parameters.get(name))
        original._parameters.clear()

    @property
    def transposed(self) -> bool:
        """Whether the dense model holds [experts, K, N]."""
        return is_transposed(self.original)

    def projections(self) -> dict[str, GroupedLinear]:
        """The packed layers, by the names of the parameters that they replace."""
        return dict(zip(expert_projections(self.original), (self.first, self.down), strict=True))

    def forward(self, hidden_states: torch.Tensor, *routing: Any, **named: Any) -> torch.Tensor:
        if not routing and not named:  # Llama 4 has routed the tokens already
            return self._forward_batched(hidden_states.flatten(0, -2))
        # Models differ in the names and the order of these two arguments.
        topk_ids, topk_weights = sorted((*routing, *named.values()), key=torch.is_floating_point)
        gate = self.original._apply_gate if self.original.has_gate else self.original.act_fn
        biases = getattr(self, self._biases[0]), getattr(self, self._biases[1])
        return forward_experts(
            hidden_states, topk_ids, topk_weights, self.first, gate, self.down, biases
        )

    def _forward_batched(self, x: torch.Tensor) -> torch.Tensor:
        """`x` has the same number of rows for each expert, in their order."""
        counts = torch.arange(1, self.num_experts + 1, dtype=torch.int32, device=x.device)
        ends = counts * (x.shape[0] // self.num_experts)
        gate, up = self.first(x, ends, None).chunk(2, -1)
        y: torch.Tensor = self.down(up * self.original.act_fn(gate), ends, None)
        return y
