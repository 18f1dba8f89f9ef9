"""A packed model is built on the meta device, and then given a state dict."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import weightpress as wp
from tests.engines.live import logits, packed_layers, small
from tests.support import assert_same
from weightpress.formats.registry import make_format
from weightpress.specs import Spec

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers|There is nothing)")


def layer(device):
    return torch.nn.Sequential(torch.nn.Linear(256, 64, dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize("format", wp.list_formats())
def test_every_format(format):
    real, x = layer("cpu"), torch.randn(3, 256).bfloat16()
    spec = Spec((64, 256), torch.bfloat16)
    real[0].weight.data = make_format(format, {}).example(spec, torch.Generator().manual_seed(0))
    state = wp.pack_model(real, format).state_dict()
    model = wp.pack_model(layer("meta"), format)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert model.state_dict().keys() == state.keys()
    model.load_state_dict(state, assign=True)
    assert_same(model(x), real(x))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"layers": {"down_proj": "int8"}, "activations": "int8"}),
        ("llama", {"embeddings": "int8"}),
        ("mixtral", {}),
        ("gpt2", {}),
    ],
)
def test_a_whole_model(model_type, options):
    real = small(model_type, intermediate_size=128, num_key_value_heads=4, tie_word_embeddings=True)
    with accelerate.init_empty_weights():
        model = type(real)(copy.deepcopy(real.config)).eval()
    model.tie_weights()
    for each in (real, model):
        wp.pack_model(each, "int4", **options)
    assert model.num_parameters() == real.num_parameters()
    model.load_state_dict(real.state_dict(), assign=True)
    assert_same(logits(model), logits(real))


@pytest.mark.parametrize("format", ["int4", "fp8", "awq", "nf4", "q8_0"])
def test_the_tensors_of_a_checkpoint_are_a_state_dict(format, tmp_path, out):
    (dense := small("llama", intermediate_size=128)).save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, format)
    with accelerate.init_empty_weights():
        model = wp.pack_model(type(dense)(dense.config).eval(), format)
    state = load_file(out / "model.safetensors")
    model = copy.deepcopy(model)
    model.load_state_dict(state, assign=True)
    assert len(packed_layers(model)) == 7
    assert_same(logits(model), logits(wp.load_model(out, device="cpu")))


def test_the_tensors_of_another_width_are_refused():
    tensors = wp.encode(torch.randn(64, 256).bfloat16(), "int8").tensors
    model = wp.pack_model(layer("meta"), "int7")
    with pytest.raises(RuntimeError, match="Missing key"):
        model[0].load_state_dict(tensors | {"bias": torch.ones(64)}, assign=True)


def test_nothing_computes_before_the_weights_are_loaded():
    real, x = wp.pack_model(layer("cpu"), "int4"), torch.ones(1, 256).bfloat16()
    model = wp.pack_model(layer("meta"), "int4")
    with pytest.raises(RuntimeError, match="assign=True"), pytest.warns(UserWarning, match="meta"):
        model.load_state_dict(real.state_dict())
    model.to_empty(device="cpu")
    for run in (model, lambda x: wp.linear(x, model[0].prepared, backend="triton")):
        with pytest.raises(wp.WeightpressError, match="load a state dict"):
            run(x)
    model.load_state_dict(real.state_dict())
    assert_same(model(x), real(x))


def test_weights_that_are_only_offloaded_are_not_taken_for_absent():
    model = accelerate.cpu_offload(layer("cpu"), torch.device("cpu"))
    with pytest.raises(wp.WeightpressError, match=r"0\.weight is on the meta device"):
        wp.pack_model(model, "int4")
