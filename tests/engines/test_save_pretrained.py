"""`save_pretrained` writes what `compress` would, whole or not at all."""

import errno
from unittest import mock

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import Q, contents, llama, load, save
from tests.engines.live import assert_close, logits, small, stock
from tests.engines.test_experts import expert_model
from tests.support import assert_same
from weightpress.checkpoint.io.safetensors_file import TensorLocation

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers|Pruning|mxfp4 stores)")


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "int4", {}),
        ("llama", "int8", {"activations": "int8", "ignore": "o_proj"}),
        ("llama", "awq", {}),
        ("llama", "nf4", {}),
        ("llama", "nvfp4", {}),
        ("llama", "lossless", {}),
        ("llama", "bitmask", {"prune": 0.5, "layers": {"down": "mxfp4"}}),
        ("gpt2", "fp8", {}),
        ("mixtral", "mxfp4", {}),
        ("mixtral", "gptq", {}),
        ("qwen3_moe", "fp8", {"strategy": "tensor"}),
        ("gpt_oss", "int4", {}),
    ],
)
def test_the_files_are_those_of_compress(kind, format, options, tmp_path, out):
    src = tmp_path / "src"
    if kind in ("llama", "gpt2"):
        model = small(kind, intermediate_size=128, tie_word_embeddings=True)
        model.bfloat16().save_pretrained(src)
    else:
        expert_model(kind, src)
    wp.compress(src, out, format, **options)
    packed, loaded = wp.pack_model(stock(src), format, **options), wp.load_model(out, device="cpu")
    assert_same(logits(packed), logits(loaded))
    (out / "README.md").unlink()
    for name, model in (("packed", packed), ("loaded", loaded)):
        model.save_pretrained(tmp_path / name)
        assert load(tmp_path / name)[1] == load(out)[1]
        assert_same(load(tmp_path / name)[0], load(out)[0])
        assert contents(tmp_path / name).keys() == contents(out).keys()


def test_a_failed_save_leaves_the_earlier_model(src, out, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, model = contents(src), wp.pack_model(stock(src), "int4")
    monkeypatch.setattr(TensorLocation, "write_bytes", fail)
    for folder in (src, out):
        with pytest.raises(wp.WeightpressError, match="No space left"):
            model.save_pretrained(folder)
    assert contents(src) == before
    assert not out.exists()


def test_a_save_replaces_the_model_in_a_folder_and_keeps_the_rest(src, out):
    folder, model = save(out, *llama(), shards=2), wp.pack_model(stock(src), "int4")
    for size, shards in [("80kB", 3), ("1GB", 1)]:
        model.save_pretrained(folder, max_shard_size=size)
        assert len(list(folder.glob("*.safetensors"))) == shards
        assert (folder / "model.safetensors.index.json").exists() == (shards > 1)
        assert_same(logits(wp.load_model(folder, device="cpu")), logits(model))
    assert (folder / "tokenizer.json").exists()


@pytest.mark.parametrize("format", ["int4", "lossless"])
def test_saving_the_config_again_changes_nothing(format, src, out):
    model = wp.pack_model(stock(src), format)
    model.save_pretrained(out)
    config = load(out)[1]["quantization_config"]
    for owner in (model, wp.load_model(out)):
        owner.config.save_pretrained(out)
        assert load(out)[1]["quantization_config"] == config


@pytest.mark.parametrize(("format", "ignore"), [("nvfp4", ()), ("int4", r"\.experts\.")])
def test_experts_that_stock_transformers_would_lose_are_saved_in_our_dialect(
    format, ignore, tmp_path, out
):
    model = wp.pack_model(stock(expert_model("mixtral", tmp_path / "src")), format, ignore=ignore)
    model.save_pretrained(out)
    assert load(out)[1]["quantization_config"]["quant_method"] == "weightpress"
    assert_same(logits(stock(out)), logits(model))
    assert wp.verify(tmp_path / "src", out).ok


@pytest.mark.parametrize("kind", ["biogpt", "roberta"])
def test_stock_transformers_finds_a_tied_head_of_any_name(kind, tmp_path, out):
    model = small(kind, intermediate_size=128, is_decoder=True)
    model.save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "fp8")
    wp.pack_model(model, "fp8").save_pretrained(tmp_path / "saved")
    for folder in (out, tmp_path / "saved"):
        assert_close(logits(stock(folder)), logits(model))


