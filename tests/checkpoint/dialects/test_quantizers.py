"""Checkpoints that are only read: ModelOpt, Mistral, fp8, auto-round, and bitsandbytes' others."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import weightpress as wp
from tests import vectors
from tests.checkpoint.models import Q, llama, load, save
from tests.engines.live import assert_close, logits, packed_layers, small, stock
from tests.support import assert_same
from weightpress.checkpoint.reader import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may|The scales)")

BF16, E4M3, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
RECORDED = sorted((vectors.FOLDER / "quantizers").glob("*.safetensors"))
FP8 = {"quant_method": "fp8"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def recorded(name):
    path = vectors.FOLDER / "quantizers" / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        settings = json.loads(file.metadata()["config"])
    tensors = load_file(path)
    return tensors, settings, tensors.pop("decoded")


def decoded(tensors, settings, tmp_path):
    wp.decompress(save(tmp_path / "q", tensors, {"quantization_config": settings}), tmp_path / "d")
    return load_file(tmp_path / "d" / "model.safetensors")


def nibbles(codes):
    return E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]


def spread(table, block, shape):
    wide = table.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return wide[..., : shape[-2], : shape[-1]]


def fp8_llama(scale="weight_scale", **extras):
    """A Llama with one fp8 scale for each matrix: its tensors, the decoded ones, and its config."""
    dense, config = llama()
    stored = dict(dense)
    for name in [name for name in dense if "_proj" in name]:
        step = dense[name].float().abs().max() / 448
        codes = (dense[name] / step).to(E4M3)
        parts = {"weight": codes, scale: step} | {k: t.clone() for k, t in extras.items()}
        stored |= {name.removesuffix("weight") + part: t for part, t in parts.items()}
        dense[name] = (codes.float() * step).to(BF16)
    return stored, dense, config


@pytest.mark.parametrize("name", [path.stem for path in RECORDED])
def test_decodes_and_multiplies_as_its_quantizer_does(name, tmp_path):
    tensors, settings, wanted = recorded(name)
    got = decoded(tensors, settings, tmp_path)
    assert got.keys() == {"m.0.weight"}
    assert got["m.0.weight"].dtype == wanted.dtype
    assert torch.equal(got["m.0.weight"], wanted)  # the peers' zeros differ in sign
    checkpoint = open_checkpoint(tmp_path / "q")
    packed = checkpoint.packed(checkpoint.weights["m.0.weight"])
    rows = wp.linear(torch.eye(wanted.shape[1], dtype=wanted.dtype), wp.prepare(packed))
    torch.testing.assert_close(rows.T, wanted, rtol=2**-7, atol=0)  # a scale is rounded once more


@pytest.mark.parametrize("name", ["bnb_fp4", "bnb_fp4_nested_ragged", "bnb_int8"])
def test_the_kernels_take_what_is_translated(name, tmp_path, device):
    tensors, settings, wanted = recorded(name)
    checkpoint = open_checkpoint(save(tmp_path / "q", tensors, {"quantization_config": settings}))
    packed = checkpoint.packed(checkpoint.weights["m.0.weight"], device)
    x = torch.randn(3, wanted.shape[1]).to(device, BF16)
    y = wp.linear(x, wp.prepare(packed, backend="triton"), backend="triton")
    assert_close(y.cpu().float(), x.cpu().float() @ wanted.float().T, 0.01)


@pytest.mark.parametrize("name", ["bnb_fp4", "bnb_int8", "modelopt_nvfp4"])
def test_convert_refuses_to_round_a_scale(name, tmp_path, out):
    tensors, settings, _ = recorded(name)
    with pytest.raises(wp.WeightpressError, match=r"cannot hold the scales of \w+ exactly"):
        wp.convert(save(tmp_path / "q", tensors, {"quantization_config": settings}), out)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("weight_scale_inv", BF16),
        ("weight_scale_inv", torch.uint8),
        ("scale", E8M0),
        ("qscale_weight", torch.float32),
    ],
)
@pytest.mark.parametrize("block", [(128, 128), (1, 32)])
def test_fp8_scales_under_every_name_and_type(name, dtype, block, tmp_path):
    codes = torch.randn(130, 160).to(E4M3)
    powers = torch.randint(120, 130, (-(-130 // block[0]), -(-160 // block[1])))
    scales = 2.0 ** (powers - 127)
    norm = {"norm.weight": torch.ones(4), "norm.scale": torch.ones(4)}
    tensors = {
        "m.weight": codes,
        f"m.{name}": (powers if dtype == torch.uint8 else scales).to(dtype),
    }
    got = decoded(tensors | norm, FP8 | {"weight_block_size": list(block)}, tmp_path)
    wanted = codes.float() * spread(scales, block, codes.shape)
    assert_same(got, {"m.weight": wanted.to(BF16)} | norm)


def test_fp4_experts_among_fp8_layers(tmp_path):
    codes, powers = torch.randint(256, (8, 32)).byte(), torch.randint(120, 130, (8, 2)).byte()
    tensors = {"w1.weight": codes.view(torch.int8), "w1.scale": powers.view(E8M0)}
    wanted = nibbles(codes) * spread(2.0 ** (powers.int() - 127), (1, 32), (8, 64))
    assert_same(decoded(tensors, BLOCKS, tmp_path), {"w1.weight": wanted.to(BF16)})


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("block", [(128, 128), (32, 64), None])
def test_fused_experts_in_fp8(block, transposed, tmp_path):
    """Blocks are ragged here, so none may run on into the next expert."""
    tensors, wanted = {}, {}
    for name, shape in {"experts.gate_up_proj": (144, 160), "experts.down_proj": (160, 72)}.items():
        a, b = shape[::-1] if transposed else shape
        codes, size = torch.randn(3, a, b).to(E4M3), block or (a, b)
        scales = torch.rand(3, -(-a // size[0]), -(-b // size[1]))
        tensors |= {name: codes, f"{name}_scale_inv": scales}
        tensors[f"{name}_activation_scale"] = torch.ones(3)
        wanted[name] = (codes.float() * spread(scales, size, (a, b))).to(BF16)
    settings = FP8 | {"weight_block_size": block and list(block)}
    assert_same(decoded(tensors, settings, tmp_path), wanted)
    assert {w.transposed for w in open_checkpoint(tmp_path / "q").weights.values()} == {transposed}


def test_fused_experts_in_fp8_stay_packed(tmp_path):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    model = small("qwen3_moe", num_key_value_heads=2, **sizes).to(BF16)
    tensors = {}
    for name, tensor in model.state_dict().items():
        tensors[name] = tensor.clone()
        if tensor.ndim == 3:
            scales = torch.rand(2, 1, 1) / 8
            tensors |= {name: torch.randn(tensor.shape).to(E4M3), f"{name}_scale_inv": scales}
            tensor.copy_(tensors[name].float() * scales)
    config = model.config.to_dict() | {"dtype": "bfloat16", "quantization_config": FP8}
    loaded = wp.load_model(save(tmp_path / "q", tensors, config), activations=None)
    assert all(parameter.ndim < 3 for parameter in loaded.parameters())
    assert_close(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("shape", "block"), [((), (64, 96)), ((64,), (1, 96)), ((2, 1, 3, 1), (32, 32))]
)
def test_modelopts_tables_of_fp8_scales(shape, block, tmp_path):
    codes, scales = torch.randn(64, 96).to(E4M3), torch.rand(shape)
    wanted = codes.float() * spread(scales.view(64 // block[0], -1), block, codes.shape)
    got = decoded({"m.weight": codes, "m.weight_scale": scales}, MODELOPT, tmp_path)
    assert_same(got, {"m.weight": wanted.to(BF16)})


def test_modelopts_fused_experts(tmp_path):
    """They are [experts, K, N], and nvfp4's pairs and groups run along K."""
    pairs, scales = torch.randint(256, (2, 16, 6)).byte(), torch.rand(2, 2, 6).to(E4M3)
    codes, factor = torch.randn(2, 3, 32).to(E4M3), torch.tensor(0.0123)
    up, down = "experts.gate_up_proj", "experts.down_proj"
    tensors = {up: pairs, f"{up}_weight_scale": scales, f"{up}_weight_scale_2": factor}
    tensors |= {down: codes, f"{down}_weight_scale": factor * 2, f"{down}_input_scale": factor * 3}
    first = nibbles(pairs.mT).mT * (scales.float() * factor).repeat_interleave(16, 1)
    wanted = {up: first.to(BF16), down: (codes.float() * (factor * 2)).to(BF16)}
    assert_same(decoded(tensors, MODELOPT | {"quant_algo": "MIXED_PRECISION"}, tmp_path), wanted)


