"""A small random model, and an input for it, of any architecture that transformers has."""

import copy
import inspect
import re

import torch

from tests.engines.live import transformers
from weightpress.planning.hub_kernel_guard import without_hub_kernels

auto = transformers.models.auto.modeling_auto

# An architecture is built with the first of these heads that it has.
_HEADS = (
    *("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"),
    *("CTC", "IMAGE_CLASSIFICATION", "OBJECT_DETECTION"),
)
_MOST_PARAMETERS = 40_000_000
# The most that a setting may be, by the first pattern that its whole name matches.
_LIMITS = {
    r"num_feat_extract_layers|num_adapter_layers|acoustic_tokenizer_chunk_size": 2**31,
    r".*vocab_size(_per_layer_input|_base)?": 160,
    r".*(kv_shared_layers|nextn_predict_layers|mtp\w*_layers)": 0,
    r"first_k_dense_replace|num_dense_layers|n_dense_layers|n_groups?|topk_group": 1,
    r"moe_layer_start_index|.*shared_experts?|num_expert_group|attn_layer_offset": 1,
    r".*(_layers?|depth|num_blocks)": 2,
    r"index_topk": 16,
    r".*(per_tok(en)?|top_?k(_experts)?|moe_k|selected_experts)": 2,
    r".*(experts|expert_num)": 4,
    r"(mamba_(n|num)_heads|n_mamba_heads)": 4,
    r".*(heads?|query_groups)(?<!d_head)(?<!dim_head)": 2,
    r".*(qk_(rope|nope)_head_dim|rotary_dim|d_state|state_size)": 16,
    r".*(head_?dim|d_head|dim_head|d_kv|head_size|kv_channels|_rank)": 32,
    r".*(intermediate_size\w*|ffn?_dim|ffn_hidden_size|d_ff|d_inner|n_inner|d_ssm|mlp_dim)": 128,
    r"attention_hidden_size": 128,
    r".*(hidden_size\w*|d_model|n_embd|embed(ding)?_(dim|size)|hidden_dim|emb_dim|proj\w*_dim)": 64,
    r"dim|lru_width|.*(output|condition|expert|codebook)_dim|.*bottleneck_size|.*chunk_size": 64,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
}
# For settings that have no default.
_UNSET = {"head_dim": 32, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1, "sliding_window": 16}
_UNSET |= {"vocabulary_map": {"<image>": 150}, "prediction_length": 4}
_HYBRID = ["linear_attention", "full_attention"]
# What the limits cannot guess, and settings that reach code which a small model would skip.
_SETTINGS = {
    "aria": {"projector_patch_to_query_dict": None},
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_head": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 3},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [64, 32],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]},
    },
    "esm": {"vocab_size": 160, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_head": 32},
    "glm4v_moe_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "musicgen_decoder": {"num_codebooks": 2},
    "musicgen_melody_decoder": {"num_codebooks": 2},
    "nemotron_h": {"layers_block_type": [*_HYBRID, "moe", "mlp"]},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"]},
    "rwkv": {"rescale_every": 1, "attention_hidden_size": 64},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": [_HYBRID[0], "hybrid", "hybrid"]}
    | {"attention_head_dim": 64},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": [_HYBRID[0], "hybrid", "hybrid"]}
    | {"attention_head_dim": 64, "hybrid_layer_ids": [1, 2]},
}
_RESET = ("per_layer_config", "out_features", "out_indices", "stage_names")


class NotBuiltError(Exception):
    """No small dense model of the architecture runs, which is no fault of ours."""


def architectures():
    """The name of each model type's class."""
    names = dict(auto.MODEL_MAPPING_NAMES)
    for head in reversed(_HEADS):
        names |= getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return {kind: n if isinstance(n, str) else n[0] for kind, n in sorted(names.items())}


def _limited(key, value):
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$|^(pad|bos|eos|unk|mask)_index$", key):
        return value if value < 160 else 128 + value % 32
    return min(value, next((n for p, n in _LIMITS.items() if re.fullmatch(p, key)), value))