def test_a_model_with_peft_adapters_inside_is_refused(src, out):
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(target_modules=["q_proj"])
    model = peft.get_peft_model(wp.pack_model(stock(src), "int4"), adapter)
    with pytest.raises(wp.WeightpressError, match="save the PeftModel"):
        model.get_base_model().save_pretrained(out)
    model.save_pretrained(out)
    assert (out / "adapter_model.safetensors").exists()


def test_only_the_main_process_writes(src, out):
    wp.pack_model(stock(src), "int4").save_pretrained(out, is_main_process=False)
    assert not out.exists()


def shuffle_columns(tensors):
    key = Q.replace("weight", "g_idx")
    return tensors | {key: tensors[key].roll(1)}


def pack_the_head(tensors):
    head = wp.encode(tensors.pop("lm_head.weight"), "gptq", group_size=64)
    return tensors | {f"lm_head.{name}": tensor for name, tensor in head.tensors.items()}


@pytest.mark.parametrize("change", [shuffle_columns, pack_the_head])
def test_what_a_peers_config_would_misdescribe_is_saved_in_our_dialect(change, tmp_path, out):
    wp.compress(save(tmp_path / "src", *llama(tied=False)), out, "gptq")
    tensors, config = load(out)
    model = wp.load_model(save(out, change(tensors), config), device="cpu")
    model.save_pretrained(tmp_path / "saved")
    assert load(tmp_path / "saved")[1]["quantization_config"]["quant_method"] == "weightpress"
    assert_same(logits(wp.load_model(tmp_path / "saved", device="cpu")), logits(model))


@pytest.mark.parametrize("group_size", [64, None])
def test_a_w8a8_state_dict_in_grouped_int8_loads_whole(group_size):
    def model(**options):
        return wp.pack_model(torch.nn.Sequential(torch.nn.Linear(192, 32)), "int8", **options)

    stored, fresh = model(group_size=group_size), model(activations="int8")
    fresh.load_state_dict(stored.state_dict())
    assert_same(fresh.state_dict(), stored.state_dict())
    assert fresh[0].activations == "int8"


def test_a_state_dict_with_dense_experts_loads_if_they_are_ignored(tmp_path):
    src = expert_model("mixtral", tmp_path)
    state = wp.pack_model(stock(src), "int4", ignore=r"\.experts\.").state_dict()
    assert state["model.layers.0.mlp.experts.down_proj"].shape == (4, 64, 64)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*experts\.down_proj"):
        wp.pack_model(stock(src), "int4").load_state_dict(state)
    wp.pack_model(stock(src), "int4", ignore=r"\.experts\.").load_state_dict(state)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_packing_saving_and_loading_take_linear_work(kind, tmp_path):
    def calls(layers):
        settings = {"num_local_experts": 2} if kind == "mixtral" else {}
        model = small(
            kind, num_hidden_layers=layers, intermediate_size=32, num_key_value_heads=4, **settings
        )
        with mock.patch.object(
            torch.nn.Module,
            "named_modules",
            autospec=True,
            side_effect=torch.nn.Module.named_modules,
        ) as visits:
            wp.pack_model(model, "int4").save_pretrained(tmp_path / str(layers))
            wp.load_model(tmp_path / str(layers))
        return visits.call_count

    one, two, four = calls(1), calls(2), calls(4)
    assert 0 < four - two <= 2 * (two - one)


@pytest.mark.parametrize("format", ["int4", "gptq", "nf4"])
def test_a_dense_tensor_that_looks_like_codes_is_saved_readably(format, src, out, tmp_path):
    model = wp.pack_model(stock(src), format)
    model.table = torch.nn.Module()
    model.table.register_buffer("weight", torch.arange(8, dtype=torch.int8))
    with pytest.warns(UserWarning, match="In the usual layout"):
        model.save_pretrained(out)
    wp.decompress(out, tmp_path / "dense")
    assert_same(load(tmp_path / "dense")[0]["table.weight"], model.table.weight)


def test_experts_load_pack_and_save_under_autocast(tmp_path):
    src = expert_model("mixtral", tmp_path / "src")
    wp.compress(src, tmp_path / "expected", "int4")
    with torch.autocast("cpu", torch.float16):  # the model is in bf16
        packed = wp.pack_model(wp.load_model(src, device="cpu"), "int4")
        packed.save_pretrained(tmp_path / "packed")
        wp.load_model(tmp_path / "expected", device="cpu").save_pretrained(tmp_path / "loaded")
    assert_same(load(tmp_path / "packed")[0], load(tmp_path / "loaded")[0])
