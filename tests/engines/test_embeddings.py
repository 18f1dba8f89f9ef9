"""`embeddings=` and `dtype=`: what is left when the linear layers are small."""

import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests.calibration.support import small_calibration
from tests.checkpoint.models import load
from tests.engines.live import assert_close, logits, small, stock
from tests.engines.sweep.small_models import outputs, save_small_model
from tests.support import assert_same
from weightpress.calibration.samples import make_samples
from weightpress.engines._layers import weight_bytes

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers|`load_model` must)")
NORM = "model.norm.weight"


def llama(folder, tied=True, dtype=torch.bfloat16):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 512}
    small("llama", tie_word_embeddings=tied, **sizes).to(dtype).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("embeddings", ["int8", "int4:group_size=32,symmetric=false", "nvfp4"])
def test_they_stay_packed_and_a_tied_head_shares_the_bytes(embeddings, tied, tmp_path, out):
    src = llama(tmp_path / "src", tied)
    with pytest.warns(UserWarning, match="these quantized embeddings"):
        report = wp.compress(src, out, "int4", embeddings=embeddings)
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    loaded, live = wp.load_model(out), wp.pack_model(stock(src), "int4", embeddings=embeddings)
    assert_same(logits(live), logits(loaded))
    assert_close(logits(loaded), logits(stock(tmp_path / "dense")))
    assert weight_bytes(loaded) < 1.05 * report.nbytes < 0.45 * report.dense_nbytes
    live.save_pretrained(tmp_path / "saved")
    assert wp.verify(src, tmp_path / "saved").ok
    assert_same(logits(wp.load_model(tmp_path / "saved")), logits(loaded))


@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5", "gemma3", "whisper", "bart"])
def test_other_architectures(kind, tmp_path, out):
    model_class, inputs = save_small_model(kind, src := tmp_path / "src")
    report = wp.compress(src, out, "int8", embeddings="int8")
    tables = [t.name for t in report.tensors if t.reason in ("embedding", "output head")]
    assert all(
        any(word in name for word in ("pos", "wpe", "type", "bias", "cls")) for name in tables
    )
    wp.decompress(out, tmp_path / "dense")
    expected = outputs(model_class.from_pretrained(tmp_path / "dense"), inputs)
    assert_close(outputs(wp.load_model(out), inputs), expected)


@pytest.mark.parametrize("format", ["int8", "lossless"])
@pytest.mark.parametrize("kind", ["bert", "t5", "bart"])
def test_a_tied_table_that_is_stored_several_times(kind, format, tmp_path, out):
    model_class, inputs = save_small_model(kind, src := tmp_path / "src")
    model = model_class.from_pretrained(src, dtype=torch.bfloat16)
    model.config.save_pretrained(src)
    (src / "model.safetensors").unlink()
    torch.save(model.state_dict(), src / "pytorch_model.bin")
    wp.compress(src, out, format, embeddings=format)
    loaded = wp.load_model(out)
    assert_close(outputs(loaded, inputs), outputs(model, inputs), 0.1)
    loaded.save_pretrained(tmp_path / "saved")
    assert_same(outputs(wp.load_model(tmp_path / "saved"), inputs), outputs(loaded, inputs))


def test_a_packed_embedding_compiles_whole():
    table, ids = wp.Embedding(wp.encode(torch.randn(20, 64), "int8")), torch.tensor([[3, 19]])
    assert_same(torch.compile(table, fullgraph=True, backend="aot_eager")(ids), table(ids))


def test_without_a_config_positions_stay_dense(tmp_path, out):
    names = ("wte", "wpe", "h.0.fc")
    save_file(
        {f"{n}.weight": torch.randn(64, 64) for n in names}, src := tmp_path / "a.safetensors"
    )
    formats = {t.name: t.format for t in wp.compress(src, out, embeddings="int8").tensors}
    assert [formats[f"{name}.weight"] for name in names] == ["int8", None, "int4"]


def test_a_cast_spares_what_transformers_keeps_in_fp32(tmp_path, out):
    model_class, _ = save_small_model("deepseek_v3", src := tmp_path / "src")
    model_class.from_pretrained(src).float().save_pretrained(src)
    report = wp.compress(src, out, "int8", dtype="bfloat16")
    wide = [tensor.name for tensor in report.tensors if tensor.dtype == "float32"]
    assert any(name.endswith("e_score_correction_bias") for name in wide)
    assert all(".mlp.gate." in name for name in wide)
    assert wp.verify(src, out).ok


@pytest.mark.parametrize("tied", [True, False])
def test_a_calibrations_kl_includes_them(tied, tmp_path, out):
    src, calibration = llama(tmp_path / "src", tied, torch.float32), small_calibration()
    report = wp.compress(src, out, "int8", embeddings="int3", calibration=calibration)
    assert not [warning for warning in report.warnings if "only rounded" in warning]
    held_out = make_samples(calibration, stock(src), lambda: None, True).held_out[0]
    with torch.no_grad():
        p, q = (wp.load_model(m)(**held_out.kwargs).logits[0].log_softmax(1) for m in (src, out))
    assert report.kl == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=0.01)
    assert wp.verify(src, out).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embeddings": "bitmask"}, "dense quantized format"),
        ({"embeddings": "int9"}, "int9"),
        ({"embeddings": "int8", "prune": 0.5}, "that is pruned"),
        ({"dtype": "float32"}, "bfloat16 or float16"),
        ({"dtype": "tensor"}, "bfloat16 or float16"),
    ],
)
def test_refusals(src, out, options, message):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.compress(src, out, "int4", **options)


def test_a_cast_gives_the_output_of_a_model_saved_in_that_dtype(tmp_path, out):
    src = llama(tmp_path / "src", dtype=torch.float32)
    (note,) = (n for n in wp.compress(src, out, "int4", dry_run=True).notes if "float32" in n)
    assert "--dtype" in note
    wp.compress(src, out, "int4", dtype=torch.float16)
    wp.compress(llama(tmp_path / "half", dtype=torch.float16), tmp_path / "plain", "int4")
    (tensors, config), (expected, plain_config) = load(out), load(tmp_path / "plain")
    assert_same(tensors, expected)
    assert config["quantization_config"]["producer"].pop("cast") == "float16"
    assert config == plain_config
    assert wp.verify(src, out).ok


@pytest.mark.parametrize(("factor", "message"), [(1e5, "overflows"), (1e-8, "underflow")])
def test_a_cast_that_would_spoil_a_tensor_is_refused(factor, message, tmp_path, out):
    tensors = load(src := llama(tmp_path / "src"))[0]
    save_file(tensors | {NORM: tensors[NORM] * factor}, src / "model.safetensors")
    with pytest.raises(wp.WeightpressError, match=f"{NORM}.*{message}"):
        wp.compress(src, out, "int4", dtype="float16")
    assert not out.exists()
