"""Models that stay packed in transformers, and the commands that run them."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests import vectors
from tests.checkpoint.models import Q, llama, load, save
from tests.formats.test_reference import LargestTemporary
from tests.support import DEFAULTS, assert_same, label, run_python
from weightpress.engines._layers import weight_bytes
from weightpress.engines._text import read_text

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may)")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCALE = Q.replace("weight", "weight_scale")


def logits(model):
    with torch.no_grad():
        return model(torch.arange(16, device=model.device)[None]).logits.cpu().float()


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_close(actual, expected, limit=0.02):
    assert (actual - expected).norm() <= limit * expected.norm()


def packed_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, wp.Linear)}


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_every_format_loads_packed(format, tmp_path, out):
    wp.compress(save(tmp_path / "src", *llama(like=format)), out, format.name)
    wp.decompress(out, tmp_path / "dense")
    model = wp.load_model(out, dtype=torch.float32)
    assert len(packed_layers(model)) == 14
    assert format.embeddings or model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(logits(model), logits(stock(tmp_path / "dense", dtype=torch.float32)))


@pytest.mark.parametrize("tied", [True, False])
def test_lossless_embeddings_stay_packed(tied, tmp_path, out):
    src = save(tmp_path / "src", *llama(tied=tied))
    wp.compress(src, out, "lossless")
    dense = stock(src)
    for model in (wp.load_model(out, device="cpu"), wp.pack_model(stock(src), "lossless")):
        model.tie_weights()
        assert isinstance(model.get_input_embeddings(), wp.Embedding)
        assert weight_bytes(model) < 0.92 * weight_bytes(dense)  # K = 192 is padded
        assert_close(logits(model), logits(dense))
        model.save_pretrained(tmp_path / "saved")
        assert wp.verify(src, tmp_path / "saved").ok
        assert_same(logits(wp.load_model(tmp_path / "saved", device="cpu")), logits(model))


def test_the_kernels_run_it(src, out, device):
    wp.compress(src, out, "int4")
    model = wp.load_model(out, backend="triton", device=device)
    assert {layer.backend for layer in packed_layers(model).values()} == {"triton"}
    assert_close(logits(model), logits(stock(out)))


def test_loading_never_holds_a_dense_weight(tmp_path, out):
    wp.compress(save(tmp_path / "src", *llama(inner=1024, zeros=0.6)), out, "bitmask")
    with LargestTemporary() as mode:
        wp.load_model(out, device="cpu")
    seen = [t for views in mode.sizes.values() for t in views if not t.is_meta]
    assert max(t.numel() for t in seen if t.dtype in (torch.bfloat16, torch.int16)) < 1024 * 128 / 2


@pytest.mark.parametrize("name", ["bitmask_bf16", "bitmask_bf16_legacy", "bitmask24_fp8"])
def test_sparse_checkpoints_of_compressed_tensors(name, out):
    folder = vectors.FOLDER / "sparse_checkpoints" / name
    wp.decompress(folder, out)
    assert_close(logits(wp.load_model(folder, activations=None)), logits(stock(out)))


@pytest.mark.parametrize(
    ("format", "options", "kind"),
    [("int8", {}, "int8"), ("fp8", {}, "fp8"), ("fp8", {"strategy": "block"}, "fp8-block")],
)
def test_declared_activations(format, options, kind, tmp_path, out):
    src = save(tmp_path / "src", *llama(inner=256))
    wp.compress(src, out, format, activations=format, **options)
    model = wp.load_model(out)
    assert_close(logits(model), logits(stock(out)), 0.12)
    model.save_pretrained(tmp_path / "saved")
    for loaded in (model, wp.load_model(tmp_path / "saved")):
        assert {layer.activations for layer in packed_layers(loaded).values()} == {kind}

    tensors, config = load(out)
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"]["dynamic"] = (
        False
    )
    save(out, tensors | {Q.replace("weight", "input_scale"): torch.ones(1)}, config)
    with pytest.raises(wp.WeightpressError, match=r"static activations.*activations=None"):
        wp.load_model(out)
    assert wp.load_model(out, activations=None).model.layers[0].mlp.up_proj.activations is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, r"missing tensor model\.norm\.weight"),
        ({"model.embed_tokens.weight": None}, r"missing tensor .*model\.embed_tokens\.weight"),
        ({SCALE: None}, "q_proj: missing tensor weight_scale"),
        ({"model.extra": torch.ones(2)}, r"unexpected tensor model\.extra"),
        ({Q.replace("weight", "bias"): torch.ones(128)}, r"unexpected tensor .*q_proj\.bias"),
        (
            {"model.norm.weight": torch.ones(1)},
            r"norm\.weight is \[1\], but the model needs \[128\]",
        ),
        ({SCALE: torch.ones(128, 3).bfloat16()}, "q_proj.weight: .* needs weight_scale"),
        ({"config": {"intermediate_size": 256}}, r"_proj\.weight: .* the model needs"),
        ({"config": {"num_hidden_layers": 1}}, r"layers\.1\..* has no such weight"),
        ({"config": {"model_type": "nothing"}}, "model_type .* got 'nothing'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_tensor_names_itself(change, message, src, out):
    wp.compress(src, out, "int4")
    tensors, config = load(out)
    tensors = {k: v for k, v in (tensors | change).items() if isinstance(v, torch.Tensor)}
    with pytest.raises(wp.WeightpressError, match=message):
        wp.load_model(save(out, tensors, config | change.get("config", {})))


def test_plain_from_pretrained_loads_ours_after_the_import(tmp_path, out):
    wp.compress(save(tmp_path / "src", *llama(zeros=0.5)), out, "bitmask")
    tensors, config = load(out)
    del tensors["model.norm.weight"]
    code = """if True:
        import sys, transformers, weightpress.engines.transformers
        for folder in sys.argv[1:]:
            print(transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp)
    """
    run = run_python("-c", code, out, save(tmp_path / "broken", tensors, config))
    assert run.stdout.count("format=bitmask") == 3
    assert "missing tensor model.norm.weight" in run.stderr


def small(model_type, **settings):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 96}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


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


def test_a_mamba_mixer_keeps_the_weights_that_it_reads(tmp_path, out):
    model = small("mamba", time_step_rank=32)
    model.save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int8")
    expected = logits(model)
    for packed in (wp.load_model(out), wp.pack_model(model, "int8")):
        assert len(packed_layers(packed)) == 2
        assert_close(logits(packed), expected)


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


def test_a_packed_head_is_untied(tmp_path, out):
    tensors, config = llama(tied=False)
    head = wp.encode(tensors["lm_head.weight"], "int4", group_size=64)
    wp.compress(save(tmp_path / "src", tensors, config), out, "int4")
    tensors, config = load(out)
    del tensors["lm_head.weight"]
    tensors |= {f"lm_head.{name}": tensor for name, tensor in head.tensors.items()}
    model = wp.load_model(save(out, tensors, config | {"tie_word_embeddings": True}), device="cpu")
    assert_same(model.lm_head.prepared.to_packed().tensors, head.tensors)
    assert not model.config.tie_word_embeddings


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


@pytest.fixture
def talker(src, out):
    """A packed Llama with a token for each printable character and for ESC."""
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {chr(32 + i): i for i in range(94)} | {"\n": 94, "\x1b": 95}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(src)
    wp.compress(src, out, "int4")
    return out


def test_generate(talker, cli):
    command = ("generate", talker, "a \x1b", "--max-new-tokens", 5, "--device", "cpu")
    report, run = json.loads(cli(*command, "--json").out), cli(*command)
    model = wp.load_model(talker, device="cpu")
    ids = model.generate(torch.tensor([[65, 0, 95]]), max_new_tokens=5, do_sample=False)[0, 3:]
    assert report["text"] == transformers.AutoTokenizer.from_pretrained(talker).decode(ids)
    assert (report["new_tokens"], report["weight_bytes"]) == (5, weight_bytes(model))
    assert run.out == report["text"].replace("\x1b", "\\x1b") + "\n"
    assert "tokens/s" in run.err
    assert "prompt must have" in cli("generate", talker, "").err


def test_generate_names_what_is_wrong(talker, src, cli):
    def run(*flags, prompt="a~", folder=talker):
        return cli("generate", folder, prompt, "--max-new-tokens", 2, *flags)

    (talker / "generation_config.json").write_text('{"num_beams": 2}')
    assert run("--temperature", 1e-45).out == run().out != ""
    assert "not UTF-8" in run(prompt="\udcff").err
    assert "need packed layers" in run("--activations", "int8", folder=src).err
    (talker / "chat_template.jinja").write_text("{{ raise_exception('no') }}")
    assert "try --raw" in run().err
    tensors, config = load(talker)
    tensors["model.norm.weight"][0] = math.nan
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:70]
    (talker / "config.json").write_text(json.dumps(config | {"vocab_size": 70}))
    save_file(tensors, talker / "model.safetensors")
    assert "logits are not finite" in run("--raw").err
    assert "token 90, but the model has only 70" in run("--raw", prompt="z").err


def test_eval(talker, src, tmp_path, cli):
    (text := tmp_path / "text").write_text("abcdefg\nhij")
    run = cli("eval", talker, "--text", text, "--original", src, "--context", 5, "--json")
    ours, original = json.loads(run.out)["models"]
    ids = transformers.AutoTokenizer.from_pretrained(src)("abcdefg\nhi", return_tensors="pt")
    loss = stock(src)(windows := ids["input_ids"].view(2, 5), labels=windows).loss
    assert original["perplexity"] == pytest.approx(loss.exp().item(), rel=0.01)
    assert ours["perplexity"] != original["perplexity"]
    assert f"{ours['perplexity']:.2f}" in cli("eval", talker, "--text", text, "--context", 5).out
    text.write_text("a")
    assert "at least 2 tokens, got 1" in cli("eval", talker, "--text", text).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(encoding, newline, tmp_path):
    (path := tmp_path / "text").write_text("café\nau lait\n", encoding, newline=newline)
    assert read_text(path) == "café\nau lait\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_text_of_an_unknown_encoding_is_refused(encoding, tmp_path):
    (path := tmp_path / "text").write_text("one\ncafé au lait", encoding)
    with pytest.raises(wp.WeightpressError, match="save it as UTF-8"):
        read_text(path)


@pytest.mark.hub
def test_smollm2_stays_packed_and_agrees_with_stock_transformers(out, cli):
    wp.compress(SMOL, out, "int4")
    model = wp.load_model(out)
    exact = logits(stock(out, dtype=torch.float32))
    assert (logits(model) - exact).norm() < 2 * (logits(stock(out)) - exact).norm()
    assert weight_bytes(model) < 120e6
    assert (
        "Paris"
        in cli("generate", out, "The capital of France is", "--raw", "--max-new-tokens", 4).out
    )


@pytest.mark.hub
def test_real_weights_take_at_most_76_percent_in_lossless(out):
    report = wp.compress(SMOL, out, "lossless")
    assert report.nbytes <= 0.76 * report.dense_nbytes
    assert not any(tensor.error for tensor in report.tensors)


@pytest.mark.hub
def test_distilgpt2(out, tmp_path):
    wp.compress("distilbert/distilgpt2", out, "int8")
    model, dense = wp.load_model(out), stock("distilbert/distilgpt2")
    assert len(packed_layers(model)) == 24
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_close(logits(model).softmax(2), logits(dense).softmax(2), 0.1)
    assert_close(logits(wp.pack_model(dense, "int8")), logits(model), 1e-4)
