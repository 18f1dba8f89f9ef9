"""The four native CPU operations that vLLM's wheel for GPUs lacks, and a look inside the model."""

import sys

import torch
from vllm import _cpu_ops
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from weightpress.matmul import dispatch


def reshape_and_cache(key, value, key_cache, value_cache, locations, *_, **__):
    size, used = key_cache.shape[2], locations >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[locations[used] // size, :, locations[used] % size] = new[: len(locations)][used]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, **named):
    for number, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[number : number + 2].tolist()
        blocks = named["block_table"][number, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .float()
            .repeat_interleave(query.shape[1] // cache.shape[1], 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[start:end].transpose(0, 1).float() @ keys.mT * named["scale"]
        future = torch.ones(end - start, length).triu(length - (end - start) + 1).bool()
        scores = scores.masked_fill(future, -torch.inf)
        if (sinks := named["s_aux"]) is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, end - start, 1)], 2)
        output[start:end] = (scores.softmax(2)[..., :length] @ values).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = _cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
_cpu_ops.cpu_attn_reshape_and_cache = reshape_and_cache
_cpu_ops.cpu_attention_with_kv_cache = attention
_load_model, _planned_at_load = BaseModelLoader.load_model, None


def load_model(*args, **kwargs):
    global _planned_at_load
    model = _load_model(*args, **kwargs)
    _planned_at_load = len(dispatch._plans)
    return model


BaseModelLoader.load_model = load_model


class Extension:
    """Naming it as `worker_extension_cls` makes every worker import this module."""

    def describe(self):
        model = self.get_model()
        dense = [n for n, p in model.named_parameters() if p.ndim > 1 and "bias" not in n]
        marked = str(self.vllm_config.compile_factors())
        del self.vllm_config.additional_config["weightpress_source"]
        return {
            "planned_while_serving": len(dispatch._plans) - _planned_at_load,
            "dense": dense,
            "cache_follows_weights": marked != str(self.vllm_config.compile_factors()),
            "kernels": "weightpress.kernels.gemm.kernel" in sys.modules,
        }
