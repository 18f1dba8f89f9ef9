"""What loading a model and packing a live one share."""

import itertools
from typing import Any, NamedTuple

import torch

from weightpress.backends import Backend
from weightpress.checkpoint.dialects import native
from weightpress.checkpoint.io.source import Json
from weightpress.checkpoint.weights import StoredWeight, key_of
from weightpress.errors import InputError
from weightpress.formats.base import Spec
from weightpress.matmul import linear
from weightpress.matmul.dispatch import ACTIVATIONS
from weightpress.nn.embedding import Embedding
from weightpress.nn.linear import Linear
from weightpress.packed import Packed

DECLARED = "auto"  # as `activations`: whatever the checkpoint declares


def activations_of(weight: StoredWeight, asked: str | None) -> str | None:
    if asked != DECLARED:
        return asked
    if weight.activations not in (None, *ACTIVATIONS):
        raise InputError(
            f"the checkpoint declares {weight.activations}, which weightpress does not implement. "
            "Load it with activations=None to use its weights alone"
        )
    return weight.activations


class ModelLinear(Linear, torch.nn.Linear):  # type: ignore[misc]
    """Has the empty `weight` of our checkpoints. Model code also reads its dtype and device.

    It is a `torch.nn.Linear` so that PEFT will wrap it.
    """

    def __init__(self, *args: Any, dtype: torch.dtype, transposed: bool, **options: Any) -> None:
        super().__init__(*args, **options)
        self.transposed = transposed
        self.register_buffer("weight", torch.empty(0, dtype=dtype, device=self._prepared.device))


class ModelEmbedding(Embedding):
    """Has an empty `weight`, as `ModelLinear` does, whose dtype is that of its output."""

    weight: torch.Tensor
    transposed, activations = False, None

    def __init__(self, packed: Packed, like: Any, backend: Backend) -> None:
        super().__init__(packed, backend=backend)
        self.padding_idx = like.padding_idx
        empty = torch.empty(0, dtype=like.weight.dtype, device=packed.device)
        self.register_buffer("weight", empty)

    @property
    def _prepared(self) -> Any:
        return self.packed._prepared

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input).to(self.weight.dtype)


class TiedHead(torch.nn.Module):
    """Multiplies by an embedding's table. Only the embedding moves or saves that."""

    embedding: ModelEmbedding

    def __init__(self, embedding: ModelEmbedding, bias: torch.nn.Parameter | None) -> None:
        super().__init__()
        vars(self)["embedding"] = embedding
        self.out_features, self.in_features = embedding.num_embeddings, embedding.embedding_dim
        self.register_parameter("bias", bias)
        self.register_buffer("weight", embedding.weight.clone(), persistent=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        table, bias = self.embedding.packed, self._parameters["bias"]
        return linear(input, table.prepared, bias, backend=table.backend)


class TokenTable(NamedTuple):
    """The names of a model's input embedding, and of the heads that are tied to it."""

    name: str
    heads: list[str]


def token_table(model: Any) -> TokenTable | None:
    """None unless our modules can take the places of the embedding and of all its heads."""
    try:
        table = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    if type(table) is not torch.nn.Embedding or table.max_norm or "forward" in vars(table):
        return None
    name, *others = [n for n, m in model.named_modules(remove_duplicate=False) if m is table]
    key = key_of(name, "weight")
    tied = {k for k, p in model.named_parameters(remove_duplicate=False) if p is table.weight}
    if table.weight.is_meta:  # transformers has yet to tie them
        for pair in getattr(model, "all_tied_weights_keys", {}).items():
            if key in pair:
                tied.update(pair)
    heads = sorted(k.rpartition(".")[0] for k in tied - {key})
    fits = all(is_linear(h) and not is_conv1d(h) for h in map(model.get_submodule, heads))
    return TokenTable(name, heads) if fits and not others else None


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: torch.nn.Module) -> bool:
    """Whether the module computes `x @ W.T + bias` and no more, so that ours can take its place."""
    kind = type(module)
    plain = kind.forward is torch.nn.Linear.forward or kind.__name__ == "FalconLinear"
    has_weight = isinstance(module._parameters.get("weight"), torch.Tensor)
    return (plain or is_conv1d(module)) and has_weight


def read_by_parents(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The layers that are not only called: their parents use their weights too."""
    read: set[torch.nn.Module] = set()
    for module in model.modules():
        if isinstance(module, torch.nn.MultiheadAttention | torch.nn.TransformerEncoderLayer):
            read.update(module.children())
        elif hasattr(module, "A_log"):  # a Mamba mixer
            read.update(m for name, m in module.named_children() if name in ("dt_proj", "x_proj"))
    return read


def describe_layers(layers: dict[str, ModelLinear | ModelEmbedding]) -> Json:
    """The `quantization_config` under which their state dicts make a checkpoint of ours."""
    weights = []
    for name, layer in layers.items():
        prepared = layer._prepared
        N, K = prepared.shape
        spec = Spec((K, N) if layer.transposed else (N, K), prepared.dtype)
        key, format = key_of(name, "weight"), prepared._format
        weights.append(
            StoredWeight(key, spec, format, layer.transposed, activations=layer.activations)
        )
    return native.write_config(weights)


def weight_bytes(model: torch.nn.Module) -> int:
    """The memory of all parameters and buffers, shared ones counted once."""
    storages = (t.untyped_storage() for t in itertools.chain(model.parameters(), model.buffers()))
    return sum({(s.device, s.data_ptr()): s.nbytes() for s in storages}.values())
