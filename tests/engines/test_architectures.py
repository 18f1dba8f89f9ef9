"""Models other than a plain Llama, and formats that differ by layer."""

import json
import re

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import DOWN, Q, llama, load, save
from tests.engines.live import assert_close, logits, stock, transformers
from tests.engines.test_experts import EXPERTS
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers m)")


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("format", ["int4", "lossless"])
def test_experts_fused_in_3d(format, turned, tmp_path, out):
    (tensors, config), generator = llama(), torch.manual_seed(0)
    shapes = {"gate_up_proj": (3, 128, 128), "down_proj": (3, 128, 64)}
    experts = {
        f"model.layers.0.mlp.experts.{name}": torch.randn(shape, generator=generator).bfloat16()
        for name, shape in shapes.items()
    }
    tensors |= {name: t.mT.contiguous() if turned else t for name, t in experts.items()}
    src = save(tmp_path / "src", tensors, config)
    with pytest.warns(UserWarning, match="fused in 3-D"):
        wp.compress(src, out, format)
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    restored, options = load(tmp_path / "dense")[0], {"group_size": 64} if format == "int4" else {}
    for name, stack in experts.items():
        each = torch.stack([wp.decode(wp.encode(matrix, format, **options)) for matrix in stack])
        assert_same(restored[name], each.mT if turned else each)


TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TOWER = TINY | {"image_size": 16, "patch_size": 8}


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        (
            "t5",
            "Seq2SeqLM",
            {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "vocab_size": 96},
        ),
        ("bert", "SequenceClassification", TINY | {"vocab_size": 96}),
        (
            "llava",
            "ImageTextToText",
            {
                "text_config": TINY | {"vocab_size": 96},
                "vision_config": TOWER,
                "image_token_id": 95,
                "vision_feature_layer": -1,
            },
        ),
    ],
)
def test_encoders_and_vision_language_models(kind, auto, settings, tmp_path, out):
    auto = getattr(transformers, f"AutoModelFor{auto}")
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(tmp_path / "src")
    inputs = {"input_ids": torch.arange(12)[None]}
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if kind == "llava":
        inputs["input_ids"][0, :4], inputs["pixel_values"] = 95, torch.randn(1, 3, 16, 16)
    mixed = {"ignore": "down_proj", "layers": {"mlp|o_proj": "int8"}} if kind == "llava" else {}
    report = wp.compress(tmp_path / "src", out, "int4", **mixed)
    assert not any(row.format for row in report.tensors if re.search("vision|projector", row.name))
    wp.decompress(out, tmp_path / "dense")
    expected = auto.from_pretrained(tmp_path / "dense")(**inputs).logits
    assert_close(wp.load_model(out, device="cpu")(**inputs).logits, expected, 1e-4)
    assert_close(auto.from_pretrained(out)(**inputs).logits, expected, 1e-4)


def test_formats_by_layer(src, out, tmp_path, cli):
    rules = ("--layer", r"0\.self_attn\.(?=q)=fp8", "--layer", "mlp=int8:symmetric=false")
    run = cli("compress", src, out, *rules, "--group-size", 32, "--json")
    rows = json.loads(run.out)["tensors"]
    found = {row["name"]: (row["format"], row["options"]) for row in rows}
    assert found[Q] == found[Q.replace("q_", "v_")] == ("fp8", {"strategy": "channel"})
    assert found[DOWN] == ("int8", {"group_size": 32, "symmetric": False})
    assert found[Q.replace("q_", "o_")] == ("int4", {"group_size": 32, "symmetric": True})
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    assert_same(logits(stock(out)), logits(stock(tmp_path / "dense")))


def test_a_tower_is_compressed_only_by_name(tmp_path):
    tensors, config = llama()
    tensors[tower := "model.vision_tower.layers.0.mlp.fc1.weight"] = tensors[Q].clone()
    src = save(tmp_path / "src", tensors, config)
    for pattern, format in [("mlp", None), ("vision.*mlp", "int8")]:
        report = wp.compress(src, tmp_path / "out", "int4", layers={pattern: "int8"}, dry_run=True)
        assert {row.name: row.format for row in report.tensors}[tower] == format


def test_stock_transformers_finds_what_the_config_names(src, tmp_path, out):
    """Experts in a format of their own, a model without its head, and a head called decoder."""
    settings = {"mlp_only_layers": [0], "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", vocab_size=96, **TINY | EXPERTS["qwen3_moe"] | settings
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "moe")
    ids = ("pad", "bos", "eos", "cls", "sep")
    config = transformers.ModernBertConfig(
        vocab_size=96, **TINY, **{f"{k}_token_id": 0 for k in ids}
    )
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "bert")
    for name, auto, format, options in [
        ("moe", "ForCausalLM", "int4", {"layers": {"experts": "int8"}}),
        ("src", "", "fp8", {"ignore": "down_proj"}),
        ("bert", "ForMaskedLM", "fp8", {}),
    ]:
        wp.compress(tmp_path / name, out / name, format, **options)
        wp.decompress(out / name, out / f"{name}-dense")
        auto = getattr(transformers, f"AutoModel{auto}")
        packed, dense = (
            auto.from_pretrained(out / n)(torch.arange(9)[None])[0] for n in (name, f"{name}-dense")
        )
        assert_close(packed.float(), dense.float(), 1e-4)


def test_a_mix_that_no_peer_can_hold(src, out, tmp_path):
    with pytest.warns(UserWarning, match="'qproj' matches no tensor"):
        wp.compress(src, out, "gptq", layers={"down": "lossless", "qproj": "int8"})
    assert wp.verify(src, out).ok
    model = wp.load_model(out).model.layers[0].mlp
    assert (model.up_proj.prepared.format, model.down_proj.prepared.format) == ("gptq", "lossless")
