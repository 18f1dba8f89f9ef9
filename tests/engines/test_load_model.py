"""Checkpoints that load in transformers and stay packed."""

import pytest
import torch

import weightpress as wp
from tests import vectors
from tests.checkpoint.models import Q, llama, load, save
from tests.engines.live import SMOL, assert_close, logits, packed_layers, small, stock
from tests.formats.test_reference import LargestTemporary
from tests.support import DEFAULTS, assert_same, label, run_python
from weightpress.engines._layers import weight_bytes

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may)")

SCALE = Q.replace("weight", "weight_scale")


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_every_format_loads_packed(format, tmp_path, out):
    wp.compress(save(tmp_path / "src", *llama(like=format)), out, format.name)
    wp.decompress(out, tmp_path / "dense")
    model = wp.load_model(out, dtype=torch.float32)
    assert len(packed_layers(model)) == 14
    assert format.name == "lossless" or model.lm_head.weight is model.model.embed_tokens.weight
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


def test_lossless_tables_that_cannot_stay_packed_are_decoded(tmp_path, out):
    model = small("gpt2").bfloat16()
    model.save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "lossless")
    loaded = wp.load_model(out, device="cpu")
    assert_same(loaded.transformer.wpe.weight.data, model.transformer.wpe.weight.data)
    assert_close(logits(loaded), logits(model))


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
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["input_activations"]["dynamic"] = False
    save(out, tensors | {Q.replace("weight", "input_scale"): torch.ones(1)}, config)
    with pytest.warns(UserWarning, match=r"static activations.*16-bit"):
        assert wp.load_model(out).model.layers[0].mlp.up_proj.activations is None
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


def test_a_mamba_mixer_keeps_the_weights_that_it_reads(tmp_path, out):
    model = small("mamba", time_step_rank=32)
    model.save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int8")
    tensors, config = load(tmp_path / "src")  # by names alone, as others do, all four are packed
    wp.compress(save(tmp_path / "bare", tensors, {}), all_four := tmp_path / "four", "int8")
    save(all_four, load(all_four)[0], config | load(all_four)[1])
    expected = logits(model)
    for packed in (wp.load_model(out), wp.load_model(all_four), wp.pack_model(model, "int8")):
        assert len(packed_layers(packed)) == 2
        assert_close(logits(packed), expected)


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


@pytest.mark.hub
def test_smollm2_stays_packed_and_agrees_with_stock_transformers(out, cli):
    wp.compress(SMOL, out, "int4")
    model = wp.load_model(out)
    exact = logits(stock(out, dtype=torch.float32))
    assert (logits(model) - exact).norm() < 2 * (logits(stock(out)) - exact).norm()
    assert weight_bytes(model) < 120e6
    run = cli("generate", out, "The capital of France is", "--raw", "--max-new-tokens", 4)
    assert "Paris" in run.out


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
