"""`pack_model` on live models, and saving them."""

import math

import pytest
import torch

import weightpress as wp
from tests.engines.live import (
    logits,
    packed_layers,
    small,
)
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may)")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {}),
        ("gpt_neox", {"intermediate_size": 128}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    ],
)
def test_packing_a_live_model_equals_compressing_it_and_can_be_saved(
    model_type, settings, tmp_path, out
):
    model = small(model_type, **settings)
    model.save_pretrained(tmp_path / "src")
    dense = logits(model)
    wp.compress(tmp_path / "src", out, "int8")
    assert wp.pack_model(model, "int8") is model
    assert 0 < (logits(model) - dense).norm() < 0.03 * dense.norm()
    model.save_pretrained(tmp_path / "saved")
    for folder in (out, tmp_path / "saved"):
        assert_same(logits(wp.load_model(folder, device="cpu")), logits(model))
    assert wp.verify(tmp_path / "src", tmp_path / "saved").ok


def test_whatever_is_saved_describes_itself(tmp_path):
    model = small("llama", intermediate_size=64)
    dense = type(model)(model.config)
    wp.pack_model(model.model.layers[0].mlp, "int8")
    for i, (saved, count) in enumerate([(model, 3), (model.model, 3), (dense, 0), (model, 3)]):
        saved.save_pretrained(tmp_path / str(i))
        assert len(packed_layers(wp.load_model(tmp_path / str(i)))) == count
    assert_same(logits(wp.load_model(tmp_path / "3", device="cpu")), logits(model))


def test_lora_trains_over_packed_layers_in_either_order():
    peft = pytest.importorskip("peft")

    def adapt(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules=["q_proj"]))

    first, second = (small("llama", intermediate_size=64) for _ in range(2))
    for model in (adapt(wp.pack_model(first, "int8")), wp.pack_model(adapt(second), "int8")):
        model(ids := torch.arange(8)[None], labels=ids).loss.backward()
        trained = {n.split(".")[-3]: p for n, p in model.named_parameters() if p.requires_grad}
        assert (len(packed_layers(model)), sorted(trained)) == (7, ["lora_A", "lora_B"])
        assert trained["lora_B"].grad.any()


def test_hooks_carry_over():
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
    handle = model[0].register_forward_hook(lambda module, args, output: output * 0)
    model[1].forward = lambda x: x
    wp.pack_model(model, "int4")
    assert list(packed_layers(model)) == ["0"]
    assert not model(torch.ones(128)).any()
    handle.remove()
    assert model(torch.ones(128)).any()


def test_pack_model_takes_any_module_and_changes_all_or_nothing():
    layers = [torch.nn.Linear(128, 128) for _ in range(5)]
    layers[3].weight = layers[2].weight
    model = torch.nn.Sequential(*layers, torch.nn.TransformerEncoderLayer(128, 2, 128))
    with torch.no_grad():
        layers[4].weight[0, 0] = math.nan
    with pytest.raises(wp.WeightpressError, match=r"tensor 4\.weight: .* NaN"):
        wp.pack_model(model, "int4")
    assert not packed_layers(model)
    wp.pack_model(model, "int4", ignore="^4", activations="int8", group_size=32)
    assert list(packed_layers(model)) == ["0", "1"]
    assert model[0].bias is layers[0].bias
