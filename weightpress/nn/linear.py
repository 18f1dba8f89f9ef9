"""`Linear`: a layer that computes from a packed weight."""

from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.matmul.dispatch import check_activations, check_bias
from weightpress.matmul.operator import call
from weightpress.nn.holder import Holder
from weightpress.packed import Packed, require_tensor
from weightpress.prepared import Prepared


class Linear(Holder):
    """Like `torch.nn.Linear`, with a frozen weight that stays packed.

    A state dict holds its storage format, as `packed.<name>`, and names it in `packed_format`.
    """

    _prefix, _format_key = "packed.", "packed_format"
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        packed: Packed | Prepared,
        bias: torch.Tensor | None = None,
        *,
        activations: str | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(packed, backend)
        check_activations(self._prepared._layout, activations)
        self.activations = activations
        self.out_features, self.in_features = self._prepared.shape
        if bias is not None:
            waits = not self._key and isinstance(bias, torch.Tensor)  # for a state dict, on meta
            check_bias(bias if waits else require_tensor(bias, "bias"), self.out_features)
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        buffers: dict[str, Any] = self._buffers  # quicker than attributes
        tensors = [buffers[name] for name in self._names]
        try:
            bias = self._parameters["bias"]
        except KeyError:  # it is parametrized, or this is a replica
            bias = self.bias
        return call(input, bias, tensors, self._key, self.activations, self.backend)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        rounding = f", activations={self.activations}" if self.activations else ""
        return f"{sizes}, bias={self.bias is not None}, format={self._prepared.format}{rounding}"