def _shrunk(settings, guesses):
    """`guesses` are changes that some models need, and that others do not survive."""
    depth = next((settings[k] for k in ("num_hidden_layers", "num_layers") if k in settings), None)
    small = {}
    for key, value in ((str(key), value) for key, value in settings.items() if key not in _RESET):
        if isinstance(value, dict):
            small[key] = _shrunk(value, guesses)
        elif "stages" in guesses:  # a vision backbone, whose sizes depend on each other
            small[key] = [min(n, 2) for n in value] if key == "depths" else value
        elif key == "mrope_section":
            small[key] = [2, 3, 3] if "narrow rope" in guesses else [4, 6, 6]
        elif isinstance(value, list) and len(value) > 2 and (len(value) == depth or "_type" in key):
            pair = [value[0], next((item for item in value if item != value[0]), value[0])]
            small[key] = [_limited(key, item) for item in pair]
        elif value is None and "unset" in guesses:
            small[key] = _UNSET.get(key)
        else:
            small[key] = _limited(key, value)
    if "qk_rope_head_dim" in small and "head_dim" in small and "narrow rope" in guesses:
        small["head_dim"] = small["qk_rope_head_dim"]
    if small.get("qk_head_dim") and "qk_nope_head_dim" in small:
        small["qk_head_dim"] = small["qk_nope_head_dim"] + small["qk_rope_head_dim"]
    if "mrope" in guesses and isinstance(small.get("rope_parameters"), dict):
        small["rope_parameters"].setdefault("mrope_section", [4, 6, 6])
    return small | copy.deepcopy(_SETTINGS.get(settings.get("model_type"), {}))


def _inputs(model):
    """Inputs to try, the simplest first."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    ids, vision = torch.randint(3, 20, (2, 8)), getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else tuple(size)
    image = torch.randn(2, getattr(vision, "num_channels", 3), *size)
    video = image[:, None].repeat(1, getattr(vision, "num_frames", 1), 1, 1, 1)
    bins, frames = getattr(config, "num_mel_bins", 80), getattr(config, "max_source_positions", 16)
    text = {"input_ids": ids, "decoder_input_ids": ids, "qformer_input_ids": ids}
    masked = text | {"attention_mask": torch.ones_like(ids)}
    tried = []
    for offer in (
        text,
        masked | {"pixel_values": image, "bbox": torch.zeros(2, 8, 4, dtype=torch.long)},
        text | {"pixel_values": video, "pixel_values_videos": video},
        text | {"input_values": torch.randn(2, 1920)},
        text | {"input_values": torch.randn(2, 1, 1920)},
        text | {"input_features": torch.randn(2, bins, 2 * frames)},
        *(text | {"input_features": torch.randn(2, 32, width)} for width in (bins, 128, 160)),
        {"past_values": torch.randn(2, getattr(config, "context_length", None) or 32, 1)},
    ):
        inputs = {name: value for name, value in offer.items() if name in accepted}
        if inputs and (shapes := {name: t.shape for name, t in inputs.items()}) not in tried:
            tried.append(shapes)
            yield inputs


def outputs(model, inputs):
    """The logits, or for a model without a head its first output."""
    torch.manual_seed(0)  # some models draw masks even in evaluation
    with torch.no_grad():
        result = model(**inputs)
    values = [result.get("logits"), *result.values()] if isinstance(result, dict) else [*result]
    return next(v for v in values if isinstance(v, torch.Tensor) and v.is_floating_point()).float()


def _build(model_class, settings):
    config = model_class.config_class.from_dict(settings)
    with without_hub_kernels(config, torch.device("cpu")):
        with torch.device("meta"):
            count = sum(p.numel() for p in model_class(config).parameters())
        if count > _MOST_PARAMETERS:
            raise MemoryError(f"{count:,} parameters")
        torch.manual_seed(0)
        model = model_class(config).eval()
    with torch.no_grad():  # so that every matrix matters, even one that starts as zeros
        for name, parameter in model.named_parameters():
            if parameter.ndim in (2, 3) and parameter.is_floating_point() and "A_log" not in name:
                parameter.normal_(0, 0.08)
    return model


def _small_model(kind):
    """The model and its inputs. Raises what transformers raised if no small one runs."""
    model_class, errors, tried = getattr(transformers, architectures()[kind]), [], []
    defaults = model_class.config_class().to_dict()
    for guesses in ((), ("narrow rope",), ("mrope",), ("unset",), ("unset", "mrope"), ("stages",)):
        if (settings := _shrunk(defaults, guesses)) in tried:
            continue
        tried.append(copy.deepcopy(settings))
        try:
            model = _build(model_class, settings)
        except Exception as error:
            errors.append(error)
            continue
        for inputs in _inputs(model):
            try:
                if (result := outputs(model, inputs)).isfinite().all() and result.any():
                    return model, inputs
            except Exception as error:
                errors.append(error)
    raise errors[0] if errors else ValueError("it takes neither text, images nor sound")


def save_small_model(kind, folder):
    """Returns the model's class and its inputs."""
    try:
        model, inputs = _small_model(kind)
        model.save_pretrained(folder)
        again, info = type(model).from_pretrained(folder, output_loading_info=True)
        assert not info["missing_keys"], f"it loses {sorted(info['missing_keys'])[:2]}"
        assert outputs(again, inputs).isfinite().all(), "its output is not finite"
    except Exception as error:
        raise NotBuiltError(f"{type(error).__name__}: {str(error)[:200]}") from error
    return type(model), inputs
