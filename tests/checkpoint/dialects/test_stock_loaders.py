"""Stock transformers loads what we write."""

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import llama, save
from tests.engines.live import SMOL, transformers
from tests.support import VARIANTS, assert_same, label, run_python
from weightpress.checkpoint.dialects.compressed_tensors import formats as ct_formats

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may)")


def logits(folder, auto="AutoModelForCausalLM"):
    model, info = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        return model(torch.arange(12)[None]).logits


@pytest.mark.parametrize("format", [f for f in VARIANTS if f.name in ct_formats.NAMES], ids=label)
def test_it_computes_what_we_decode(format, tmp_path, out):
    src = save(tmp_path / "src", *llama(inner=256, tied="4" in format.name))
    wp.compress(src, out, format.name, **format.options)
    wp.decompress(out, tmp_path / "dense")
    assert_same(logits(out), logits(tmp_path / "dense"))


def test_ragged_fp8_blocks(src, out, tmp_path):
    wp.compress(src, out, "fp8", strategy="block")
    wp.decompress(out, tmp_path / "dense")
    assert_same(logits(out), logits(tmp_path / "dense"))


@pytest.mark.parametrize(
    ("format", "activations", "options"),
    [
        ("int8", "int8", {}),
        ("int8-plain", "int8", {"strategy": "tensor"}),
        ("fp8", "fp8", {}),
        ("fp8", "fp8", {"strategy": "block"}),
    ],
)
def test_activations_are_quantized(format, activations, options, tmp_path, out):
    src = save(tmp_path / "src", *llama(inner=256, dtype=torch.float32))
    wp.compress(src, out, format, activations=activations, **options)
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    weight_only = logits(tmp_path / "dense")
    assert 0 < (logits(out) - weight_only).norm() / weight_only.norm() < 0.15


@pytest.mark.parametrize(
    ("model_type", "auto", "settings"),
    [
        ("qwen3_moe", "AutoModelForCausalLM", {"num_experts": 8, "moe_intermediate_size": 64}),
        ("gpt_neox", "AutoModelForCausalLM", {}),
        ("phi3", "AutoModelForCausalLM", {"pad_token_id": 0}),
        ("opt", "AutoModelForCausalLM", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
        ("bert", "AutoModelForMaskedLM", {}),
    ],
)
def test_other_architectures(model_type, auto, settings, tmp_path, out):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 96}
    config = transformers.AutoConfig.for_model(
        model_type, num_attention_heads=4, **sizes, **settings
    )
    torch.manual_seed(0)
    getattr(transformers, auto).from_config(config).save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int4")
    wp.decompress(out, tmp_path / "dense")
    assert_same(logits(out, auto), logits(tmp_path / "dense", auto))


def test_it_refuses_our_own_layout(tmp_path, out):
    wp.compress(save(tmp_path / "src", *llama(zeros=0.5)), out, "bitmask")
    code = f"import transformers as t; t.AutoModelForCausalLM.from_pretrained({str(out)!r})"
    error = run_python("-c", code).stderr.splitlines()[-1]  # a process without our plugin
    assert error.startswith("RuntimeError")
    assert "mismatch" in error


@pytest.mark.hub
@pytest.mark.parametrize(
    "format", ["int4", *(pytest.param(f, marks=pytest.mark.full) for f in ("int8", "fp8"))]
)
def test_a_real_model_still_answers(format, out):
    planned = wp.compress(SMOL, out, format, dry_run=True)
    assert wp.compress(SMOL, out, format).nbytes == planned.nbytes
    assert (out / "model.safetensors").stat().st_size <= (114e6 if format == "int4" else 167e6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    # Outside a chat, even the original only just prefers "Paris" to "the".
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    answer = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]
    assert "Paris" in tokenizer.decode(answer)
