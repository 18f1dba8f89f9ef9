"""The commands as a user meets them, mistakes included."""

import errno
import json
import os
import signal

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import DOWN, Q, contents, llama, load, save
from tests.support import run_python
from weightpress.checkpoint.io.safetensors_file import TensorLocation
from weightpress.formats.fp8 import Fp8
from weightpress.formats.int_packed import Int4
from weightpress.specs import Spec


def assert_refused(run, out, *words):
    assert (run.code, run.out) == (1, "")
    (message,) = [line for line in run.err.splitlines() if line.strip()]
    assert all(word in message for word in ("error: ", *words)), message
    assert not out.parent.exists()


def test_the_four_commands(cli, src, out, tmp_path):
    run = cli("compress", src, out, "--format", "int4", "--option", "symmetric=False")
    assert run.code == 0
    assert "bits/weight" in run.out
    assert "int4 g64 asymmetric" in run.out
    assert "backend on" in run.err
    rows = json.loads(cli("inspect", out, "--json").out)["tensors"]
    assert next(row for row in rows if row["name"] == DOWN)["shape"] == [128, 192]
    run = cli("verify", src, out)
    assert run.code == 0
    assert DOWN in run.out
    assert cli("decompress", out, tmp_path / "dense").code == 0

    tensors, config = load(out)
    tensors[DOWN + "_packed"][5, 5] ^= 1
    save(out, tensors, config)
    run = cli("verify", src, out, "--json")
    assert (run.code, json.loads(run.out)["ok"]) == (1, False)
    assert f"{DOWN}: weight_packed differs in 1 of" in run.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--format int9", ["unknown format 'int9'", "int4"]),
        ("--option colour=red", ["unknown option 'colour'", "group_size"]),
        ("--option backend=torch", ["unknown option 'backend'"]),
        ("--option symmetric", ["KEY=VALUE"]),
        ("--option symmetric=maybe", ["symmetric", "'maybe'"]),
        ("--group-size 0", ["positive integer"]),
        ("--group-size 128", ["192", "64 fits"]),
        ("--group-size 32 --option group_size=64", ["given twice"]),
        ("--format fp8 --group-size 64", ["unknown option 'group_size' for fp8"]),
        ("--format nf4 --activations int8", ["need int4 or int8 weights, got nf4"]),
        ("--activations int4", ["one of 'int8', 'fp8'"]),
        ("--ignore (", ["not a regular expression"]),
        ("--ignore .", ["no weight that int4 can compress"]),
        ("--max-shard-size big", ["like 5GB", "'big'"]),
        ("--layer down_proj", ["REGEX=FORMAT"]),
        ("--layer down=int9", ["unknown format 'int9'"]),
        ("--layer q_proj=int8 --layer k_proj=fp8", ["engines fuse", "k_proj"]),
        ("--report nowhere/page.html", ["cannot write", "nowhere"]),
        ("--report config.json", [".html"]),
        ("--device gpu", ["unknown device 'gpu'"]),
        ("--device cuda:99", ["cuda:99 is not available"]),
    ],
)
def test_bad_flags(flags, words, cli, src, out):
    assert_refused(cli("compress", src, out, *flags.split()), out, *words)


@pytest.mark.parametrize(
    ("value", "word"), [(torch.nan, "NaN at [3, 4]"), (-65504, "decode them as infinity")]
)
def test_a_weight_that_cannot_be_held(value, word, cli, tmp_path, out):
    tensors, config = llama(dtype=torch.float16)
    tensors[DOWN][3, 4] = value
    assert_refused(cli("compress", save(tmp_path / "src", tensors, config), out), out, DOWN, word)


@pytest.mark.parametrize("command", ["compress", "decompress", "verify"])
def test_a_missing_source(command, cli, tmp_path, out):
    missing = tmp_path / "nowhere"
    assert_refused(cli(command, missing, missing if command == "verify" else out), out, "nowhere")


def test_a_name_that_is_neither_here_nor_on_the_hub(out):
    run = run_python("-m", "weightpress", "compress", "no/model", out, env={"HF_HUB_OFFLINE": "1"})
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "source no/model does not exist here" in run.stderr


