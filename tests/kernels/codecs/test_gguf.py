"""llama.cpp's blocks: both backends against its recorded bytes, and against each other."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import weightpress as wp
from tests.support import (
    FLOATS,
    assert_kernels_match,
    assert_same,
    awkward,
    decode,
    encode,
    label,
    sample,
)
from tests.vectors import FOLDER
from weightpress.formats.gguf import GGUF_FORMATS
from weightpress.formats.registry import make_format

PATHS = sorted((FOLDER / "gguf").glob("*.safetensors"))
FORMATS = [cls() for cls in GGUF_FORMATS.values()]


def load(path):
    content, name = load_file(path), path.stem.partition("-")[0].replace("mxfp4", "gguf-mxfp4")
    return make_format(name, {"importance": content.get("importance")}), content


def wrap(format, blocks):
    shape = len(blocks), blocks.shape[1] // format.block.nbytes * format.block.size
    return wp.from_tensors(format.name, {"blocks": blocks}, shape=shape, dtype=torch.float32)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_vectors(path, device):
    format, content = load(path)
    for backend in ("torch", "triton"):
        theirs = wrap(format, content["blocks"].to(device))
        assert_same(decode(theirs, backend), content["decoded"])
    weight = content["input"]
    assert_kernels_match(format, weight, device)
    ours = encode(format, weight, "torch")
    if not format.searches:
        assert_same(ours.tensors["blocks"], content["blocks"])
    errors, allowed = (
        ((decoded.double() - weight).square() * content.get("importance", 1)).sum(1)
        for decoded in (wp.decode(ours), content["decoded"])
    )
    assert (errors <= 1.1 * allowed).all(), errors / allowed


@pytest.mark.parametrize("format", FORMATS, ids=label)
def test_any_bytes_decode_as_in_the_gguf_package(format, device):
    gguf, generator = pytest.importorskip("gguf"), torch.manual_seed(0)
    blocks = torch.randint(
        256, (19, 1024 // format.group * format.block.nbytes), generator=generator
    ).byte()
    with pytest.importorskip("numpy").errstate(all="ignore"):
        theirs = torch.from_numpy(gguf.dequantize(blocks.numpy(), format.block.id))
    packed = wrap(format, blocks)
    ours = decode(packed, "torch")
    assert_same(ours.nan_to_num(1), theirs.nan_to_num(1))
    assert_same(decode(packed.to(device), "triton"), ours)
    if format.name != "gguf-mxfp4":  # whose wrapped exponents a layout does not keep
        assert_same(wp.prepare(packed).to_packed().tensors, packed.tensors)


@pytest.mark.parametrize(("format", "dtype"), sample(FORMATS, FLOATS, 3))
def test_both_backends_agree_with_importance(format, dtype, device):
    importance = torch.randn(512, generator=torch.manual_seed(0)).mul(4).exp()
    importance[32:70] = 0
    weighted = make_format(format.name, {"importance": importance})
    assert_kernels_match(weighted, awkward(format, (11, 512), dtype), device)


@pytest.mark.parametrize("name", ["q4_0", "q2_k", "q6_k", "iq4_xs"])
def test_importance_moves_the_error_and_is_not_stored(name):
    weight, importance = torch.randn(64, 256, generator=torch.manual_seed(0)), torch.ones(256)
    importance[::8] = 100
    plain, weighted = wp.encode(weight, name), wp.encode(weight, name, importance=importance)
    before, after = ((wp.decode(p) - weight)[:, ::8].norm() for p in (plain, weighted))
    assert after < 0.9 * before
    assert pickle.loads(pickle.dumps(weighted)).options == {"importance": None}


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_mxfp4_rounds_its_logarithm_as_llama_cpp_does(backend, device):
    powers = torch.arange(-130, 128).exp2()[:, None].view(torch.int32)
    largest = (
        (powers - torch.tensor([0, 1, 2, 3, 5, 6, 11, 12, 22, 23, 44, 45]))
        .int()
        .view(torch.float32)
    )
    weight = torch.nn.functional.pad(largest.view(-1, 1), (0, 31)).view(258, -1)
    stored = wp.encode(weight.to(device), "gguf-mxfp4", backend=backend).tensors["blocks"]
    expected = (largest.double().log2().float().floor() + 125).int().to(torch.uint8)
    assert_same(stored[:, ::17].contiguous(), expected)


def test_a_wrapped_exponent_multiplies_as_zeros(device):
    packed = wp.encode(torch.full((16, 32), 1.5 * 2.0**-126), "gguf-mxfp4")
    assert (packed.tensors["blocks"][:, 0] == 255).all()
    x = torch.ones(1, 32, dtype=torch.bfloat16, device=device)
    assert not wp.linear(x, packed.to(device), backend="triton").any()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0", "q4_k", "iq4_nl", "gguf-mxfp4"])
def test_what_a_block_cannot_hold(name, backend, device):
    weight = torch.ones(2, 256, device=device)
    for value, message in [(torch.nan, "NaN"), (-torch.inf, "infinity"), (1e12, "too large")]:
        weight[1, 70] = value
        if (name, value) != ("gguf-mxfp4", 1e12):
            with pytest.raises(wp.WeightpressError, match=message):
                wp.encode(weight, name, backend=backend)


@pytest.mark.parametrize(
    ("K", "importance", "message"),
    [
        (288, None, "K to divide by 256, got K = 288"),
        (256, [1.0] * 256, "float tensor"),
        (256, torch.ones(255), r"must be \[256\]"),
        (256, -torch.ones(256), "not negative"),
        (256, torch.full((256,), torch.nan), "finite"),
    ],
)
def test_bad_input(K, importance, message):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.encode(torch.ones(2, K), "q4_k", importance=importance)
