"""Routed experts in vLLM, under tensor parallelism or expert parallelism."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from weightpress.engines._expert_stacks import ExpertShard, stack_block, stray_tensors
from weightpress.engines._layers import activations_of
from weightpress.engines.vllm._layers import PackedReader, empty_weight
from weightpress.errors import InputError, error_context
from weightpress.nn.experts import GroupedLinear, forward_experts
from weightpress.planning.experts import ExpertBlock


def _silu(y: Tensor) -> Tensor:
    gate, up = y.chunk(2, 1)
    return functional.silu(gate) * up


def _gpt_oss(y: Tensor) -> Tensor:
    """gpt-oss's activation, whose gate and up rows alternate."""
    gate, up = y[:, ::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


_GATES = {"silu": _silu, "swigluoai": _gpt_oss}


def can_serve(layer: Any) -> bool:
    parallel = layer.moe_config.moe_parallel_config
    return layer.activation.value in _GATES and not (
        layer.apply_router_weight_on_input
        or any((layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta))
        or layer.expert_map_manager.num_fused_shared_experts
        or parallel.use_all2all_kernels
    )


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, moe: Any, reader: PackedReader, block: ExpertBlock) -> None:
        super().__init__(moe)
        self._reader, self.block = reader, block

    def create_weights(self, layer: Any, *, params_dtype: torch.dtype, **_: Any) -> None:
        layer.w13_weight = empty_weight(params_dtype)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def _shard(self, layer: Any) -> ExpertShard:
        parallel, inner = self.moe.moe_parallel_config, self.moe.intermediate_size_per_partition
        whole, start = inner * parallel.tp_size, inner * parallel.tp_rank
        self.block.require_shapes(layer.global_num_experts, layer.hidden_size, whole, True)
        rows = [(top + start, top + start + inner) for top in (0, whole)]
        if _GATES[layer.activation.value] is _gpt_oss:
            rows = [(2 * start, 2 * (start + inner))]
        experts = list(range(layer.global_num_experts))
        if layer.expert_map is not None:  # each expert's place on this rank, or -1
            places = layer.expert_map.tolist()
            experts = sorted((n for n, at in enumerate(places) if at >= 0), key=places.__getitem__)
        return ExpertShard(experts, rows, (start, start + inner))

    def _bias(self, name: str, like: Tensor, shard: ExpertShard) -> Tensor | None:
        source, key = self._reader.checkpoint.source, f"{self.block.name}.{name}_bias"
        return source.read(key)[list(shard.experts)].to(like) if key in source.specs else None

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "first"):
            return
        (checkpoint, backend, asked, _), like = self._reader, layer.w13_weight
        with error_context(f"experts {self.block.name}"):
            if strays := stray_tensors(self.block, checkpoint):
                raise InputError(f"unexpected tensor {strays[0]}")
            shard, kind = self._shard(layer), activations_of(self.block.weights[0], asked)
            stacks = stack_block(
                self.block, partial(checkpoint.packed, device=like.device), backend, shard
            )
            layer.first, layer.down = (GroupedLinear(stack, kind, backend) for stack in stacks)
            first, down = (self._bias(name, like, shard) for name in ("gate_up_proj", "down_proj"))
            if self.moe.has_bias and (first is None or down is None):
                raise InputError("missing tensor gate_up_proj_bias or down_proj_bias")
        if first is not None:
            first = torch.cat([first[:, start:stop] for start, stop in shard.rows], 1)
        layer.register_buffer("first_bias", first, persistent=False)
        # The ranks' results are summed, so only one adds this.
        layer.register_buffer("down_bias", None if shard.columns[0] else down, persistent=False)

        def forward(x: Tensor) -> Tensor:
            routes = torch.arange(len(x) * layer.top_k, device=x.device).view(len(x), -1)
            return self.apply(layer, x, x.new_ones(routes.shape), routes % layer.global_num_experts)

        self._reader.warm_up(forward, layer.first.in_features, like)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        gate, biases = _GATES[layer.activation.value], (layer.first_bias, layer.down_bias)
        return forward_experts(x, topk_ids, topk_weights, layer.first, gate, layer.down, biases)
