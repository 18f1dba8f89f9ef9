"""Other libraries' loaders after `keep_packed`, and the options that `load_model` passes on."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightpress as wp
from tests.engines.live import assert_close, logits, packed_layers, small, stock, transformers
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may)")


@pytest.fixture
def src(tmp_path):
    small("llama", intermediate_size=128, num_hidden_layers=2).save_pretrained(tmp_path / "src")
    return tmp_path / "src"


@pytest.mark.usefixtures("keeping_packed")
@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4", "gptq", "awq", "nf4", "q8_0"])
def test_from_pretrained_is_load_model(format, src, out):
    wp.compress(src, out, format)
    model = stock(out)
    assert len(packed_layers(model)) == 14
    assert_same(logits(model), logits(wp.load_model(out, device="cpu")))


@pytest.mark.usefixtures("keeping_packed")
def test_settings_beside_the_config_are_found(src, out):
    wp.compress(src, out, "gptq")
    expected = logits(stock(out))
    config = json.loads((out / "config.json").read_bytes())
    (out / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (out / "config.json").write_text(json.dumps(config))
    assert_same(logits(stock(out)), expected)


def test_the_stock_loader_keeps_what_is_not_ours(src, out, keeping_packed):
    wp.compress(src, out, "int4")
    assert not packed_layers(stock(src))
    decoding = transformers.CompressedTensorsConfig(dequantize=True)
    assert not packed_layers(stock(out, quantization_config=decoding))
    wp.keep_packed(False)
    assert not packed_layers(stock(out))


@pytest.mark.usefixtures("keeping_packed")
def test_a_new_head_may_be_missing_but_nothing_else(src, out):
    wp.compress(src, out, "int4")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    with pytest.warns(UserWarning, match="does not build lm_head"):
        model = load(out, num_labels=3)
    assert (logits(model).shape, len(packed_layers(model))) == ((1, 3), 14)
    assert 0 < model.score.weight.std() < 0.1
    model.save_pretrained(saved := out.with_name("saved"))
    with pytest.raises(wp.WeightpressError, match=r"score\.weight is \[3, 64\]"):
        load(saved, num_labels=5)
    resized = load(saved, num_labels=5, ignore_mismatched_sizes=True)
    assert (logits(resized).shape, 0 < resized.score.weight.std() < 0.1) == ((1, 5), True)
    tensors = load_file(out / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, out / "model.safetensors")
    with pytest.raises(wp.WeightpressError, match=r"missing tensor model\.norm"):
        load(out)


@pytest.mark.hub
def test_sentence_transformers(out, keeping_packed):
    library = pytest.importorskip("sentence_transformers")
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sleeps.", "Prices rose."]
    wp.compress(name, out, "int8")
    expected = library.SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    for keeps in (True, False):
        wp.keep_packed(keeps)
        model = library.SentenceTransformer(str(out), device="cpu")
        assert_close(model.encode(texts, convert_to_tensor=True), expected, 0.05)
        assert len(packed_layers(model)) == 37 * keeps
        if keeps:
            model.save(str(saved := out.with_name("saved")))
            assert len(packed_layers(library.SentenceTransformer(str(saved), device="cpu"))) == 37


@pytest.mark.hub
def test_whisper(out, keeping_packed):
    name, sound = "openai/whisper-tiny", torch.sin(torch.arange(16000) / 9).numpy()
    wp.compress(name, out, "int8")

    def hear(model):
        listener = transformers.pipeline("automatic-speech-recognition", model, device="cpu")
        text = listener(sound, generate_kwargs={"language": "en", "max_new_tokens": 4})["text"]
        return text, len(packed_layers(listener.model))

    expected = hear(name)[0]
    assert hear(str(out)) == (expected, 64)
    wp.keep_packed(False)
    assert hear(str(out)) == (expected, 0)


def test_load_model_passes_options_on(src, out, tmp_path):
    wp.compress(src, out, "int4")
    expected = logits(wp.load_model(out, device="cpu"))
    model = wp.load_model(
        out, attn_implementation="eager", device_map="cpu", use_cache=False, torch_dtype="bfloat16"
    )
    chosen = model.config._attn_implementation, model.config.use_cache, model.dtype
    assert chosen == ("eager", False, torch.bfloat16)
    assert_same(logits(wp.load_model(out, device_map="auto", max_memory={"cpu": "1GB"})), expected)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.rotary_emb"], "cpu")
    places |= {"model.layers.1": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    model = wp.load_model(out, device_map=places, offload_folder=tmp_path / "offload")
    assert len(packed_layers(model)) == 14
    assert_same(logits(model), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"variant": "fp16"}, "name the file"),
        ({"quantization_config": {}}, "pack_model"),
        ({"atn_implementation": "eager"}, "takes atn_implementation"),
    ],
)
def test_load_model_names_an_option_that_it_cannot_take(options, message, src):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.load_model(src, **options)


def test_a_models_own_code_runs_only_if_it_is_trusted(src, out, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    wp.compress(src, out, "int4")
    expected = logits(wp.load_model(out, device="cpu"))
    (out / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((out / "config.json").read_bytes())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    (out / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(wp.WeightpressError, match="'own'"):
        wp.load_model(out)
    model = wp.load_model(out, device="cpu", trust_remote_code=True)
    assert (type(model).__name__, len(packed_layers(model))) == ("Own", 14)
    assert_same(logits(model), expected)
