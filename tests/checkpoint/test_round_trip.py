"""compress, inspect, verify and decompress, through their functions."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightpress as wp
from tests.checkpoint.models import DOWN, Q, contents, llama, load, save
from tests.support import DEFAULTS, VARIANTS, assert_same, label
from weightpress.checkpoint.io.safetensors_file import read_header
from weightpress.checkpoint.io.source import Source
from weightpress.checkpoint.report import relative_error
from weightpress.planning.roles import sibling_key

pytestmark = pytest.mark.filterwarnings("ignore:(Pruning|Stock|vLLM)")


@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_round_trip(format, tmp_path, out):
    tensors, config = llama(inner=256, tied=False, like=format)
    src = save(tmp_path / "src", tensors, config)
    report = wp.compress(src, out, format.name, **format.options)
    expected = dict(tensors)
    for name in (name for name in tensors if "_proj" in name):
        shared = format.with_shared_scale(
            t for n, t in tensors.items() if sibling_key(n) == sibling_key(name)
        )
        expected[name] = wp.decode(wp.encode(tensors[name], format.name, **shared.options))
    assert report.nbytes == sum(tensor.nbytes for tensor in load(out)[0].values())
    for row in report.tensors:
        difference = expected[row.name].double() - tensors[row.name].double()
        assert row.error == pytest.approx(difference.norm() / tensors[row.name].double().norm())

    def summary(report):
        return {t.name: (t.shape, t.dtype, t.format, t.options, t.nbytes) for t in report.tensors}

    assert summary(wp.inspect(out)) == summary(report)
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    restored, restored_config = load(tmp_path / "dense")
    assert_same(restored, expected)
    assert restored_config == config


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_verify_notices_one_changed_bit_in_any_tensor(format, tmp_path, out):
    src = save(tmp_path / "src", *llama(inner=256, like=format))
    wp.compress(src, out, format.name)
    tensors, config = load(out)
    keys = [k for k in tensors if k.startswith(Q.removesuffix("weight")) and tensors[k].numel()]
    for key in [*keys, "model.norm.weight"]:
        if "quant_state" in key:  # without it, the checkpoint does not even open
            continue
        changed = tensors[key].clone()
        changed.view(torch.uint8).flatten()[0] ^= 1
        save(out, {**tensors, key: changed}, config)
        failed = [row.name for row in wp.verify(src, out).tensors if row.problem]
        assert failed == [Q if key in keys else key]


def test_verify_notices_missing_and_extra_tensors(src, out):
    wp.compress(src, out, "int4")
    tensors, config = load(out)
    tensors["stray"] = tensors.pop("model.norm.weight")
    save(out, tensors, config)
    problems = {row.name: row.problem for row in wp.verify(src, out).tensors if row.problem}
    assert problems == {
        "stray": "the source has no such tensor",
        "model.norm.weight": "it is missing",
    }


def test_someone_elses_checkpoint_only_has_its_errors_reported(src, out, tmp_path):
    wp.compress(src, out, "int8")
    tensors, config = load(out)
    del config["quantization_config"]["producer"]
    tensors[Q + "_scale"] *= 2
    tensors[Q.replace("weight", "input_scale")] = torch.ones(1)
    save(out, tensors, config)
    report = wp.verify(src, out)
    assert report.ok
    assert [row.name for row in report.tensors if row.error > 0.9] == [Q]
    wp.decompress(out, tmp_path / "dense")
    assert load(tmp_path / "dense")[0].keys() == load(src)[0].keys()


def test_mixed_config_groups(src, out, tmp_path):
    wp.compress(src, out, "int4")
    wp.compress(src, tmp_path / "fp8", "fp8")
    (tensors, config), (others, fp8) = load(out), load(tmp_path / "fp8")
    tensors = {k: t for k, t in tensors.items() if "mlp" not in k}
    tensors |= {k: t for k, t in others.items() if "mlp" in k}
    group = fp8["quantization_config"]["config_groups"]["group_0"]
    group |= {"targets": ["re:.*mlp"], "format": "naive-quantized"}
    config["quantization_config"]["config_groups"]["group_1"] = group
    save(out, tensors, config)
    formats = {row.name: row.format for row in wp.verify(src, out).tensors if not row.problem}
    assert (formats[Q], formats[DOWN]) == ("int4", "fp8")


def test_shards_in_and_out(src, out, tmp_path):
    wp.compress(src, tmp_path / "whole", "int4")
    sharded = save(tmp_path / "sharded", *llama(), shards=3)
    wp.compress(sharded, out, "int4", max_shard_size="60kB")
    homes = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(homes.values())) > 2
    assert homes == {name: f.name for f in out.glob("*.safetensors") for name in load_file(f)}
    assert_same(load(out)[0], load(tmp_path / "whole")[0])
    assert wp.verify(sharded, out).ok


def test_the_output_is_the_same_on_every_run_and_backend(tmp_path, out, device):
    src = save(tmp_path / "src", *llama(hidden=32, inner=64))
    wp.compress(src, out, "int4", backend="torch", device="cpu")
    (tmp_path / "empty").mkdir()
    report = wp.compress(src, tmp_path / "empty", "int4", backend="triton", device=device)
    assert report.backend == "triton"
    assert contents(tmp_path / "empty") == contents(out)


def test_a_bare_file_with_odd_tensors(tmp_path, out):
    tensors = {
        "weight": torch.randn(7, 77, generator=torch.manual_seed(0)),
        "flags": torch.tensor([True, False, True]),
        "step": torch.tensor(3),
        "nothing": torch.empty(0, 4),
        "half": torch.tensor([torch.nan], dtype=torch.float16),
    }
    save_file(tensors, tmp_path / "é x.safetensors")
    wp.compress(tmp_path / "é x.safetensors", out, "int4", group_size=None)
    data = (out / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, specs = json.loads(data[8:start]), read_header(out / "model.safetensors")
    assert all(
        (start + header[k]["data_offsets"][0]) % s.spec.dtype.itemsize == 0
        for k, s in specs.items()
    )
    wp.decompress(out / "model.safetensors", tmp_path / "dense")
    tensors["weight"] = wp.decode(wp.encode(tensors["weight"], "int4", group_size=None))
    assert_same(load_file(tmp_path / "dense" / "model.safetensors"), tensors)


def test_side_files_travel_and_get_the_umask(src, out):
    for name in (
        "templates/tool.jinja",
        "pytorch_model.bin",
        "onnx/m.onnx",
        "onnx/a.json",
        ".git/x",
    ):
        (src / name).parent.mkdir(exist_ok=True)
        (src / name).write_text(name)
    (src / "tokenizer.json").chmod(0o400)
    previous = os.umask(0o027)
    try:
        wp.compress(src, out, "fp8")
    finally:
        os.umask(previous)
    modes = {p.as_posix(): (out / p).stat().st_mode & 0o777 for p in contents(out)}
    names = ["config.json", "model.safetensors", "tokenizer.json", "templates/tool.jinja"]
    assert modes == dict.fromkeys([*names, "README.md"], 0o640)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(encoding, src, out, tmp_path):
    wp.compress(src, tmp_path / "clean", "int4")
    text = json.dumps(load(src)[1], indent=1).replace("\n", "\r\n")
    (src / "config.json").write_bytes(text.encode(encoding))
    wp.compress(src, out, "int4")
    assert contents(out) == contents(tmp_path / "clean")


def test_inspect_and_a_dry_run_read_no_data(src, out, tmp_path, monkeypatch):
    written = wp.compress(src, out, "int4")
    monkeypatch.delattr(Source, "read")
    assert wp.inspect(out).nbytes == written.nbytes
    assert wp.compress(src, tmp_path / "dry", "int4", dry_run=True).nbytes == written.nbytes
    assert not (tmp_path / "dry").exists()


def test_progress_runs_from_nothing_to_all(src, out):
    calls = []
    report = wp.compress(src, out, "fp8", progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert (calls[0], calls[-1]) == ((0, report.dense_nbytes), (report.dense_nbytes,) * 2)


def test_fused_layers_share_one_global_scale(src, out):
    tensors, config = load(src)
    tensors[Q] *= 8
    wp.compress(save(src, tensors, config), out, "nvfp4")
    stored = load(out)[0]
    q, k, v, o = (
        stored[Q.replace("q_proj.weight", f"{n}_proj.weight_global_scale")] for n in "qkvo"
    )
    assert q == k == v == wp.encode(tensors[Q], "nvfp4").tensors["weight_global_scale"]
    assert o > 4 * q
    assert wp.verify(src, out).ok


@pytest.mark.filterwarnings("ignore:transformers decodes")
@pytest.mark.parametrize("mixed", [False, True])
def test_byte_scales_keep_the_dtype_whatever_the_config_says(mixed, tmp_path, out):
    tensors, config = llama(inner=80, dtype=torch.float16)
    tensors[Q] = tensors[Q].float() if mixed else tensors[Q]
    src = save(tmp_path / "src", tensors, config | {"dtype": "bfloat16"})
    rows = {row.name: row for row in wp.compress(src, out, "mxfp4").tensors}
    assert "do not divide K = 80" in rows[Q.replace("self_attn.q", "mlp.down")].reason
    assert wp.verify(src, out).ok


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:In the usual layout")
@pytest.mark.parametrize("format", ["int4", "fp8", "awq", "nf4"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("mask.weight", torch.bool), ("fc.weight", torch.float8_e4m3fn), ("a.act.scales", torch.half)],
)
def test_a_dense_tensor_that_looks_packed_is_read_back(name, dtype, format, tmp_path, out):
    tensors = {Q: llama()[0][Q], name: torch.ones(32, 128).to(dtype)}
    wp.compress(src := save(tmp_path / "src", tensors, {}), out, format)
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    assert_same(load_file(tmp_path / "dense" / "model.safetensors")[name], tensors[name])


@pytest.mark.quick
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_the_error_beside_a_value_that_is_not_finite(value):
    source = torch.tensor([[value, 3.0, 4.0, -0.0]])
    assert relative_error(torch.tensor([[value, 3.0, 4.0, 0.0]]), source) == 0
    assert relative_error(torch.tensor([[value, 3.0, 5.0, 0.0]]), source) == pytest.approx(0.2)
    assert relative_error(torch.tensor([[1.0, 3.0, 4.0, 0.0]]), source) == torch.inf
    assert relative_error(source, torch.tensor([[1.0, 3.0, 4.0, 0.0]])) == torch.inf
