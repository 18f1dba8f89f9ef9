"""Takes the place of transformers' modules of fused experts."""

from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.nn.experts import GroupedLinear, forward_experts
from weightpress.stacks import Stack


def _first(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def sizes_of(module: Any) -> tuple[int, int, int]:
    """The number of experts, and the hidden and the inner size."""
    count, a, b = module.down_proj.shape
    return (count, b, a) if module.is_transposed else (count, a, b)


class ModelExperts(torch.nn.Module):
    """A block of packed experts. It keeps the original module, emptied, for its activation.

    Until `fill`, the buffer `room` tells `device_map` how much memory the block will take.
    """

    original: Any
    room: torch.Tensor

    def __init__(self, original: Any, nbytes: int) -> None:
        super().__init__()
        vars(self)["original"] = original
        self.num_experts = sizes_of(original)[0]
        self._biases = f"{_first(original)}_bias", "down_proj_bias"
        for name in self._biases:
            self.register_parameter(name, original._parameters.get(name))
        original._parameters.clear()
        room = torch.empty(nbytes, dtype=torch.uint8, device="meta")
        self.register_buffer("room", room, persistent=False)

    @property
    def transposed(self) -> bool:
        """Whether the dense model holds [experts, K, N]."""
        return bool(self.original.is_transposed)

    def projections(self) -> dict[str, GroupedLinear]:
        """The packed layers, by the names of the parameters that they replace."""
        return {_first(self.original): self.first, "down_proj": self.down}

    def fill(self, first: Stack, down: Stack, activations: str | None, backend: Backend) -> None:
        del self.room
        self.first = GroupedLinear(first, activations, backend)
        self.down = GroupedLinear(down, activations, backend)

    def forward(self, hidden_states: torch.Tensor, *routing: Any, **named: Any) -> torch.Tensor:
        # Models differ in the names and the order of these two arguments.
        topk_ids, topk_weights = sorted((*routing, *named.values()), key=torch.is_floating_point)
        gate = self.original._apply_gate if self.original.has_gate else self.original.act_fn
        biases = getattr(self, self._biases[0]), getattr(self, self._biases[1])
        return forward_experts(
            hidden_states, topk_ids, topk_weights, self.first, gate, self.down, biases
        )
