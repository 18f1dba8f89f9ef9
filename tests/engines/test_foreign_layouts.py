"""Checkpoints whose tensors are not simply the model's: draft heads, and rearranged weights."""

import json

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import llama, load, save
from tests.engines.live import assert_close, logits, packed_layers, small, stock, transformers
from tests.engines.test_stock_transformers import saved
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers)")


@pytest.mark.parametrize(
    ("place", "settings"),
    [("mtp.layers.0.", {}), ("model.layers.2.", {"num_nextn_predict_layers": 1})],
)
def test_a_draft_head_is_stored_but_not_loaded(place, settings, src, tmp_path, out):
    tensors, config = llama()
    last = "model.layers.1."
    draft = {k.replace(last, place): t.clone() for k, t in tensors.items() if last in k}
    wp.compress(save(tmp_path / "draft", tensors | draft, config | settings), out, "int4")
    assert f"{place}mlp.up_proj.weight_packed" in load(out)[0]
    with pytest.warns(UserWarning, match="does not build (mtp|model.layers.2),"):
        model = wp.load_model(out)
    wp.compress(src, tmp_path / "plain", "int4")
    assert_same(logits(model), logits(wp.load_model(tmp_path / "plain")))


def compress_by_names(tensors, config, folder, format, **options):
    """As another quantizer would, which knows nothing of the model."""
    wp.compress(save(folder / "bare", tensors, {}), out := folder / "foreign", format, **options)
    return save(out, load(out)[0], config | load(out)[1])


@pytest.mark.parametrize("ignore", [(), "experts"])
def test_llama4_experts_stored_one_by_one(ignore, tmp_path, out):
    saved("llama4_text", tmp_path / "src")
    tensors, config = load(tmp_path / "src")
    block, fused = "model.layers.0.feed_forward.experts", dict(tensors)
    gate, up = tensors.pop(f"{block}.gate_up_proj").chunk(2, -1)
    for kind, stack in {"gate": gate, "up": up, "down": tensors.pop(f"{block}.down_proj")}.items():
        tensors |= {
            f"{block}.{n}.{kind}_proj.weight": m.T.contiguous() for n, m in enumerate(stack)
        }
    folder = compress_by_names(tensors, config, tmp_path, "fp8", ignore=ignore)

    wp.decompress(folder, out)
    for name in (f"{block}.gate_up_proj", f"{block}.down_proj"):
        each = [m if ignore else wp.decode(wp.encode(m, "fp8")) for m in fused[name].mT]
        assert_same(load(out)[0][name], torch.stack(each).mT)
    model = wp.load_model(folder, device="cpu")
    assert any(parameter.ndim == 3 for parameter in model.parameters()) == bool(ignore)
    assert_close(logits(model), logits(stock(out)), 1e-4)
    model.save_pretrained(tmp_path / "saved")
    assert_same(logits(wp.load_model(tmp_path / "saved", device="cpu")), logits(model))
    if not ignore:  # dense experts are saved in our own layout
        assert_same(load(tmp_path / "saved")[0], load(folder)[0])


def test_a_weight_that_transformers_splits_stays_dense_or_is_decoded(tmp_path, out):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(
        "nomic_bert", vocab_size=96, num_hidden_layers=1, **sizes
    )
    auto = transformers.AutoModelForMaskedLM
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(tmp_path / "src")
    rows = wp.compress(tmp_path / "src", out, "int4", dry_run=True).tensors
    assert ["rearranges" in row.reason for row in rows if "Wqkv.weight" in row.name] == [True]
    folder = compress_by_names(*load(tmp_path / "src"), tmp_path, "int4")
    assert any("Wqkv.weight_packed" in name for name in load(folder)[0])
    wp.decompress(folder, out)
    assert_close(logits(wp.load_model(folder)), logits(auto.from_pretrained(out)), 1e-4)


def test_the_layers_that_t5_keeps_in_fp32_stay_so(tmp_path, out):
    config = transformers.T5Config(vocab_size=96, d_model=64, d_kv=16, d_ff=64, num_layers=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int8")
    layers = packed_layers(wp.load_model(out, dtype=torch.float16))
    wide = [name for name, layer in layers.items() if layer.weight.dtype == torch.float32]
    assert wide == ["encoder.block.0.layer.1.DenseReluDense.wo"]


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_generation_settings_are_read_in_any_encoding(name, tmp_path):
    save(tmp_path, *llama())
    (tmp_path / "generation_config.json").unlink(missing_ok=True)
    settings = load(tmp_path)[1] if name == "config.json" else {}
    (tmp_path / name).write_text(json.dumps(settings | {"num_beams": 3}), "utf-16")
    assert wp.load_model(tmp_path).generation_config.num_beams == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"hidden_size": "wide"}, "hidden_size"), ({"rope_scaling": {"type": "nope"}}, "nope")],
)
def test_a_config_that_builds_no_model_is_blamed(change, cause, tmp_path):
    small("llama", intermediate_size=64).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change), "utf-16")
    with pytest.raises(wp.WeightpressError, match=rf"config\.json .*{cause}"):
        wp.load_model(tmp_path)
