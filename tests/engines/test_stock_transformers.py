"""Our output is written so that stock transformers runs it rightly, or else refuses it."""

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import load
from tests.engines.live import small, transformers
from tests.engines.sweep.check import check_compress
from tests.engines.test_experts import EXPERTS, MOE

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = {"input_ids": torch.arange(3, 19)[None]}
SETTINGS = {
    "mixtral": EXPERTS["mixtral"],
    "phimoe": EXPERTS["mixtral"],
    "llama4_text": MOE | {"num_local_experts": 4, "intermediate_size_mlp": 64, "head_dim": 16},
    "falcon": {},
    # Its experts have no gate, so transformers concatenates nothing.
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"], "num_hidden_layers": 2}
    | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64}
    | {"num_key_value_heads": 4, "head_dim": 16},
}


def saved(kind, folder):
    model = small(kind, **SETTINGS[kind])
    for parameter in (p for p in model.parameters() if p.ndim > 1):
        torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return type(model)


@pytest.mark.parametrize(
    ("kind", "format", "options", "stock", "method"),
    [
        ("mixtral", "nvfp4", {}, "refuses", "weightpress"),
        ("mixtral", "mxfp8", {}, "refuses", "compressed-tensors"),
        ("mixtral", "int8-plain", {}, "refuses", "compressed-tensors"),
        ("mixtral", "int4", {"ignore": "experts"}, "refuses", "compressed-tensors"),
        ("mixtral", "fp8", {"ignore": "experts"}, "runs", "compressed-tensors"),
        ("mixtral", "int3", {}, "runs", "compressed-tensors"),
        ("mixtral", "int4", {"symmetric": False}, "refuses", "compressed-tensors"),
        ("mixtral", "int4", {"layers": {r"self_attn": "int8"}}, "runs", "compressed-tensors"),
        ("nemotron_h", "int8-plain", {}, "refuses", "weightpress"),
        ("llama4_text", "fp8", {"ignore": r"\.experts"}, "refuses", "weightpress"),
        ("falcon", "int4", {"layers": {"mlp": "int8"}}, "refuses", "compressed-tensors"),
    ],
)
def test_it_never_loads_garbage(kind, format, options, stock, method, tmp_path):
    model_class = saved(kind, src := tmp_path / "src")
    assert check_compress(model_class, src, INPUTS, tmp_path, format, **options) == (
        "packed",
        stock,
    )
    assert load(tmp_path / "out")[1]["quantization_config"]["quant_method"] == method


def test_convert_names_the_modules_as_the_model_does(tmp_path, out):
    saved("phimoe", tmp_path / "src")
    wp.compress(tmp_path / "src", tmp_path / "gptq", "gptq")
    wp.convert(tmp_path / "gptq", out)
    assert "model.layers.0.mlp.router" in load(out)[1]["quantization_config"]["ignore"]


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_an_encoder_decoder_generates(format, tmp_path, out):
    sizes = {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.BartConfig(vocab_size=96, d_model=64, init_std=0.2, **sizes)
    torch.manual_seed(0)
    model_class = transformers.BartForConditionalGeneration
    model_class(config).save_pretrained(tmp_path / "src")
    assert not wp.compress(tmp_path / "src", out, format).warnings
    models = model_class.from_pretrained(out), wp.load_model(out, device="cpu")
    theirs, ours = (model.generate(**INPUTS, max_new_tokens=4) for model in models)
    assert theirs.tolist() == ours.tolist()