def test_modelopt_with_settings_only_in_its_own_file(tmp_path, out):
    stored, dense, config = fp8_llama(input_scale=torch.tensor(0.1))
    stored |= {Q.replace("q_proj.weight", f"{s}_proj.{s}_scale"): torch.tensor(1.0) for s in "kv"}
    folder = save(tmp_path / "q", stored, config)
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    report = wp.decompress(folder, out)
    assert_same(load(out)[0], dense)
    assert not (out / "hf_quant_config.json").exists()
    assert "hf_quant_config.json" in str(report.notes)
    with pytest.warns(UserWarning, match="The checkpoint declares") as said:
        model = wp.load_model(folder)
    for words in ("static activations", "KV cache"):
        assert sum(words in str(warning.message) for warning in said) == 1
    assert len(packed_layers(model)) == 14
    assert_close(logits(model), logits(stock(out)))


def test_a_kv_cache_scheme_is_run_dropped_and_converted(src, tmp_path, out):
    wp.compress(src, folder := tmp_path / "q", "int4")
    wp.decompress(folder, tmp_path / "plain")
    tensors, config = load(folder)
    scheme = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
    config["quantization_config"]["kv_cache_scheme"] = scheme
    scales = {Q.replace("q_proj.weight", f"{s}_scale"): torch.rand(4, 1, 1) for s in "qkv"}
    save(folder, tensors | scales, config)
    wp.decompress(folder, tmp_path / "dense")
    assert_same(load(tmp_path / "dense")[0], load(tmp_path / "plain")[0])
    with pytest.warns(UserWarning, match="KV cache"):
        assert_close(logits(wp.load_model(folder)), logits(stock(tmp_path / "plain")))
    wp.convert(folder, out, "int8")
    converted, config = load(out)
    assert_same({key: converted[key] for key in scales}, scales)
    assert config["quantization_config"]["kv_cache_scheme"] == scheme


