"""transformers' config and llama.cpp's keys, in both directions.

llama.cpp stores little, and assumes the rest. `to_config` spells those assumptions out. So
`to_metadata` reads its own result back, and refuses a model that would not come out the same.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy

from weightpress.checkpoint.dialects.gguf.tensors import HEAD, experts_of
from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError


class _Model(NamedTuple):
    architecture: str  # llama.cpp's
    class_name: str


MODELS = {
    "llama": _Model("llama", "LlamaForCausalLM"),
    "mistral": _Model("llama", "MistralForCausalLM"),
    "mixtral": _Model("llama", "MixtralForCausalLM"),
    "qwen2": _Model("qwen2", "Qwen2ForCausalLM"),
    "qwen2_moe": _Model("qwen2moe", "Qwen2MoeForCausalLM"),
    "qwen3": _Model("qwen3", "Qwen3ForCausalLM"),
    "qwen3_moe": _Model("qwen3moe", "Qwen3MoeForCausalLM"),
    "gemma2": _Model("gemma2", "Gemma2ForCausalLM"),
    "gemma3_text": _Model("gemma3", "Gemma3ForCausalLM"),
    "phi3": _Model("phi3", "Phi3ForCausalLM"),
}
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_EXPERTS = {
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_EPSILON = "attention.layer_norm_rms_epsilon"
_GEMMA_27B = {"gemma2": 46, "gemma3": 62}  # llama.cpp tells this model by its depth


class Keys:
    """An architecture's own keys, with their types checked."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata, self.architecture = metadata, str(metadata.get("general.architecture"))

    def get(self, key: str) -> Any:
        return self._metadata.get(f"{self.architecture}.{key}")

    def count(self, key: str, default: int | None = None) -> int:
        found = self.get(key) or default
        if type(found) is not int or not (0 < found < 1 << 31 or found == default):
            raise InputError(
                f"{self.architecture}.{key} must be a positive integer, got {found!r:.60}"
            )
        return found

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that the stored float32 stands for."""
        found = self.get(key) or default
        if not isinstance(found, int | float) or not (0 < found < math.inf or found == default):
            raise InputError(
                f"{self.architecture}.{key} must be a positive number, got {found!r:.60}"
            )
        return float(str(numpy.float32(found)))


def to_config(keys: Keys, shapes: Mapping[str, tuple[int, ...]]) -> Json:
    """The model that llama.cpp runs from these keys and tensors, but for its rope."""
    architecture = keys.architecture
    kind = next((kind for kind, model in MODELS.items() if model[0] == architecture), None)
    if kind is None:
        known = ", ".join(dict.fromkeys(model.architecture for model in MODELS.values()))
        raise InputError(f"its architecture is {architecture!r:.60}, and weightpress reads {known}")
    config: Json = {ours: keys.count(theirs) for theirs, ours in _REQUIRED.items()}
    if config["num_hidden_layers"] > len(shapes):
        raise InputError(f"it has {len(shapes)} tensors for {config['num_hidden_layers']:,} blocks")
    heads = config["num_attention_heads"]
    config["num_key_value_heads"] = keys.count("attention.head_count_kv", heads)
    config["head_dim"] = config["hidden_size"] // heads
    if not architecture.startswith(("qwen2", "phi3")):
        config["head_dim"] = keys.count("attention.key_length", config["head_dim"])
    config["rms_norm_eps"] = keys.number(_EPSILON)
    config["tie_word_embeddings"] = HEAD not in shapes or architecture == "gemma2"
    config |= _gemma(keys, config) if architecture in _GEMMA_27B else {"hidden_act": "silu"}
    biased = {
        name.split(".")[2]
        for name in shapes
        if name.startswith("blk.0.") and name.endswith(".bias")
    }

    if architecture == "llama" and keys.get("expert_count"):
        kind, config["num_local_experts"] = "mixtral", keys.count("expert_count")
    elif architecture == "llama":
        config |= {"attention_bias": "attn_q" in biased, "mlp_bias": "ffn_up" in biased}
    if architecture.startswith("qwen"):
        config["use_sliding_window"] = False
    if architecture.endswith("moe"):
        config |= _qwen_experts(keys, shapes)
    if experts_of(config):
        config["num_experts_per_tok"] = keys.count("expert_used_count")
        if config["num_experts_per_tok"] > experts_of(config):
            raise InputError(f"it routes each token to more than its {experts_of(config)} experts")
    if keys.get("attention.causal") is False:
        raise InputError("its attention is not causal")
    return {"model_type": kind, "architectures": [MODELS[kind].class_name], **config}


def _qwen_experts(keys: Keys, shapes: Mapping[str, tuple[int, ...]]) -> Json:
    config: Json = {"num_experts": keys.count("expert_count"), "decoder_sparse_step": 1}
    config |= {"mlp_only_layers": [], "norm_topk_prob": keys.architecture == "qwen3moe"}
    for (theirs, ours), tensor in zip(_EXPERTS.items(), ("exps", "shexp"), strict=True):
        if shape := shapes.get(f"blk.0.ffn_down_{tensor}.weight"):
            config[ours] = keys.count(theirs, shape[-1])
    return config


def _gemma(keys: Keys, config: Json) -> Json:
    depth, second = config["num_hidden_layers"], keys.architecture == "gemma2"
    window = keys.count("attention.sliding_window", 4096 * second)
    period = keys.count("attention.sliding_window_pattern", 2 if second else 6) if window else 1
    scalar = config["head_dim"]
    if depth == _GEMMA_27B[keys.architecture]:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": [
            "sliding_attention" if (i + 1) % period else "full_attention" for i in range(depth)
        ],
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) if second else None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30 * second) or None,
        "use_bidirectional_attention": False,
    }


def architecture_of(config: Json) -> str:
    """Raises unless the config, or that of its text model, names a model that we write."""
    kind = "gemma3_text" if config.get("model_type") == "gemma3" else config.get("model_type")
    if not isinstance(kind, str) or kind not in MODELS:
        raise InputError(f"GGUF can be written for {', '.join(MODELS)}, but not for {kind!r}")
    named = config.get("architectures") or [MODELS[kind].class_name]
    if named not in ([MODELS[kind].class_name], ["Gemma3ForConditionalGeneration"]):
        raise InputError(f"GGUF can be written for {MODELS[kind].class_name}, but not for {named}")
    return MODELS[kind].architecture


def to_metadata(architecture: str, config: Json, shapes: Mapping[str, tuple[int, ...]]) -> Json:
    """The architecture's keys, without its name before them. `config` has all its defaults."""
    found = {theirs: config[ours] for theirs, ours in _REQUIRED.items()}
    found["attention.head_count_kv"] = config["num_key_value_heads"]
    found["attention.key_length"] = found["attention.value_length"] = config["head_dim"]
    found |= {_EPSILON: float(config["rms_norm_eps"]), "vocab_size": config["vocab_size"]}
    if experts := experts_of(config):
        found |= {"expert_count": experts, "expert_used_count": config["num_experts_per_tok"]}
        found |= {theirs: config[ours] for theirs, ours in _EXPERTS.items() if ours in config}
    if architecture in ("phi3", *_GEMMA_27B):
        found["attention.sliding_window"] = config["sliding_window"] or 0
    if architecture in _GEMMA_27B:
        for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
            found |= {cap: float(config[cap])} if config[cap] else {}
        kinds = [*config["layer_types"], *["sliding_attention"] * 6, "full_attention"]
        if (period := kinds.index("full_attention") + 1) != (2 if architecture == "gemma2" else 6):
            found["attention.sliding_window_pattern"] = period

    for key, theirs in to_config(as_keys(architecture, found), shapes).items():
        ours = config.get(key, theirs)
        if key not in ("model_type", "architectures") and not _same(ours, theirs):
            raise InputError(f"llama.cpp would run this model with {key} = {theirs}, not {ours}")
    return found


def as_keys(architecture: str, own: Json) -> Keys:
    prefixed = {f"{architecture}.{key}": value for key, value in own.items()}
    return Keys({"general.architecture": architecture, **prefixed})


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return bool(ours == theirs or not (ours or theirs))
