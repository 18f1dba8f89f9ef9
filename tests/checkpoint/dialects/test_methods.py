"""The checkpoints of other quantizers: reading them, running them packed, and converting them."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import weightpress as wp
from tests import vectors
from tests.checkpoint.models import DOWN, Q, llama, load, save
from tests.engines.live import assert_close, logits, packed_layers, stock
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may|The scales)")


def peer_config(path, format):
    """As the peer that made a vector would describe it."""
    with safe_open(path, "pt") as file:
        meta = file.metadata()
    options, kind = json.loads(meta["options"]), path.parent.name
    if kind == "nf4":
        return {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    if kind in ("gptq", "awq", "fp8_scale_inv"):
        return {"quant_method": format.name, **options}
    group = {"targets": ["Linear"], "weights": options}
    return {
        "quant_method": "compressed-tensors",
        "format": meta["layout"],
        "config_groups": {"group_0": group},
    }


def checkpoint_of(path, folder):
    vector = vectors.load(path)
    config = {"dtype": str(vector.decoded.dtype).removeprefix("torch.")}
    config["quantization_config"] = peer_config(path, vector.format)
    return save(folder, {f"m.0.{k}": t for k, t in vector.tensors.items()}, config), vector


OTHERS = [p for p in vectors.PATHS if p.parent.name in ("gptq", "awq", "nf4", "fp8_scale_inv")]
OLD = [p for p in vectors.PATHS if p.name.startswith("old_")]


@pytest.mark.parametrize("path", OTHERS + OLD, ids=vectors.name)
def test_a_peers_tensors_decode_as_it_decodes_them(path, tmp_path, out):
    folder, vector = checkpoint_of(path, tmp_path / "src")
    wp.decompress(folder, out)
    assert_same(load(out)[0], {"m.0.weight": vector.decoded})


@pytest.mark.parametrize(
    "path", [p for p in OTHERS if p.parent.name in ("gptq", "awq")] + OLD, ids=vectors.name
)
def test_convert_changes_no_weight_or_says_why_it_cannot(path, tmp_path, out):
    folder, (format, weight, tensors, decoded, _) = checkpoint_of(path, tmp_path / "src")
    groups = tensors.get("g_idx", tensors.get("weight_g_idx", torch.zeros(2)))
    if groups.diff().min() < 0:
        with pytest.raises(wp.WeightpressError, match=r"m\.0\.weight: .*desc_act"):
            wp.convert(folder, out)
        assert not out.parent.exists()
        return
    size = None
    if weight.shape[1] % (format.options["group_size"] or 1):
        with pytest.raises(wp.WeightpressError, match=r"short.* group size of \d+") as refusal:
            wp.convert(folder, out)
        size = int(str(refusal.value).split("group size of ")[1].split()[0])
    wp.convert(folder, out, group_size=size)
    stored, config = load(out)
    assert config["quantization_config"]["format"] == "pack-quantized"
    assert "m.0.weight_g_idx" not in stored
    wp.decompress(out, tmp_path / "dense")
    assert_same(load(tmp_path / "dense")[0], {"m.0.weight": decoded})


@pytest.mark.parametrize(
    ("format", "options", "target"),
    [("awq", {}, "int4"), ("gptq", {"bits": 3, "symmetric": False}, None), ("gptq", {}, "int8")],
)
def test_stock_transformers_loads_what_convert_writes(format, options, target, tmp_path, out, cli):
    src = save(tmp_path / "src", *llama(dtype=torch.float16))
    wp.compress(src, tmp_path / "theirs", format, **options)
    wp.decompress(tmp_path / "theirs", tmp_path / "dense")
    run = cli("convert", tmp_path / "theirs", out, *(["--format", target] if target else []))
    assert (run.code, (target or "int3") in run.out) == (0, True)
    assert_same(logits(stock(out)), logits(stock(tmp_path / "dense")))


@pytest.mark.parametrize(
    ("format", "target", "message"),
    [
        ("nf4", "int4", "int4 cannot hold the values of nf4"),
        ("gptq", "int3", "cannot hold its 4-bit codes; use int4"),
        ("gptq", "fp8", "cannot hold its 4-bit codes"),
        ("gptq", "awq", "compressed-tensors, which has no awq"),
        (None, "int4", "no quantized weight; use compress"),
    ],
)
def test_convert_refuses(format, target, message, src, tmp_path, out):
    if format:
        wp.compress(src, src := tmp_path / "theirs", format)
    with pytest.raises(wp.WeightpressError, match=message):
        wp.convert(src, out, target)
    assert not out.parent.exists()


def test_autogptqs_own_files(tmp_path, out):
    """Its settings are in a side file, its columns shuffled, and every layer has a bias."""
    wp.compress(save(tmp_path / "src", *llama(dtype=torch.float16)), out, "gptq", group_size=32)
    tensors, config = load(out)
    for key in [key for key in tensors if key.endswith("g_idx")]:
        order = torch.randperm(len(tensors[key]), generator=torch.manual_seed(0))
        tensors[key] = tensors[key][order]
        tensors[key.replace("g_idx", "bias")] = tensors[key.replace("g_idx", "scales")][0] * 0
    del config["quantization_config"]
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "sym": True}
    (save(out, tensors, config) / "quantize_config.json").write_text(json.dumps(settings))
    wp.decompress(out, tmp_path / "dense")
    assert not (tmp_path / "dense" / "quantize_config.json").exists()
    model = wp.load_model(out)
    assert {layer.prepared.format for layer in packed_layers(model).values()} == {"gptq"}
    assert_close(logits(model), logits(stock(tmp_path / "dense")))


def test_gpt_oss_experts(tmp_path, out):
    for number, path in enumerate(p for p in vectors.PATHS if p.parent.name == "mxfp4_gptoss"):
        vector, name = load_file(path), "mlp.experts.down_proj"
        tensors = {f"{name}_{part}": vector[f"packed.{part}"] for part in ("blocks", "scales")}
        save(tmp_path / "src", tensors, {"quantization_config": {"quant_method": "mxfp4"}})
        wp.decompress(tmp_path / "src", out / str(number))
        assert_same(
            load_file(out / str(number) / "model.safetensors"), {name: vector["decoded"].mT}
        )


@pytest.mark.parametrize(
    ("format", "settings", "tensors", "message"),
    [
        ("int4", {"transform_config": {"a": 1}}, {}, "rotations"),
        ("int4", {}, {Q.replace("weight", "pre_quant_scale"): torch.ones(1)}, "scaled by channel"),
        ("gptq", {"desc_act": True}, {Q.replace("weight", "g_idx"): None}, "missing tensor g_idx"),
        ("int4", {"quant_method": "hqq"}, {}, "quant_method 'hqq'"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, {}, "rotations"),
        ("gptq", {"bits": 8}, {}, "needs qweight to be"),
        ("gptq", {}, {DOWN.replace("weight", "qweight"): None}, r"down_proj\.qzeros .* not part"),
        ("awq", {"version": "gemv"}, {}, "version 'gemv'"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, {}, "bnb_4bit_quant_type 'fp4'"),
        ("nf4", {"load_in_8bit": True}, {}, "load_in_8bit"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(format, settings, tensors, message, src, out):
    wp.compress(src, out, format)
    stored, config = load(out)
    config["quantization_config"] |= settings
    save(out, {key: t for key, t in (stored | tensors).items() if t is not None}, config)
    with pytest.raises(wp.WeightpressError, match=message):
        wp.load_model(out)