def test_a_dense_models_own_k_scale_is_kept(tmp_path, out):
    tensors, config = llama()
    src = save(tmp_path / "src", tensors | {"model.mixer.k_scale": torch.ones(1)}, config)
    wp.compress(src, tmp_path / "q", "int4")
    wp.decompress(tmp_path / "q", out)
    assert "model.mixer.k_scale" in load(out)[0]


def test_cache_scales_that_nothing_declares_do_not_stop_a_load(src, out):
    wp.compress(src, out, "int4")
    wanted, (tensors, config) = logits(wp.load_model(out)), load(out)
    save(out, tensors | {Q.replace("q_proj.weight", "k_scale"): torch.ones(1)}, config)
    assert_same(logits(wp.load_model(out)), wanted)


def _ct_fp8():
    weights = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("settings", [{"qformat_weight": "fp8_e4m3"}, _ct_fp8()], ids=["own", "ct"])
def test_mistrals_consolidated_fp8(settings, named, tmp_path, out):
    stored, dense, _ = fp8_llama("qscale_weight", qscale_act=torch.tensor(0.1))
    stored["layers.0.attention.kv_fake_quantizer.qscale_act"] = torch.tensor(1.0)
    save_file(stored, file := tmp_path / "consolidated.safetensors")
    with pytest.raises(wp.WeightpressError, match="qscale_weight belongs to a compressed weight"):
        wp.inspect(file)
    (tmp_path / "params.json").write_text(json.dumps({"dim": 128, "quantization": settings}))
    wp.decompress(file if named else tmp_path, out)
    assert_same(load_file(out / "model.safetensors"), dense)
    assert json.loads((out / "params.json").read_text()) == {"dim": 128}


@pytest.mark.parametrize("also_on_top", [False, True])
def test_settings_within_a_part_of_the_config(also_on_top, tmp_path, out):
    stored, dense, config = fp8_llama()
    nested = {"thinker_config": {"text_config": {"hidden_size": 128, "quantization_config": FP8}}}
    top = {"quantization_config": FP8} if also_on_top else {}
    folder = save(tmp_path / "q", stored, config | nested | top)
    (folder / "quantization_config.json").write_text(json.dumps(FP8))
    wp.decompress(folder, out)
    assert_same(load(out)[0], dense)
    assert load(out)[1] == config | {"thinker_config": {"text_config": {"hidden_size": 128}}}
    assert not (out / "quantization_config.json").exists()


