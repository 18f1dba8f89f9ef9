"""`compress` and `pack_model` refuse a layer that its format would ruin, and no other."""

import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests.support import VARIANTS, example, label
from weightpress.planning.error_guard import require_usual_error


def normal(dtype=torch.bfloat16):
    return (torch.randn(32, 256, generator=torch.Generator().manual_seed(0)) / 50).to(dtype)


def loud(index, factor):
    weight = normal()
    weight[index] *= factor
    return weight


def model_of(weight):
    model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False))
    model[0].weight.data = weight
    return model


@pytest.mark.parametrize(
    ("format", "options", "weight", "message"),
    [
        ("awq", {}, normal() * 1e-7, "would change it by 100%"),  # its scales are fp16
        ("awq", {}, normal() * 1e-22, "would change it by 100%"),
        ("int8-plain", {"strategy": "tensor"}, loud(3, 1e4), "would lose 31 of its 32"),
        ("int4", {}, torch.full((32, 256), -65504.0).half(), "as infinity"),
    ],
    ids=["tiny", "tinier", "loud row", "overflow"],
)
def test_a_ruined_layer_is_refused_by_name(format, options, weight, message, tmp_path):
    model = model_of(weight)
    with pytest.raises(wp.WeightpressError, match=rf"tensor 0\.weight: .*{message}"):
        wp.pack_model(model, format, **options)
    assert type(model[0]) is torch.nn.Linear
    save_file({"fc.weight": weight}, src := tmp_path / "src.safetensors")
    with pytest.raises(wp.WeightpressError, match=rf"tensor fc\.weight: .*{message}"):
        wp.compress(src, tmp_path / "out", format, **options)
    assert not (tmp_path / "out").exists()


def test_verify_fails_a_layer_that_was_written_without_the_guard(tmp_path, monkeypatch):
    save_file({"fc.weight": normal() * 1e-7}, src := tmp_path / "src.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr("weightpress.planning.encoding.require_usual_error", lambda *_: None)
        wp.compress(src, tmp_path / "out", "awq")
    report = wp.verify(src, tmp_path / "out")
    assert not report.ok
    assert "would change it by 100%" in report.tensors[0].problem


@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_ordinary_and_dead_layers_pass(format):
    weight = example(format, (32, 256))
    outliers, half_dead = weight.clone(), weight.clone()
    outliers[::8, 5] *= 8
    half_dead[::2] *= 1e-12
    for each in (weight, outliers, half_dead, weight * 0, weight * 1e-36):
        decoded = wp.decode(wp.encode(each, format.name, **format.options))
        require_usual_error(format, decoded, each)


def test_what_pruning_removes_does_not_count():
    with pytest.warns(UserWarning, match=r"[Pp]run"):
        model = wp.pack_model(model_of(normal()), "bitmask+int8", prune=0.9)
    assert model[0].prepared.format == "bitmask+int8"
