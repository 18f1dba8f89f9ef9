"""Which tensors are compressed, and how."""

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import DOWN, Q, llama, load, save
from tests.support import assert_same


def plan(src, format="int4", **arguments):
    report = wp.compress(src, src.parent / "unused", format, dry_run=True, **arguments)
    return {row.name: row for row in report.tensors}


@pytest.mark.parametrize(("inner", "size"), [(256, 128), (192, 64), (160, 32), (100, 128)])
def test_one_group_size_serves_the_model(inner, size, tmp_path):
    rows = plan(save(tmp_path / "src", *llama(inner=inner)))
    assert {row.options["group_size"] for row in rows.values() if row.format} == {size}
    assert rows[DOWN].format == (None if inner == 100 else "int4")


def test_a_given_group_size_is_never_changed(src):
    assert plan(src, group_size=32)[Q].options["group_size"] == 32
    with pytest.raises(wp.WeightpressError, match=r"128 does not divide K = 192 .* 64 fits"):
        plan(src, group_size=128)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        ("lm_head", "output head"),
        ("cls.predictions.transform.dense", "output head"),
        ("bert.embeddings.position_embeddings", "embedding"),
        ("transformer.wpe", "embedding"),
        ("encoder.block.0.layer.0.SelfAttention.relative_attention_bias", "embedding"),
        ("model.layers.0.mlp.gate", "router"),
        ("model.layers.0.self_attn.q_norm", "norm"),
        ("model.vision_tower.layers.0.fc1", "vision or audio tower"),
        ("encoder.layer.0.output.dense", None),
        ("model.layers.0.mlp.shared_expert.up_proj", None),
    ],
)
def test_roles(module, reason, tmp_path):
    tensors, config = llama()
    tensors[f"{module}.weight"] = tensors[Q].clone()
    assert plan(save(tmp_path / "src", tensors, config))[f"{module}.weight"].reason == reason


def test_fused_layers_share_one_decision(src, out):
    wp.compress(src, out, "int4", ignore=[r"0\.self_attn\.q_proj$"])
    ignored = load(out)[1]["quantization_config"]["ignore"]
    fused = [f"model.layers.0.self_attn.{name}_proj" for name in "kqv"]
    assert ignored == [*(name[6:] for name in fused), "lm_head", "model.embed_tokens", *fused]


def test_experts_that_no_group_fits_leave_the_rest_in_the_stock_layout(tmp_path, out):
    tensors, config = llama()
    for name, shape in (("gate_up_proj", (2, 200, 128)), ("down_proj", (2, 128, 100))):
        tensors[f"model.layers.0.mlp.experts.{name}"] = torch.ones(shape).bfloat16()
    report = wp.compress(save(tmp_path / "src", tensors, config), out, "int4")
    assert not any(row.format for row in report.tensors if "experts" in row.name)
    assert load(out)[1]["quantization_config"]["quant_method"] == "compressed-tensors"


def test_a_pattern_that_matches_nothing_warns(src):
    with pytest.warns(UserWarning, match="'qproj' matches no tensor"):
        plan(src, ignore="qproj")


def test_a_tensor_that_would_grow_stays_dense(tmp_path, out):
    tensors, config = llama(zeros=0.5)
    tensors[Q] = torch.ones_like(tensors[Q])
    with pytest.warns(UserWarning, match="will refuse it"):
        report = wp.compress(save(tmp_path / "src", tensors, config), out, "bitmask")
    reasons = {row.name: row.reason for row in report.tensors}
    assert (reasons[Q], reasons[DOWN]) == ("it would grow", None)
    assert "fuse" in reasons[Q.replace("q_proj", "v_proj")]
    stored, config = load(out)
    assert stored[DOWN].shape == (0,)
    assert config["quantization_config"]["layers"][DOWN.removesuffix(".weight")] == {
        "format": "bitmask",
        "options": {},
        "shape": [128, 192],
        "dtype": "bfloat16",
        "transposed": False,
    }


def test_a_sparse_format_on_dense_weights_gains_nothing(src, out):
    with pytest.warns(UserWarning, match="nothing to gain"):
        wp.compress(src, out, "bitmask")
    assert load(out)[1].items() > load(src)[1].items()
    assert "quantization_config" not in load(out)[1]
    assert_same(load(out)[0], load(src)[0])


def test_conv1d_weights_are_grouped_along_their_inputs(tmp_path, out):
    weight = torch.randn(64, 192, generator=torch.manual_seed(0))
    src = save(tmp_path / "src", {"h.0.attn.c_attn.weight": weight}, {"model_type": "gpt2"})
    with pytest.warns(UserWarning, match="Conv1D"):
        wp.compress(src, out, "int4")
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    expected = wp.decode(wp.encode(weight.T, "int4", group_size=64)).T
    assert_same(load(tmp_path / "dense")[0]["h.0.attn.c_attn.weight"], expected)


@pytest.mark.parametrize(
    ("format", "options", "warning"),
    [
        ("int8-plain", {}, "vLLM refuses weight-only int8-plain"),
        ("int4", {"symmetric": False}, "transformers cannot load experts"),
        ("fp8", {}, "vLLM refuses weight-only fp8 experts"),
    ],
)
def test_stock_loaders_that_would_fail_are_named(format, options, warning, tmp_path):
    tensors, config = llama()
    tensors["model.layers.0.mlp.experts.0.up_proj.weight"] = tensors[Q].clone()
    with pytest.warns(UserWarning, match="vLLM|transformers") as caught:
        plan(save(tmp_path / "src", tensors, config), format, **options)
    assert any(warning in str(item.message) for item in caught)


@pytest.mark.parametrize("wrong", [{"ignore": None}, {"ignore": [3]}, {"layers": {3: "int8"}}])
def test_a_pattern_that_is_no_string(wrong, src, out):
    with pytest.raises(wp.WeightpressError, match="needs regular expressions as strings"):
        wp.compress(src, out, "int4", **wrong)


def test_the_fused_projections_of_linear_attention_share_a_scale(tmp_path, out):
    generator, sizes = torch.manual_seed(0), {"qkv": 1, "z": 10, "b": 100, "a": 1000}
    tensors = {
        f"layers.0.linear_attn.in_proj_{part}.weight": torch.randn(32, 64, generator=generator) * n
        for part, n in sizes.items()
    }
    narrow = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    wp.compress(save(tmp_path / "src", narrow, {}), out, "nvfp4")
    qkv, z, b, a = (float(load(out)[0][f"{name}_global_scale"]) for name in tensors)
    assert qkv == z != b == a