def test_a_command_that_has_loaded_triton_ends_quietly():
    run = run_python("-c", "import triton, weightpress.cli as cli; cli.main()", "--version")
    assert (run.stdout, run.stderr) == (f"weightpress {wp.__version__}\n", "")


@pytest.mark.parametrize(
    ("name", "damage", "word"),
    [
        ("model-00002-of-00002.safetensors", None, "which is missing"),
        ("model-00002-of-00002.safetensors", lambda data: data[:-9], "truncated"),
        ("model-00001-of-00002.safetensors", lambda _: b"version https://git-lfs", "LFS"),
        ("model.safetensors.index.json", None, "but no model.safetensors.index.json"),
        ("model.safetensors.index.json", lambda d: d.replace(b'"model-', b'"../m'), "outside"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
    ],
)
def test_a_damaged_source(name, damage, word, cli, tmp_path, out):
    path = save(tmp_path / "src", *llama(), shards=2) / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert_refused(cli("compress", path.parent, out), out, name, word)


@pytest.mark.filterwarnings("ignore:Stock")
@pytest.mark.parametrize(
    ("format", "change", "word"),
    [
        ("bitmask", {"format_version": 2}, "format_version is 2"),
        ("bitmask", {"layers": {}}, "does not list it"),
        ("int4", {"quant_method": "hqq"}, "'hqq'"),
        ("int4", {"transform_config": {"config_groups": {}}}, "rotations"),
        ("fp8", {"config_groups": {}}, "no config group targets it"),
    ],
)
def test_a_config_that_we_cannot_honour(format, change, word, cli, tmp_path, out):
    packed = tmp_path / "packed"
    wp.compress(save(tmp_path / "src", *llama(zeros=0.5)), packed, format)
    assert_refused(cli("compress", packed, out), out, "already compressed")
    tensors, config = load(packed)
    config["quantization_config"] |= change
    assert_refused(cli("decompress", save(packed, tensors, config), out), out, word)


def test_an_output_that_holds_files_is_left_alone(cli, src):
    before = contents(src)
    run = cli("compress", src, src)
    assert run.code == 1
    assert "is not empty: it holds config.json" in run.err
    assert contents(src) == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("stop", ["full disk", signal.SIGINT, signal.SIGTERM], ids=str)
def test_a_run_that_finished_no_shard_leaves_nothing(stop, exists, cli, src, out, monkeypatch):
    def fail(*_):
        if stop == "full disk":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if stop == signal.SIGINT:
            raise KeyboardInterrupt
        signal.getsignal(stop)(stop, None)

    monkeypatch.setattr(TensorLocation, "write_bytes", fail)
    if exists:
        out.mkdir(parents=True)
    assert cli("compress", src, out).code != 0
    assert list(out.iterdir()) == [] if exists else not out.parent.exists()


def test_names_print_as_plain_text(cli, tmp_path):
    tensors, config = llama()
    tensors["[red]x[/]\x1b[2J:smile:.weight"] = tensors[Q].clone()
    run = cli("inspect", save(tmp_path / "src", tensors, config))
    assert r"[red]x[/]\x1b[2J:smile:.weight" in run.out


def test_check_passes_and_can_fail(cli, monkeypatch):
    monkeypatch.setattr("weightpress.check._WEIGHTS", [Spec((3, 128), torch.bfloat16)])
    monkeypatch.setattr("weightpress.check.FORMATS", {"fp8": Fp8})  # whose matmul is checked
    monkeypatch.setattr("weightpress.check.all_variants", lambda: [Int4(), Fp8()])
    run = cli("check")
    assert run.code == 0
    assert all(f"{name}: " in run.out for name in ("torch", "triton", "kernels run on"))

    # The reference now disagrees with the kernels.
    monkeypatch.setattr(Fp8, "encode", lambda self, w, encode=Fp8.encode: encode(self, 2 * w))
    run = cli("check", "--json")
    failed = [check for check in json.loads(run.out)["checks"] if check["problem"]]
    assert run.code == 1
    assert {("fp8" in check["format"], check["operation"]) for check in failed} == {
        (True, "encode")
    }
