"""Against the real llama.cpp, whose programs must be on the PATH: `make test-llama-cpp`."""

import json
import subprocess

import numpy
import pytest
import torch

import weightpress as wp
from tests.engines.live import SMOL, assert_close, stock
from tests.gguf.models import KINDS, TEXT, gguf, original_ids, tensors_of, types_of, write_model
from weightpress.checkpoint.dialects.gguf.mixes import MIXES
from weightpress.checkpoint.io.source import open_source
from weightpress.engines.generate import load_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=600)
    assert not done.returncode, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def their_ids(file, text=TEXT):
    return json.loads(run("tokenize", "-m", file, "-p", text, "--ids", "--no-escape"))


def assert_same_logits(file, model, limit):
    folder = file.with_suffix(".logits")
    small = ("-c", 256, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    run("debug", "-m", file, "-p", TEXT, *small, "--save-logits", "--logits-output-dir", folder)
    theirs = numpy.fromfile(folder / f"llamacpp-{file.stem}.bin", numpy.float32)
    ids = numpy.fromfile(folder / f"llamacpp-{file.stem}-tokens.bin", numpy.int32)
    with torch.no_grad():
        ours = model(torch.from_numpy(ids)[None].long()).logits[0, -1]
    assert_close(torch.from_numpy(theirs), ours, limit)


@pytest.mark.parametrize("kind", KINDS)
def test_our_files_run_there(kind, tmp_path):
    src = write_model(kind, tmp_path / "src")
    wp.compress(src, exact := tmp_path / "exact.gguf", "q8_0", ignore=".*")
    assert their_ids(exact) == original_ids(src)
    assert_same_logits(exact, stock(src, attn_implementation="eager"), 2e-3)
    wp.compress(src, packed := tmp_path / "packed.gguf", "q4_k_m")
    # llama.cpp rounds activations to 8 bits.
    assert_same_logits(packed, wp.load_model(packed, dtype=torch.float32), 0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_its_files_run_here(kind, tmp_path):
    wp.compress(write_model(kind, tmp_path / "src"), dense := tmp_path / "dense.gguf", "f16")
    run("quantize", dense, theirs := tmp_path / "theirs.gguf", "q4_k_m", 1)
    run("gguf-split", "--split-max-tensors", 9, theirs, tmp_path / "part")
    model = wp.load_model(min(tmp_path.glob("part-*")), dtype=torch.float32)
    assert any(isinstance(module, wp.Linear) for module in model.modules())
    assert_same_logits(theirs, model, 0.1)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"num_hidden_layers": 17, "num_key_value_heads": 1}),
        ("qwen2", {"num_hidden_layers": 8, "hidden_size": 192}),
        ("phi3", {"num_hidden_layers": 8}),
        ("mixtral", {"num_local_experts": 8}),
        ("qwen2_moe", {"num_hidden_layers": 8}),
        ("mistral", {"num_hidden_layers": 80, "intermediate_size": 32, "head_dim": 8}),
    ],
)
def test_the_mixes_have_its_types(kind, settings, tmp_path):
    src = write_model(kind, tmp_path / "src", **settings)
    wp.compress(src, dense := tmp_path / "dense.gguf", "f16")
    for mix in (mix for mix in MIXES[:-2] if "MOE" not in mix or kind in ("mixtral", "qwen2_moe")):
        run("quantize", dense, theirs := tmp_path / "theirs.gguf", mix, 1)
        planned = wp.compress(src, tmp_path / "ours.gguf", mix, dry_run=True)
        formats = (
            {row.name: row.format for row in r.tensors} for r in (planned, wp.inspect(theirs))
        )
        assert next(formats) == next(formats), mix


@pytest.mark.parametrize("mix", ["q4_1", "q5_0", "q8_0"])
def test_direct_types_have_its_bytes_but_for_fused_multiply_adds(mix, tmp_path):
    wp.compress(write_model("llama", tmp_path / "src"), dense := tmp_path / "dense.gguf", "bf16")
    run("quantize", dense, theirs := tmp_path / "theirs.gguf", mix, 1)
    wp.compress(dense, ours := tmp_path / "ours.gguf", mix)
    assert types_of(ours) == types_of(theirs)
    for a, b in zip(*(sorted(tensors_of(f).items()) for f in (ours, theirs)), strict=True):
        if a[1].tensor_type != gguf.GGMLQuantizationType.Q6_K:
            assert (a[1].data != b[1].data).mean() < 1e-3


@pytest.mark.hub
def test_smollm2_answers_there(tmp_path):
    wp.compress(SMOL, file := tmp_path / "smol.gguf", "q4_k_m")
    text = TEXT + "<|im_start|>"
    assert their_ids(file, text) == original_ids(open_source(SMOL).folder, text)
    assert their_ids(file, text) == load_tokenizer(file)(text)["input_ids"]
    prompt = ("-p", "The capital of France is", "-n", 4, "--temp", 0, "-no-cnv", "-c", 256, "-t", 1)
    assert "Paris" in run("completion", "-m", file, *prompt)
