"""Damaged files and tensors give a right answer or a WeightpressError, and run no code."""

import contextlib
import json
import os
import random
import shutil

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import Q, llama, load, save
from tests.support import DEFAULTS, assert_same, example, label
from weightpress.checkpoint.io import safetensors_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
JUNK = [None, True, -1, 0, 3, 2**40, 2**70, 1.5]
JUNK += ["", "x", "re:(", "\0", [], [[]], [1, 2], {}, {"a": 1}]


def tiny(like=None):
    tensors, config = llama(hidden=32, inner=64, like=like)
    return {k: t for k, t in tensors.items() if "layers.1" not in k and "attn" not in k}, config


def with_header(path, change):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    text = change(data[8:end].decode()).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("[128,128]", "[128000000,128]", 1), "does not describe"),
        (lambda text: text.replace('"BF16"', '"F32"', 1), "does not describe"),
        (lambda text: text.replace("k_proj", "q_proj", 1), "twice|does not describe"),
        (
            lambda text: text.replace(
                "{", '{"x":{"dtype":"U8","shape":[0,4611686018427387904],"data_offsets":[0,0]},', 1
            ),
            "impossible shape",
        ),
    ],
)
def test_a_header_that_lies(change, message, src):
    with_header(src / "model.safetensors", change)
    with pytest.raises(wp.WeightpressError, match=rf"model\.safetensors: .*({message})"):
        wp.inspect(src)


def test_the_limits(src, monkeypatch):
    monkeypatch.setattr(safetensors_file, "MAX_TENSORS", 10)
    with pytest.raises(wp.WeightpressError, match=r"safetensors lists 20 tensors.* limit is 10"):
        wp.inspect(src)
    (src / "model.safetensors").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    with pytest.raises(wp.WeightpressError, match="above the limit of 100,000,000"):
        wp.inspect(src)


def test_a_pipe_is_not_waited_for(src):
    os.mkfifo(src / "vocab.txt")
    with pytest.raises(wp.WeightpressError, match=r"vocab\.txt is not a regular file"):
        wp.inspect(src)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(zipped, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    path = tmp_path / "pytorch_model.bin"
    torch.save({Q: Trap()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(wp.WeightpressError, match=r"pytorch_model\.bin holds Python objects"):
        wp.inspect(path)
    assert not (tmp_path / "ran").exists()


def damage_bytes(path, chance):
    data = bytearray(path.read_bytes())
    at = chance.randrange(chance.choice([16, min(600, len(data)), len(data)]))
    if chance.random() < 0.2:
        del data[at : chance.choice([at + 1, len(data)])]
    else:
        data[at] = chance.choice([data[at] ^ 1 << chance.randrange(8), ord("9")])
    path.write_bytes(data)


@pytest.mark.parametrize("kind", ["shards", "zip", "legacy"])
def test_damaged_sources(kind, tmp_path, full):
    (tensors, config), outcomes = tiny(), set()
    for seed in range(1500 if full else 50):
        chance, src, out = random.Random(seed), tmp_path / f"{seed}", tmp_path / f"out{seed}"
        save(src, tensors, config, shards=2)
        if kind != "shards":
            for path in list(src.glob("model*")):
                path.unlink()
            torch.save(
                tensors, src / "pytorch_model.bin", _use_new_zipfile_serialization=kind == "zip"
            )
        damage_bytes(chance.choice(sorted(src.glob("*model*"))), chance)
        try:
            wp.compress(src, out, "int8")
        except wp.WeightpressError:
            assert not out.exists(), seed
        else:
            assert wp.verify(src, out).ok, seed
        outcomes.add(out.exists())
    assert outcomes == {True, False}


def damage_json(value, chance):
    """One entry, at any depth, is dropped or replaced."""
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and chance.random() < 0.8:
        damage_json(value[key], chance)
    elif chance.random() < 0.2:
        del value[key]
    else:
        value[key] = chance.choice(JUNK)


@pytest.mark.parametrize(
    "name", ["int4", "fp8", "nvfp4", "gptq", "awq", "nf4", "lossless", "sparse24"]
)
def test_damaged_configs(name, tmp_path, out, full):
    format = next(format for format in DEFAULTS if format.name == name)
    wp.compress(save(tmp_path / "src", *tiny(format)), packed := tmp_path / "packed", name)
    wp.decompress(packed, tmp_path / "right")
    right, text, refused = load(tmp_path / "right")[0], (packed / "config.json").read_text(), 0
    for seed in range(600 if full else 40):
        config = json.loads(text)
        damage_json(config["quantization_config"], random.Random(seed))
        (packed / "config.json").write_text(json.dumps(config))
        try:
            wp.decompress(packed, out)
        except wp.WeightpressError:
            refused += 1
            continue
        # The weights' dtype and orientation are the config's to say.
        for key, tensor in load(out)[0].items():
            if tensor.dtype == right[key].dtype and tensor.shape == right[key].shape:
                assert_same(tensor, right[key], f"{key} with seed {seed}")
        shutil.rmtree(out)
    assert refused


def damage_tensor(tensor, chance):
    flat, kind = tensor.clone().flatten(), chance.randrange(6)
    if kind < 3 and len(flat):
        data = flat.view(torch.uint8)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        return flat.view(tensor.shape)
    if kind == 3:
        return tensor[..., 1:].contiguous()
    return flat[None] if kind == 4 else torch.zeros_like(tensor, dtype=torch.int16)


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_damaged_packed_tensors(format, device, full):
    """What passes validation decodes alike everywhere, and so stays within its memory."""
    weight = example(format, (16, 128))
    good, checked = wp.encode(weight, format.name).tensors, 0
    for seed in range(300 if full else 25):
        chance = random.Random(seed)
        name = chance.choice(sorted(good))
        tensors = good | {name: damage_tensor(good[name], chance)}
        with contextlib.suppress(wp.WeightpressError):
            packed = wp.from_tensors(format.name, tensors, shape=weight.shape, dtype=weight.dtype)
            decoded = wp.decode(packed)
            if (checked := checked + 1) <= 2 or full:
                assert_same(wp.decode(packed.to(device), backend="triton"), decoded)
                assert_same(wp.decode(wp.prepare(packed).to_packed()), decoded)
    assert 0 < checked <= seed