def test_nested_settings_that_no_tensor_bears_out_are_dropped(tmp_path, out):
    tensors, config = llama()
    src = save(tmp_path / "src", tensors, config | {"llm_config": {"quantization_config": FP8}})
    wp.compress(src, out, "int4")
    assert load(out)[1]["llm_config"] == {}


def test_auto_rounds_settings_for_single_layers(tmp_path):
    four, settings, wide = recorded("auto_round_plain")
    two, _, narrow = recorded("auto_round_plain_2bit")
    tensors = dict(four)
    for module in ("m.1", "m.2.up"):
        tensors |= {key.replace("m.0", module): t.clone() for key, t in two.items()}
    settings["extra_config"] = {"m.1": {"bits": 2}, r"\.up$": {"bits": 2}, "gate": {"bits": 16}}
    got = decoded(tensors, settings, tmp_path)
    for name, wanted in {"m.0": wide, "m.1": narrow, "m.2.up": narrow}.items():
        assert torch.equal(got[f"{name}.weight"], wanted)


def test_auto_round_in_awqs_layout(tmp_path):
    packed = wp.encode(torch.randn(32, 128).half(), "awq")
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
    got = decoded({f"m.{k}": t for k, t in packed.tensors.items()}, settings, tmp_path)
    assert_same(got, {"m.weight": wp.decode(packed)})


def test_an_embedding_has_the_group_of_its_class(tmp_path, out):
    src = save(tmp_path / "src", *llama())
    wp.compress(src, folder := tmp_path / "q", "int4")
    tensors, config = load(folder)
    table = wp.encode(tensors["model.embed_tokens.weight"], "int8-plain")
    tensors |= {f"model.embed_tokens.{part}": t for part, t in table.tensors.items()}
    weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
    group = {"targets": ["Embedding"], "format": "int-quantized", "weights": weights}
    config["quantization_config"]["config_groups"]["group_1"] = group
    model = wp.load_model(save(folder, tensors, config))
    assert_same(model.model.embed_tokens.weight.detach(), wp.decode(table))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("modelopt_nvfp4", {"quant_algo": "W4A16_AWQ"}, {}, "modelopt.*'W4A16_AWQ'"),
        ("modelopt_nvfp4", {}, {"pre_quant_scale": torch.ones(128)}, "scaled by channel"),
        ("modelopt_nvfp4", {}, {"weight_scale_2": None}, "needs float8_e4m3fn codes"),
        ("modelopt_nvfp4", {}, {"weight_scale_2": torch.tensor(-1.0)}, "positive number"),
        ("modelopt_mxfp8", BLOCKS, {"weight_scale": torch.ones(4, 2)}, r"block of \[128, 128\]"),
        ("modelopt_mxfp8", FP8, {"scale": torch.ones(1)}, "already has"),
        ("bnb_int8", {}, {"weight_format": torch.tensor(1).byte()}, "tiled for a GPU"),
        ("bnb_int8", {}, {"SCB": torch.ones(3)}, r"SCB \[N\]"),
        ("bnb_fp4", {}, {"weight.quant_map": torch.ones(16)}, "fp4's levels"),
        ("auto_round_gptq", {"packing_format": "auto_round:mlx"}, {}, "'auto_round:mlx'"),
        ("auto_round_gptq", {"data_type": "mx_fp"}, {}, "data_type 'mx_fp'"),
        ("auto_round_gptq", {"rotation_config": {"a": 1}}, {}, "rotations"),
        ("auto_round_gptq", {"bits": 8}, {}, "needs q"),
    ],
)
def test_what_cannot_be_read_is_named(name, settings, tensors, message, tmp_path):
    stored, own, _ = recorded(name)
    stored |= {f"m.0.{part}": tensor for part, tensor in tensors.items()}
    with pytest.raises(wp.WeightpressError, match=message):
        decoded({k: t for k, t in stored.items() if t is not None}, own | settings, tmp_path)
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize("scale", ["scale", "scales", "scale_weight"])
def test_codes_without_settings_are_not_taken_for_weights(scale, tmp_path, out):
    stored, _, config = fp8_llama(scale)
    with pytest.raises(wp.WeightpressError, match=f"{scale} belongs to a compressed weight"):
        wp.decompress(save(tmp_path / "q", stored, config), out)
