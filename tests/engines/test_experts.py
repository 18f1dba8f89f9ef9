"""Mixtures of experts that stay packed in transformers."""

import json

import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests.checkpoint.models import load, save
from tests.engines.live import assert_close, logits, small, stock
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers)")
MOE = {"num_experts_per_tok": 2, "num_key_value_heads": 2, "intermediate_size": 64}
EXPERTS = {
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen3_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 96},
    "gpt_oss": MOE | {"num_local_experts": 4, "head_dim": 32},
}


def expert_model(kind, folder, fused=False, **settings):
    model = small(kind, **EXPERTS[kind], **settings)
    for name, parameter in model.named_parameters():
        if "experts" in name:  # so that they matter, biases too
            torch.nn.init.normal_(parameter, std=0.1)
    model.bfloat16().save_pretrained(folder, save_original_format=not fused)
    return folder


def as_gpt_oss_ships(folder):
    tensors, config = load(folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors.pop(name).mT
        stored = wp.encode(stack.flatten(0, 1), "mxfp4").tensors
        tensors[f"{name}_blocks"] = stored["weight_packed"].view(*stack.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = stored["weight_scale"].view(*stack.shape[:2], -1)
    config["quantization_config"] = {"quant_method": "mxfp4"}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "format", "fused"),
    [
        ("mixtral", "int4", False),
        ("mixtral", "gptq", False),
        ("mixtral", "fp8", True),
        ("qwen3_moe", "nvfp4", False),
        ("qwen3_moe", "lossless", False),
        ("gpt_oss", "int4", True),
        ("gpt_oss", None, True),
    ],
)
def test_experts_stay_packed(kind, format, fused, tmp_path, out):
    src = expert_model(kind, tmp_path / "src", fused)
    if format:
        wp.compress(src, out, format)
    else:
        as_gpt_oss_ships(out := src)
    wp.decompress(out, tmp_path / "dense")
    model = wp.load_model(out, dtype=torch.float32)
    experts = model.model.layers[0].mlp.experts
    assert experts.down.prepared.format == (format or "mxfp4")
    assert all(parameter.ndim < 3 for parameter in model.parameters())
    assert_close(logits(model), logits(stock(tmp_path / "dense", dtype=torch.float32)))
    wp.load_model(out).save_pretrained(tmp_path / "saved")
    wp.decompress(tmp_path / "saved", tmp_path / "again")
    assert_same(load(tmp_path / "again")[0], load(tmp_path / "dense")[0])


@pytest.mark.parametrize(
    ("dropped", "extra", "message"),
    [
        ("experts.3.", {}, "needs 4 experts, got 3"),
        ("experts.1.", {}, "is missing"),
        ("experts.2.w3", {}, r"needs \[128, 64\] of each expert, got .*experts.2.w1"),
        ("none", {"model.layers.0.block_sparse_moe.experts.0.w1.bias": torch.ones(64)}, "w1.bias"),
    ],
)
def test_a_wrong_expert_names_itself(dropped, extra, message, tmp_path, out):
    wp.compress(expert_model("mixtral", tmp_path / "src"), out, "int4")
    tensors, config = load(out)
    save(out, {k: t for k, t in tensors.items() if dropped not in k} | extra, config)
    with pytest.raises(wp.WeightpressError, match=message):
        wp.load_model(out)
