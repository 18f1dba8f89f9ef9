"""Scales for other engines' activations and KV caches."""

import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests.calibration.support import token_rows
from tests.checkpoint.models import load
from tests.engines.live import assert_close, logits, small, stock
from tests.engines.sweep.small_models import save_small_model

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers|The checkpoint declares)")
BATCH = torch.tensor(token_rows())
CALIBRATION = wp.Calibration([BATCH])
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture
def src(tmp_path):
    model = small("llama", intermediate_size=128, num_hidden_layers=2, initializer_range=0.05)
    model.bfloat16().save_pretrained(tmp_path / "src")
    return tmp_path / "src"


@pytest.mark.parametrize(
    ("format", "kind", "name", "largest_of", "limit"),
    [
        ("fp8", "fp8-static", "input_scale", lambda scale: 448 * scale, 0.1),
        ("nvfp4", "nvfp4", "input_global_scale", lambda scale: 448 * 6 / scale, 0.4),
    ],
)
def test_an_inputs_scale_holds_its_largest_value(src, out, format, kind, name, largest_of, limit):
    wp.compress(src, out, format, activations=kind, calibration=CALIBRATION)
    tensors, ours, seen = load(out)[0], wp.load_model(out), []
    ours.get_submodule(DOWN).register_forward_pre_hook(lambda _, x: seen.append(x[0].abs().max()))
    with torch.no_grad():
        ours(BATCH)
    assert largest_of(float(tensors[f"{DOWN}.{name}"])) == pytest.approx(float(seen[0]), rel=0.03)
    assert len({float(tensors[f"model.layers.0.self_attn.{p}_proj.{name}"]) for p in "qkv"}) == 1

    theirs = stock(out)
    assert getattr(theirs.get_submodule(DOWN), name).equal(tensors[f"{DOWN}.{name}"])
    assert_close(logits(theirs), logits(ours), limit)
    assert wp.verify(src, out).ok
    tensors[f"{DOWN}.{name}"] *= 2
    save_file(tensors, out / "model.safetensors")
    assert [t.name for t in wp.verify(src, out).tensors if t.problem] == ["static scales"]


def test_the_caches_scales_hold_its_keys_and_values(src, out):
    wp.compress(src, out, "int4", kv_cache="fp8", calibration=CALIBRATION)
    tensors, ours, theirs = load(out)[0], wp.load_model(out), stock(out)
    with torch.no_grad():
        cache = ours(BATCH, use_cache=True).past_key_values
    for index, layer in enumerate(cache.layers):
        for name, held in [("k_scale", layer.keys), ("v_scale", layer.values)]:
            scale = tensors[f"model.layers.{index}.self_attn.{name}"]
            assert 448 * float(scale) == pytest.approx(float(held.abs().max()), rel=0.03)
            assert getattr(theirs.model.layers[index].self_attn, name).equal(scale)
    assert_close(logits(theirs), logits(ours), 0.1)
    assert wp.verify(src, out).ok


def test_layers_that_no_sample_reaches_are_all_named_before_any_is_solved(
    tmp_path, out, monkeypatch
):
    settings = {"is_decoder": True, "add_cross_attention": True, "num_hidden_layers": 2}
    small("bert", intermediate_size=64, **settings).save_pretrained(src := tmp_path / "bert")
    monkeypatch.setattr("weightpress.calibration.run.BlockSolver", None)
    with pytest.raises(wp.WeightpressError, match=r"ignore them: .*0\.crossatt.*1\.crossatt"):
        wp.compress(src, out, "fp8", activations="fp8-static", calibration=CALIBRATION)


@pytest.mark.filterwarnings("ignore:The(se experts| samples)")
def test_a_cache_beside_an_indexers(tmp_path, out):
    save_small_model("deepseek_v32", src := tmp_path / "model")
    wp.compress(src, out, "fp8", kv_cache="fp8", calibration=CALIBRATION)
    assert 0 < load(out)[0]["model.layers.0.self_attn.k_scale"] < 1


@pytest.mark.filterwarnings("ignore:These experts")
def test_experts_share_one_scale_even_without_tokens(tmp_path, out):
    sizes = {"intermediate_size": 64, "num_local_experts": 8, "num_key_value_heads": 2}
    small("mixtral", **sizes).save_pretrained(src := tmp_path / "moe")
    wp.compress(
        src, out, "fp8", activations="fp8-static", calibration=wp.Calibration(BATCH[:1, :2])
    )
    scales = [float(t) for name, t in load(out)[0].items() if name.endswith("w2.input_scale")]
    assert len(scales) == 8
    assert min(scales) == max(scales) > 1e-9


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp8", {"activations": "fp8-static", "calibration": None}, "need a calibration"),
        ("int4", {"activations": "nvfp4"}, "need nvfp4 weights"),
        ("fp8", {"activations": "fp8-static", "strategy": "block"}, "need fp8 weights"),
        ("int4", {"kv_cache": "fp8", "calibration": None}, "with a calibration"),
        ("int4", {"kv_cache": "int8"}, "can only be 'fp8'"),
        ("gptq", {"kv_cache": "fp8"}, "need compressed-tensors' layout"),
    ],
)
def test_refusals_come_before_any_work(src, out, format, options, message, monkeypatch):
    monkeypatch.setattr("weightpress.checkpoint.calibrated.StreamedModel", None)
    with pytest.raises(wp.WeightpressError, match=message):
        wp.compress(src, out, format, **{"calibration": CALIBRATION} | options)
    assert not out.exists()
