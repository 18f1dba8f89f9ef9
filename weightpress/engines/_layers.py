"""The packed modules that `load_model` and `pack_model` put into a model. Pickles name them."""

import itertools
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.engines import _peft
from weightpress.engines._experts import ModelExperts
from weightpress.formats.int_packed import Int8
from weightpress.matmul import linear
from weightpress.matmul.dispatch import ACTIVATIONS
from weightpress.nn.embedding import Embedding
from weightpress.nn.empty_weight import HasEmptyWeight
from weightpress.nn.linear import Linear
from weightpress.packed import Packed, wrap
from weightpress.placeholder import prepare_or_reserve
from weightpress.planning.plan import ModelWeight
from weightpress.planning.token_table import TokenTable
from weightpress.specs import Spec

DECLARED = "auto"  # as `activations`: whatever the checkpoint declares


def activations_of(weight: ModelWeight, asked: str | None) -> str | None:
    """The kind that a loaded layer uses, when the caller has `asked` for this one."""
    if asked != DECLARED:
        return asked
    return weight.activations if weight.activations in ACTIVATIONS else None


def _empty_weight(like: Any, packed: Packed) -> torch.Tensor:
    return torch.empty(0, dtype=like.weight.dtype, device=packed.device)


class ModelLinear(Linear, HasEmptyWeight, torch.nn.Linear):  # type: ignore[misc, override]
    """A packed linear layer with an empty `weight`, whose dtype and device model code reads.

    It is a `torch.nn.Linear` so that PEFT will wrap it.
    """

    def __init__(
        self, packed: Packed, like: Any, transposed: bool, activations: str | None, backend: Backend
    ) -> None:
        """`like` is the module that this one replaces, and gives the bias and the dtype."""
        bias = like._parameters.get("bias")
        super().__init__(packed, bias, activations=activations, backend=backend)
        self.transposed = transposed
        self.register_buffer("weight", _empty_weight(like, packed))
        _peft.watch()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _peft.watch()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        ours, layer = f"{prefix}packed.", self._prepared
        state = self._from_peer_layout(state, prefix)
        tensors = {k.removeprefix(ours): t for k, t in state.items() if k.startswith(ours)}
        # Stored state dicts have a W8A8 layer as `int8`, where the plan chooses `int8-plain`.
        if layer.format == "int8-plain" and {"weight_packed", "weight_scale"} <= tensors.keys():
            groups = tensors["weight_scale"].shape[-1]
            size = self.in_features // groups if groups > 1 else None
            format = Int8(group_size=size, symmetric="weight_zero_point" not in tensors)
            packed = wrap(format, tensors, Spec(tuple(layer.shape), layer.dtype))
            self._set_weight(prepare_or_reserve(packed.to(layer.device), self.backend))
        super()._load_from_state_dict(state, prefix, *rest)

    def _from_peer_layout(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """A peer's checkpoint has the format's tensors with no `packed.` before their names."""
        if any(key.startswith(f"{prefix}packed") for key in state):
            return state
        layer = self._prepared
        parts = layer._format.specs(Spec(tuple(layer.shape), layer.dtype))
        # Exact shapes, since these do not name their format: int8's could pass for an old int7.
        found = {part: getattr(state.get(prefix + part), "shape", None) for part in parts}
        if any(found[k] != spec.shape for k, spec in parts.items() if "quant_state" not in k):
            return state
        names = {prefix + part: f"{prefix}packed.{part}" for part in parts}
        empty = state[next(iter(names))].new_empty(0, dtype=self.weight.dtype)
        return {names.get(key, key): t for key, t in state.items()} | {f"{prefix}weight": empty}


class ModelEmbedding(Embedding, HasEmptyWeight):
    """A packed token embedding. Its output has the dtype of its empty `weight`."""

    transposed, activations = False, None
    scale: float | None = None  # by which Gemma multiplies the rows

    def __init__(self, packed: Packed, like: Any, backend: Backend) -> None:
        super().__init__(packed, backend=backend)
        self.padding_idx, self.scale = like.padding_idx, getattr(like, "scalar_embed_scale", None)
        # A model takes its dtype and device from its first parameter, and OLMo has no other.
        self.register_parameter("weight", torch.nn.Parameter(_empty_weight(like, packed), False))

    @property
    def _prepared(self) -> Any:
        return self.packed._prepared

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = super().forward(input).to(self.weight.dtype)
        return rows if self.scale is None else rows * rows.new_full((), self.scale)


class TiedHead(HasEmptyWeight):
    """An output head that multiplies by an embedding's packed table, which the embedding owns."""

    embedding: ModelEmbedding

    def __init__(self, embedding: ModelEmbedding, bias: torch.nn.Parameter | None) -> None:
        super().__init__()
        vars(self)["embedding"] = embedding
        self.out_features, self.in_features = embedding.num_embeddings, embedding.embedding_dim
        self.register_parameter("bias", bias)
        self.register_buffer("weight", embedding.weight.new_empty(0), persistent=False)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        table, bias = self.embedding.packed, self._parameters["bias"]
        return linear(input, table.prepared, bias, backend=table.backend)


PackedModule = ModelLinear | ModelEmbedding | ModelExperts


def is_packed(model: torch.nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def table_modules(
    model: Any, table: TokenTable, packed: Packed, backend: Backend
) -> dict[str, Any]:
    """The modules that replace the embedding and its heads, by name."""
    embedding = ModelEmbedding(packed, model.get_submodule(table.name), backend)
    heads = {head: TiedHead(embedding, model.get_submodule(head).bias) for head in table.heads}
    return {table.name: embedding, **heads}


def weight_bytes(model: torch.nn.Module) -> int:
    """The memory of all parameters and buffers, shared ones counted once."""
    storages = (t.untyped_storage() for t in itertools.chain(model.parameters(), model.buffers()))
    return sum({(s.device, s.data_ptr()): s.nbytes() for s in storages}.values())
