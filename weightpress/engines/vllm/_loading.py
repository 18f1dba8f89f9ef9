"""Decides which of vLLM's layers stay packed, and keeps their tensors from vLLM's own loading.

Each layer reads its weights from the checkpoint. A packed weight that none of ours can take is
decoded and handed to vLLM, so nothing is ever left out.
"""

import functools
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.utils import is_pp_missing_parameter

from weightpress._version import __version__
from weightpress.checkpoint.io.gguf_file import is_gguf
from weightpress.checkpoint.io.hub import Access
from weightpress.checkpoint.io.source import Address
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.engines._layers import DECLARED
from weightpress.engines.vllm._experts import ExpertsMethod, can_serve
from weightpress.engines.vllm._layers import LinearMethod, PackedReader, TableMethod
from weightpress.errors import InputError
from weightpress.nn.lookup import can_look_up
from weightpress.planning.experts import find_blocks

Named = Iterable[tuple[str, torch.Tensor]]
_PLAIN = (
    linear.ReplicatedLinear,
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.RowParallelLinear,
)


class VllmLoader:
    def __init__(self, config: Any) -> None:
        engine, self._config, path = get_current_vllm_config(), config, config.model
        if path == engine.model_config.model and is_gguf(engine.model_config.model_weights):
            path = engine.model_config.model_weights
        if not os.path.exists(path):
            path = Address(path, config.revision, access=Access(engine.load_config.download_dir))
        options = engine.additional_config.get("weightpress", {})
        if unknown := options.keys() - {"backend", "activations"}:
            raise InputError(f"weightpress has the options backend and activations, not {unknown}")
        checkpoint = open_checkpoint(path)
        backend, activations = options.get("backend", "auto"), options.get("activations", DECLARED)
        for caveat in checkpoint.caveats(activations == DECLARED):
            warnings.warn(caveat, stacklevel=2)
        most_tokens = engine.scheduler_config.max_num_batched_tokens
        self._reader = PackedReader(checkpoint, backend, activations, most_tokens)
        # vLLM keeps compiled graphs under a hash of this, and they depend on the weights' values.
        fingerprints = checkpoint.source.fingerprints()
        engine.additional_config["weightpress_source"] = [__version__, fingerprints]
        packed = [weight for weight in checkpoint.weights.values() if weight.format]
        if not (packed or checkpoint.source.is_gguf):
            raise InputError(
                f"{config.model} holds no compressed weight; run `weightpress compress`"
            )
        self._weights = {self._rename(weight.name): weight for weight in packed}
        blocks = find_blocks(checkpoint.weights.values()).items()
        self._blocks = {self._rename(f"{name}.0").removesuffix(".0"): b for name, b in blocks}
        self._methods: list[LinearMethod | ExpertsMethod] = []

    def _rename(self, name: str) -> str:
        mapper = self._config.mapper
        return str((mapper and mapper.map_name(name)) or name)

    def _find(self, module: str) -> StoredWeight | None:
        """A base model's file lacks the first part of each name."""
        names = (f"{module}.weight", f"{module.partition('.')[2]}.weight")
        return next(filter(None, map(self._weights.get, names)), None)

    def method_for(self, layer: torch.nn.Module, prefix: str) -> Any:
        method: LinearMethod | ExpertsMethod
        if isinstance(layer, RoutedExperts):
            block = self._blocks.get(prefix.removesuffix(".routed_experts"))
            if block is None or not can_serve(layer):
                return None
            method = ExpertsMethod(layer.moe_config, self._reader, block)
        elif isinstance(layer, linear.LinearBase):
            parent, dot, last = prefix.rpartition(".")
            names = self._config.packed_modules_mapping.get(last) or [last]
            whole = self._find(prefix)
            parts = [whole] if whole else [self._find(parent + dot + n) for n in names]
            # Latent attention multiplies by pieces of kv_b_proj's dense weight.
            if type(layer) not in _PLAIN or not all(parts) or last == "kv_b_proj":
                return linear.UnquantizedLinearMethod()
            method = LinearMethod(self._reader, [part for part in parts if part])
        else:
            return None
        self._methods.append(method)
        return method

    def _take_tables(self, model: torch.nn.Module) -> set[str]:
        """Pack embeddings and heads, for which many models never call `get_quant_method`."""
        tables = [(n, m) for n, m in model.named_modules() if isinstance(m, VocabParallelEmbedding)]
        stored = set(map(self._rename, self._reader.checkpoint.weights))
        held = [name for name, _ in tables if f"{name}.weight" in stored]
        taken: set[str] = set()
        sharers: dict[int, list[tuple[str, Any]]] = {}
        for name, table in tables:
            # A head that is packed beside a stored embedding is untied, whatever the config says.
            alone = isinstance(table, ParallelLMHead) and self._find(name) and len(held) > 1
            sharers.setdefault(id(table if alone else table.weight), []).append((name, table))
        for group in sharers.values():
            weight = next(filter(None, (self._find(name) for name, _ in group)), None)
            heads = all(isinstance(table, ParallelLMHead) for _, table in group)
            if weight and weight.format and (heads or can_look_up(weight.format)):
                TableMethod.install(self._reader, weight, [table for _, table in group])
                taken.add(weight.name)
        return taken

    def feed(self, model: torch.nn.Module, stored: Named) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that vLLM's own loading gets, in place of the `stored` ones."""
        checkpoint, taken = self._reader.checkpoint, self._take_tables(model)
        withheld = {key for weight in self._weights.values() for key in weight.stored}
        withheld |= checkpoint.cache_scales.keys()
        if checkpoint.source.is_gguf:  # which vLLM cannot read
            dense = (name for name in checkpoint.source.specs if name not in withheld)
            stored = ((name, checkpoint.source.read(name)) for name in dense)
        blocks = tuple(f"{m.block.name}." for m in self._methods if isinstance(m, ExpertsMethod))
        yield from ((k, t) for k, t in stored if k not in withheld and not k.startswith(blocks))
        for method in self._methods:
            if isinstance(method, LinearMethod):
                taken |= {weight.name for weight in method.weights}
                yield from method.probes()
        decoded = []
        for name, weight in self._weights.items():
            ours = weight.name in taken or weight.name.startswith(blocks)
            if not ours and not is_pp_missing_parameter(name, model):
                decoded.append(weight.name)
                yield weight.name, checkpoint.dense(weight, "torch", torch.device("cpu"))
        if decoded:
            warnings.warn(
                f"weightpress decoded {len(decoded)} weights, such as {decoded[0]}, because this "
                "model's code cannot use them packed.",
                stacklevel=2,
            )


_get_all_weights = DefaultModelLoader.get_all_weights


@functools.wraps(_get_all_weights)
def _get_fed_weights(loader: Any, model_config: Any, model: torch.nn.Module) -> Named:
    """vLLM has no hook that every model's loading passes, so this method is wrapped."""
    stored: Named = _get_all_weights(loader, model_config, model)
    for module in model.modules():
        loading = getattr(getattr(module, "quant_config", None), "loading", None)
        if isinstance(loading, VllmLoader):
            return loading.feed(model, stored)
    return stored


DefaultModelLoader.get_all_weights = _get_fed_weights
