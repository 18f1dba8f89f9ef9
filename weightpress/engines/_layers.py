"""What loading a model and packing a live one share."""

import itertools
from typing import Any

import torch

from weightpress.checkpoint import native
from weightpress.checkpoint.source import Json
from weightpress.checkpoint.weights import Weight, key_of
from weightpress.formats.base import Spec
from weightpress.nn.linear import Linear


class ModelLinear(Linear, torch.nn.Linear):  # type: ignore[misc]
    """Has the empty `weight` of our checkpoints. Model code also reads its dtype and device.

    It is a `torch.nn.Linear` so that PEFT will wrap it.
    """

    def __init__(self, *args: Any, dtype: torch.dtype, transposed: bool, **options: Any) -> None:
        super().__init__(*args, **options)
        self.transposed = transposed
        self.register_buffer("weight", torch.empty(0, dtype=dtype, device=self._prepared.device))


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: torch.nn.Module) -> bool:
    """Whether the module computes `x @ W.T + bias` and no more, so that ours can take its place."""
    plain = (
        type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "FalconLinear"
    )
    return (plain or is_conv1d(module)) and isinstance(
        module._parameters.get("weight"), torch.Tensor
    )


def read_by_parents(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The layers that are not only called: their parents use their weights too."""
    read: set[torch.nn.Module] = set()
    for module in model.modules():
        if isinstance(module, torch.nn.MultiheadAttention | torch.nn.TransformerEncoderLayer):
            read.update(module.children())
        elif hasattr(module, "A_log"):  # a Mamba mixer
            read.update(m for name, m in module.named_children() if name in ("dt_proj", "x_proj"))
    return read


def describe_layers(layers: dict[str, ModelLinear]) -> Json:
    """The `quantization_config` under which their state dicts make a checkpoint of ours."""
    weights = []
    for name, layer in layers.items():
        prepared = layer._prepared
        spec = Spec(tuple(prepared.shape)[:: -1 if layer.transposed else 1], prepared.dtype)
        format, activations = prepared._format, layer.activations
        weights.append(
            Weight(key_of(name, "weight"), spec, format, layer.transposed, activations=activations)
        )
    return native.write_config(weights)


def weight_bytes(model: torch.nn.Module) -> int:
    """The memory of all parameters and buffers, shared ones counted once."""
    storages = (t.untyped_storage() for t in itertools.chain(model.parameters(), model.buffers()))
    return sum({(s.device, s.data_ptr()): s.nbytes() for s in storages}.values())
