"""Linear layers, embeddings and heads in vLLM. Each rank cuts its part from the packed weight."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from weightpress.backends import Backend
from weightpress.checkpoint.reader import Checkpoint
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.engines._layers import activations_of
from weightpress.engines._parallel import JoinedLinear, cut_columns
from weightpress.engines._warm_up import warm_up
from weightpress.errors import InputError, error_context
from weightpress.matmul.dispatch import LARGEST_BUCKET
from weightpress.nn.linear import Linear
from weightpress.nn.lookup import look_up
from weightpress.prepared import Prepared, prepare


class PackedReader(NamedTuple):
    checkpoint: Checkpoint
    backend: Backend
    activations: str | None
    most_tokens: int  # in one forward pass

    def prepared(self, weight: StoredWeight, device: torch.device) -> Prepared:
        return prepare(self.checkpoint.packed(weight).to(device), backend=self.backend)

    def warm_up(
        self, forward: Callable[[torch.Tensor], object], width: int, like: torch.Tensor
    ) -> None:
        warm_up(forward, width, like, self.most_tokens, self.backend)


def empty_weight(dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """Model code reads the dtype and device of a layer's `weight`."""
    return torch.nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)


class LinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Some models rearrange a weight as they load it, which ours would miss.

    So in each weight's place vLLM loads a probe with no data, which must arrive untouched.
    """

    def __init__(self, reader: PackedReader, weights: list[StoredWeight]) -> None:
        self._reader, self.weights = reader, weights
        self._awaited: dict[int, torch.Tensor] = {}

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        self._width, self._heights = input_size_per_partition, list(output_partition_sizes)
        layer.weight = empty_weight(params_dtype)
        layer.weight.weight_loader = self._receive

    def probes(self) -> Iterator[tuple[str, torch.Tensor]]:
        for number, weight in enumerate(self.weights):
            N, K = weight.matrix.shape
            probe = self._awaited[number] = torch.zeros(N, 1, device="cpu").expand(N, K)
            yield weight.name, weight.orient(probe)

    def _receive(self, _: Any, tensor: torch.Tensor, shard: Any = None) -> None:
        number = {"q": 0, "k": 1, "v": 2}.get(shard, shard) if len(self.weights) > 1 else 0
        if (probe := self._awaited.get(number)) is not None and tensor.is_set_to(probe):
            del self._awaited[number]

    def _spans(self, layer: Any) -> list[tuple[int, int, int]]:
        """For each part: its weight's number, and this rank's first row there and its rows."""
        sizes = list(getattr(layer, "output_sizes", [layer.output_size]))
        if isinstance(layer, QKVParallelLinear):  # a few heads of k and v serve several ranks
            sizes[1:] = [size // layer.num_kv_head_replicas for size in sizes[1:]]
        fused = len(self.weights) == 1
        needed = [[N, layer.input_size] for N in ([sum(sizes)] if fused else sizes)]
        if (found := [list(weight.matrix.shape) for weight in self.weights]) != needed:
            raise InputError(f"the model needs {needed}, got {found}")
        spans = []
        parts = zip(accumulate([0, *sizes]), sizes, self._heights, strict=False)
        for number, (top, size, height) in enumerate(parts):
            start = layer.tp_rank // (layer.tp_size * height // size) * height
            spans.append((0, top + start, height) if fused else (number, start, height))
        return spans

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed"):
            return
        reader, device = self._reader, layer.weight.device
        with error_context(f"tensor {self.weights[0].name}"):
            if self._awaited:
                raise InputError(
                    "vLLM rearranges it for this model, which a packed weight does not allow; "
                    "compress with --ignore for it"
                )
            spans, margins = self._spans(layer), (0, 0)
            ready = [reader.prepared(weight, device) for weight in self.weights]
            parts = [
                ready[n] if height == ready[n].shape[0] else ready[n].narrow(0, start, height)
                for n, start, height in spans
            ]
            if isinstance(layer, RowParallelLinear):
                parts[0], margins = cut_columns(parts[0], layer.tp_rank * self._width, self._width)
            kinds = [activations_of(self.weights[n], reader.activations) for n, _, _ in spans]
            layer.packed = JoinedLinear(parts, kinds, margins, reader.backend)
        # Of the ranks whose results are summed, only the first adds the bias.
        summed = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
        bias = None if layer.skip_bias_add or summed else layer.bias
        reader.warm_up(partial(self.apply, layer, bias=bias), self._width, layer.weight)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return layer.packed(x, bias)


class TableMethod(QuantizeMethodBase):  # type: ignore[misc]
    """An embedding, a head, or both over the same bytes."""

    @classmethod
    def install(cls, reader: PackedReader, weight: StoredWeight, layers: list[Any]) -> None:
        first = layers[0]
        if list(weight.spec.shape) != (needed := [first.org_vocab_size, first.embedding_dim]):
            raise InputError(f"tensor {weight.name} is {weight.spec}, but the model needs {needed}")
        empty = empty_weight(first.weight.dtype, first.weight.device)
        for layer in layers:
            layer.weight, layer.quant_method, layer.use_fused_embedding = empty, cls(), False
            vars(layer).pop("process_weights_after_loading", None)  # which repacks a dense table
        ready, rows = reader.prepared(weight, empty.device), first.num_org_embeddings_per_partition
        if rows < ready.shape[0]:
            ready = ready.narrow(0, first.shard_indices.org_vocab_start_index, rows)
        table = Linear(ready, backend=reader.backend)
        for layer in layers:
            layer.packed = table
        if any(isinstance(layer, ParallelLMHead) for layer in layers):
            # Logits are large, so no more rows than reach the last bucket.
            most = min(reader.most_tokens, LARGEST_BUCKET // 2 + 1)
            warm_up(table, table.in_features, empty, most, reader.backend)

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("it takes over layers that exist")

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        rows = look_up(layer.packed, ids.flatten().contiguous())
        return rows.view(*ids.shape, layer.embedding_dim).to(layer.weight.dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        padding = layer.num_embeddings_per_partition - layer.packed.out_features
        y = torch.nn.functional.pad(layer.packed(x), (0, padding)) if padding else layer.packed(x)
        return y if bias is None else y + bias
