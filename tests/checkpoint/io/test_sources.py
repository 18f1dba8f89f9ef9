"""Checkpoints as they really arrive."""

import json
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import DOWN, Q, llama, load, save
from tests.support import assert_same
from weightpress.checkpoint.io import safetensors_file
from weightpress.checkpoint.io.source import open_source
from weightpress.specs import Spec


@pytest.fixture
def clean(src, tmp_path):
    wp.compress(src, tmp_path / "clean", "int4")
    return load(tmp_path / "clean")


def assert_compresses_to(expected, source, out):
    wp.compress(source, out, "int4")
    assert_same(load(out)[0], expected[0])
    assert load(out)[1] == expected[1]
    assert wp.verify(source, out).ok


@pytest.mark.parametrize("kind", ["zip", "legacy", "shards"])
def test_pytorch_model_bin(kind, src, out, clean):
    tensors = load(src)[0]
    (src / "model.safetensors").unlink()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors[Q] = torch.nn.Parameter(tensors[Q].T.contiguous().T)
    tensors[DOWN] = torch.cat([tensors[DOWN]] * 2, 1)[:, 192:]
    if kind == "shards":
        homes = {k: f"pytorch_model-0000{1 + ('layers' in k)}-of-00002.bin" for k in tensors}
        (src / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
        for home in set(homes.values()):
            torch.save({k: t for k, t in tensors.items() if homes[k] == home}, src / home)
    else:
        torch.save(tensors, src / "pytorch_model.bin", _use_new_zipfile_serialization=kind == "zip")
    saved = [t for file in open_source(src).reader._tensors.values() for t in file.values()]
    assert {tensor.held is not None for tensor in saved} == {kind == "legacy"}
    assert_compresses_to(clean, src, out)
    assert not list(out.glob("pytorch*"))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_a_pytorch_model_bin_that_was_zipped_again(method, src, tmp_path, out, clean):
    torch.save(load(src)[0], tmp_path / "plain.bin")
    (src / "model.safetensors").unlink()
    with (
        zipfile.ZipFile(tmp_path / "plain.bin") as plain,
        zipfile.ZipFile(src / "pytorch_model.bin", "w", method) as again,
    ):
        for name in plain.namelist():
            again.writestr(name, plain.read(name))
    assert_compresses_to(clean, src, out)


def test_a_hub_cache_of_links_in_a_path_with_accents(src, tmp_path, clean):
    entry = tmp_path / "mes modèles" / "models--a--b"
    (snapshot := entry / "snapshots" / "abc").mkdir(parents=True)
    (entry / "blobs").mkdir()
    (src / "chat_template.jinja").write_text("{{ x }}")
    (src / "generation_config.json").write_text("{}")
    for number, path in enumerate(sorted(src.iterdir())):
        path.rename(entry / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    for source in (snapshot, entry, snapshot / "model.safetensors"):
        assert_compresses_to(clean, source, out := tmp_path / "déjà fait" / source.name)
        expected = {"README.md", *(path.name for path in snapshot.iterdir())}
        assert {path.name for path in out.iterdir()} == expected
        assert not any(path.is_symlink() for path in out.iterdir())
    (entry / "blobs" / "1").unlink()
    with pytest.raises(wp.WeightpressError, match=r"config\.json is a link to .* missing"):
        wp.inspect(snapshot)


def test_an_index_as_windows_saves_it_and_a_leftover_sparsity_config(tmp_path, out, clean):
    tensors, config = llama()
    left = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
    src = save(tmp_path / "other", tensors, config | {"quantization_config": left}, shards=3)
    index = src / "model.safetensors.index.json"
    index.write_text(
        json.dumps(json.loads(index.read_text()), indent=1), "utf-8-sig", newline="\r\n"
    )
    assert_compresses_to(clean, src, out)


def test_a_weight_and_its_scale_in_different_shards(tmp_path, src, out, clean):
    scattered = save(tmp_path / "scattered", *clean, shards=5)
    assert wp.verify(src, scattered).ok
    wp.convert(scattered, out)
    assert_same(load(out)[0], clean[0])


@pytest.mark.filterwarnings("ignore:Left out")
def test_side_files_behind_links_and_pointers(src, tmp_path, out):
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "tool.jinja").write_text("x")
    (src / "templates").symlink_to(tmp_path / "templates")
    (src / "up").symlink_to("..")
    (out / "lost+found").mkdir(parents=True)
    wp.compress(src, out, "int4")
    assert (out / "templates" / "tool.jinja").read_text() == "x"
    (src / "tokenizer.json").write_text("version https://git-lfs")
    with pytest.raises(wp.WeightpressError, match=r"tokenizer\.json is a Git LFS pointer"):
        wp.compress(src, tmp_path / "other", "int4")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of the address space")
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_takes_no_address_space(file, tmp_path):
    import resource

    # A gigabyte in tensors of 1 MB, which stays a hole in the file.
    specs, path = (
        {f"{i}.weight": Spec((1024, 1024), torch.uint8) for i in range(1000)},
        tmp_path / file,
    )
    if file.endswith(".bin"):
        with torch.serialization.skip_data():
            torch.save(
                {name: torch.empty(s.shape, dtype=s.dtype) for name, s in specs.items()}, path
            )
    else:
        last = safetensors_file.create(path, specs)["999.weight"]
        last.write(torch.zeros(last.spec.shape, dtype=torch.uint8))
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20), before[1]))
    try:
        source = open_source(path)
        tensor = source.read("998.weight")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert source.specs == specs
    assert not tensor.any()


def test_a_file_that_is_replaced_after_its_header_was_read(src):
    source, (tensors, config) = open_source(src), load(src)
    save(src, {"first": torch.ones(9)} | tensors, config)
    with pytest.raises(wp.WeightpressError, match="changed while it was being read"):
        source.read(Q)
