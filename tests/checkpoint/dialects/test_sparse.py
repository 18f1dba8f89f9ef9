"""compressed-tensors' sparse checkpoints, and `compress --prune`."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file

import weightpress as wp
from tests import vectors
from tests.checkpoint.models import DOWN, Q, contents, llama, load, save
from tests.support import assert_same
from weightpress.compat.compressed_tensors import BitmaskCompressor

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|Pruning by)")
FOLDER = vectors.FOLDER / "sparse_checkpoints"
FORMATS = {
    "bitmask_bf16": "bitmask",
    "bitmask_bf16_legacy": "bitmask",
    "bitmask24_fp8": "sparse24+fp8",
    "bitmask24_int8": "sparse24+int8",
}


def expected(name):
    return FOLDER / name / "expected" / "decompressed.safetensors"


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", FORMATS)
def test_peer_checkpoints_open(name, backend, out, device):
    rows = {row.name: row for row in wp.inspect(FOLDER / name).tensors}
    wanted = load_file(expected(name))
    assert rows.keys() == wanted.keys()
    for key, tensor in wanted.items():  # headers give a bitmask's K only to a byte
        *leading, K = tensor.shape
        assert rows[key].shape == (*leading, K + -K % 8 * (rows[key].format == "bitmask"))
    assert rows[Q].format == FORMATS[name]
    wp.decompress(FOLDER / name, out, backend=backend, device=device)
    tensors, config = load(out)
    assert_same(tensors, wanted)
    assert "quantization_config" not in config
    report = wp.verify(expected(name), FOLDER / name)
    assert report.ok
    assert {row.error for row in report.tensors} == {0}


@pytest.mark.parametrize("key", ["compression_config", None])
def test_earlier_places_of_the_config(key, tmp_path, out):
    src = shutil.copytree(FOLDER / "bitmask_bf16_legacy", tmp_path / "src")
    config = load(src)[1]
    sparsity = {"sparsity_config": config.pop("quantization_config")["sparsity_config"]}
    (src / "config.json").write_text(json.dumps(config | ({key: sparsity} if key else sparsity)))
    wp.decompress(src, out)
    assert_same(load(out)[0], load_file(expected("bitmask_bf16_legacy")))
    assert load(out)[1] == config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, c, m: t.pop(m + "row_offsets"), r"missing tensor .*q_proj\.row_offsets"),
        (lambda t, c, m: t[m + "row_offsets"].add_(1), r"q_proj\.weight: .* disagree"),
        (lambda t, c, m: t[m + "shape"].add_(8), r"q_proj\.weight: .* needs bitmask"),
        (lambda t, c, m: t.update({Q: torch.ones(1)}), "stored twice"),
        (lambda t, c, m: c.update(format="marlin-24"), "marlin-24"),
        (lambda t, c, m: c.update(format="dense"), "no config.json"),
    ],
)
def test_damage_is_named(change, message, tmp_path, out):
    tensors, config = load(FOLDER / "bitmask_bf16")
    change(tensors, config["quantization_config"]["sparsity_config"], Q.removesuffix("weight"))
    with pytest.raises(wp.WeightpressError, match=message):
        wp.decompress(save(tmp_path / "src", tensors, config), out)
    assert not out.exists()


def test_a_leftover_dense_sparsity_config_means_nothing(src, tmp_path, out):
    wp.compress(src, tmp_path / "clean", "int4")
    tensors, config = load(src)
    save(src, tensors, {**config, "compression_config": {"sparsity_config": {"format": "dense"}}})
    wp.compress(src, out, "int4")
    assert contents(out) == contents(tmp_path / "clean")


@pytest.mark.parametrize(
    ("format", "prune", "runs"),
    [
        ("bitmask", "0.5", lambda w: w.view(1, -1)),
        ("csr", "0.875", lambda w: w.view(1, -1)),
        ("sparse24", "2:4", lambda w: w.view(-1, 4)),
        ("bitmask", "2:4", lambda w: w.view(-1, 4)),
    ],
)
def test_prune_keeps_the_largest(format, prune, runs, src, out, tmp_path, cli):
    warnings.simplefilter("always")
    run = cli("compress", src, out, "--format", format, "--prune", prune)
    assert run.code == 0
    assert "ruins a language model" in run.err
    assert wp.verify(src, out).ok
    wp.decompress(out, tmp_path / "dense")
    before, after = load(src)[0], load(tmp_path / "dense")[0]
    assert_same(after["model.embed_tokens.weight"], before["model.embed_tokens.weight"])
    dense, pruned = runs(before[DOWN]), runs(after[DOWN])
    kept = pruned != 0
    assert_same(pruned[kept], dense[kept])
    assert (kept.double().mean(1) == (0.125 if format == "csr" else 0.5)).all()
    largest_dropped = dense.abs().masked_fill(kept, 0).amax(1)
    assert (largest_dropped <= pruned.abs().masked_fill(~kept, 9).amin(1)).all()


@pytest.mark.parametrize(("format", "prune"), [("rowwise", 0.25), ("sparse24+fp8", "2:4")])
def test_pruning_gives_the_same_bytes_on_both_backends(format, prune, tmp_path, out, device):
    src = save(tmp_path / "src", {DOWN: llama(32, 64)[0][DOWN]}, {})
    wp.compress(src, out, format, prune=prune, backend="triton", device=device)
    assert wp.verify(src, out).ok
    if format == "rowwise":
        assert load(out)[0][DOWN.replace("weight", "packed.weight")].shape == (24, 64)


@pytest.mark.parametrize(
    ("format", "prune", "message"),
    [
        ("bitmask", "50%", "between 0 and 1"),
        ("bitmask", 1, "between 0 and 1"),
        ("sparse24+int8", 0.5, "needs prune to be '2:4'"),
        ("rowwise", "2:4", "whole rows"),
    ],
)
def test_bad_amounts_are_refused(format, prune, message, src, out):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.compress(src, out, format, prune=prune)


@pytest.mark.parametrize("format", ["sparse24", "csr", "rowwise", "bitmask+fp8", "sparse24+int8"])
def test_dense_weights_gain_nothing(format, src, out):
    with pytest.warns(UserWarning, match="nothing to gain"):
        wp.compress(src, out, format)


def test_pruning_for_a_format_that_stores_zeros_warns(src, out):
    with pytest.warns(UserWarning, match="saves no space"):
        wp.compress(src, out, "int4", prune=0.5)
    assert wp.verify(src, out).ok


def test_the_prune_option_of_sparse24_means_two_of_four(src, out, tmp_path, cli):
    common = ("--format", "sparse24")
    assert cli("compress", src, out, *common, "--option", "prune=true").code == 0
    assert cli("compress", src, tmp_path / "flag", *common, "--prune", "2:4").code == 0
    assert_same(load(out)[0], load(tmp_path / "flag")[0])


def test_a_dense_copy_says_that_it_is_unpruned_and_is_verified_strictly(src, out):
    with pytest.warns(UserWarning, match="nothing to gain|unpruned") as caught:
        wp.compress(src, out, "csr", prune=0.5)
    assert "14 layers" in str(caught[0].message)
    assert wp.verify(src, out).ok
    tensors, config = load(out)
    tensors[Q] *= 2
    assert not wp.verify(src, save(out, tensors, config)).ok


@pytest.mark.parametrize(
    "names", [("user.weight", "bias.weight"), ("gate.weight.weight", "fc.weight", "fc.bias")]
)
def test_modules_may_be_called_weight_or_bias_and_hold_integers(names, tmp_path, out):
    state = {name: torch.eye(8, dtype=torch.int8) for name in names}
    compressor = BitmaskCompressor()
    stored = compressor.compress(state)
    assert_same(dict(compressor.decompress_from_state_dict(stored)), state)
    config = {"model_type": "any", "sparsity_config": {"format": "sparse-bitmask"}}
    wp.decompress(save(tmp_path / "src", stored, config), out)
    assert_same(load(out)[0], state)


def test_an_absurd_shape_is_refused(tmp_path, out):
    tensors, config = load(FOLDER / "bitmask_bf16")
    tensors[DOWN.replace("weight", "shape")][1] += 2**62
    with pytest.raises(wp.WeightpressError, match=r"down_proj\.shape says"):
        wp.decompress(save(tmp_path / "src", tensors, config), out)


def test_our_layout_needs_its_config_and_its_placeholders(src, out):
    wp.compress(src, out, "paddle-int4")
    tensors, config = load(out)
    with pytest.raises(wp.WeightpressError, match=r"no config\.json has a quantization_config"):
        wp.inspect(save(out, tensors, {}))
    with pytest.raises(wp.WeightpressError, match=f"needs an empty tensor {Q}"):
        wp.inspect(save(out, {**tensors, Q: torch.ones(128, 128)}, config))


def test_only_group_sizes_that_the_format_takes_are_offered(tmp_path, out):
    src = save(tmp_path / "src", *llama(inner=96))
    with pytest.raises(wp.WeightpressError, match=r"none \(per row\) always fits"):
        wp.compress(src, out, "paddle-int4", arch=70, group_size=64)
