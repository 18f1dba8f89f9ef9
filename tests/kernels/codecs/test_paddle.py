"""Paddle's formats and `compat.paddle`, against Paddle's own outputs and its position formulas."""

import json

import pytest
import torch
import triton
import triton.language as tl
from safetensors import safe_open
from safetensors.torch import load_file

import weightpress as wp
from tests.peers import assert_as_the_peer
from tests.support import (
    ROOT,
    assert_kernels_match,
    assert_same,
    awkward,
    example,
    label,
    moved,
)
from weightpress.autotune.search import JunkAllocations
from weightpress.compat.paddle import weight_dequantize, weight_quantize
from weightpress.formats.paddle import LlmInt8, PaddleInt4, PaddleInt8, PaddleW4A8, PaddleW4AFp8
from weightpress.kernels.codecs.paddle.layout import position
from weightpress.kernels.codecs.paddle.repack import repacker
from weightpress.kernels.common.launch import launch
from weightpress.specs import Spec

PATHS = sorted((ROOT / "tests" / "vectors" / "paddle").glob("*.safetensors"))
CLASSES = {
    "weight_only_int8": PaddleInt8,
    "weight_only_int4": PaddleInt4,
    "llm.int8": LlmInt8,
    "w4a8": PaddleW4A8,
    "w4afp8": PaddleW4AFp8,
}
LAYOUTS = [*(cls() for cls in CLASSES.values()), PaddleInt8(arch=70), PaddleInt4(arch=70)]
EVERYTHING = slice(None), slice(None)
backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def quantize(*args, **keywords):
    with JunkAllocations():
        return weight_quantize(*args, **keywords)


def stored_codes(format, tensors, rows=slice(None), cols=slice(None)):
    N = tensors["scale"].shape[-1]
    K = tensors["weight"].numel() * 8 // format.bits // N
    rows, cols = slice(*rows.indices(N)[:2]), slice(*cols.indices(K)[:2])
    return format.packer(Spec((N, K), torch.float16)).read_codes(tensors, rows, cols)


def test_the_vectors_are_there():
    assert len(PATHS) == 34


@backends
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_vectors(path, backend, device):
    with safe_open(path, "pt") as file:
        params = json.loads(file.metadata()["params"])
    content = load_file(path, device=str(device))
    x, algo, group = content["in.x"], params["algo"], params["group_size"]
    options = {"arch": params["arch"], "rounding": params.get("rounding", "cpu")}
    format = CLASSES[algo](group_size=None if group == -1 else group, **options)
    registered = algo.startswith("weight_only")
    if "nonfinite" in path.stem:
        with pytest.raises(ValueError, match="needs finite weights"):
            quantize(x, **params, backend=backend)
        if registered:
            with pytest.raises(ValueError, match="needs finite weights"):
                wp.encode(x.T.contiguous(), format.name, backend=backend, **format.options)
        return

    weight, scale = quantize(x, **params, backend=backend)
    tensors = {"weight": weight, "scale": scale}
    weight, scale = content["out.weight"], content.get("out.scale", torch.zeros(x.shape[1]))
    recorded = {"weight": weight, "scale": scale}
    assert_as_the_peer(format, x.T, tensors, recorded)
    assert_same(stored_codes(format, recorded).T, content["derived.codes"])
    if registered:
        packed = wp.encode(x.T.contiguous(), format.name, backend=backend, **format.options)
        assert_same(packed.tensors, tensors)
    if "derived.dequantized" in content:
        expected = content["derived.dequantized"]
        packed = wp.from_tensors(
            format.name, recorded, shape=x.T.shape, dtype=x.dtype, **format.options
        )
        assert_same(wp.decode(packed, backend=backend).T, expected)
        with JunkAllocations():
            dense = weight_dequantize(
                weight, scale, algo, group_size=group, arch=format.arch, backend=backend
            )
        assert dense.is_contiguous()
        assert_same(dense, expected)


@backends
@pytest.mark.parametrize("algo", ["w4a8", "w4afp8"])
def test_w4_formats_are_int4_rearranged(algo, backend, device):
    int4 = PaddleInt4(group_size=128)
    weight = awkward(int4, (32, 192), torch.float16)
    tensors = int4.encode(weight)
    codes = stored_codes(int4, tensors).T
    pairs = (codes[::2] & 15) | (codes[1::2] << 4)
    tensors["weight"] = quantize(pairs.to(device), algo, backend=backend)[0]
    packed = wp.encode(weight.to(device), f"paddle-{algo}", group_size=128, backend=backend)
    assert_same(packed.tensors, tensors)


@pytest.mark.parametrize("cls", [PaddleW4A8, PaddleW4AFp8])
def test_every_configuration_rearranges_alike(cls, device, full):
    pairs = torch.randint(-128, 128, (96, 80), generator=torch.manual_seed(0), dtype=torch.int8)
    expected = weight_quantize(pairs, cls().layout)[0]
    job = repacker(cls().kernel_params(), moved(pairs.T, device))
    for config in job.candidates()[:: 1 if full else 11]:
        with JunkAllocations():
            assert_same(job.run(config), expected)


@triton.jit
def _positions(out_ptr, N: tl.constexpr, K: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr):
    n, k = tl.arange(0, N)[:, None], tl.arange(0, K)[None, :]
    tl.store(out_ptr + n * K + k, position(n, k, N, K, LAYOUT, BITS))


@pytest.mark.parametrize("format", LAYOUTS, ids=label)
def test_position_bias_and_codes_agree_on_any_bytes(format, device):
    N, K, half = 32, 128, 1 << (format.bits - 1)
    pos = torch.empty(N, K, dtype=torch.int32, device=device)
    launch(_positions, 1, (pos, N, K, format.layout, format.bits))
    tensors = format.encode(example(format, (N, K)))
    tensors["weight"].random_(-128, 128, generator=torch.manual_seed(0))
    bit = pos.cpu() * format.bits
    field = tensors["weight"].flatten()[bit // 8].int() >> bit % 8
    expected = ((field - format.bias + half) % (2 * half) - half).to(torch.int8)
    for tile in [EVERYTHING, (slice(3, 21), slice(61, 70)), (slice(5, 5), slice(None))]:
        assert_same(stored_codes(format, tensors, *tile), expected[tile])
    if format.layout != "plain":  # with the codes -8 and -128, which no encoder writes
        packed = wp.from_tensors(
            format.name, tensors, shape=(N, K), dtype=torch.bfloat16, **format.options
        )
        assert_same(wp.decode(packed.to(device), backend="triton"), wp.decode(packed))


def near_ties(dtype, most, step):
    """A row for every `step`-th largest magnitude, with the weights next to some of its ties."""
    limit = int(torch.tensor(torch.finfo(dtype).max, dtype=dtype).view(torch.int16))
    bits = torch.cat([torch.arange(160), torch.arange(limit, 160, -step)])
    bits = bits[: len(bits) // 16 * 16, None].short()
    largest, generator = bits.view(dtype).float(), torch.manual_seed(0)
    ties = torch.randint(most, (len(bits), 64), generator=generator) + 0.5
    ties[:, ::2] *= (largest / most).to(dtype).float()
    ties[:, 1::2] *= largest / most
    nudged = ties.to(dtype).view(torch.int16) + torch.randint(-1, 2, (64,), generator=generator)
    weight = torch.minimum(nudged.clamp(min=0), bits).short()
    weight[:, -1:] = bits
    return weight.view(dtype) * (1 - 2 * torch.randint(2, ties.shape, generator=generator))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
@pytest.mark.parametrize("rounding", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("algo", "arch"),
    [
        ("weight_only_int8", 80),
        ("weight_only_int4", 80),
        ("weight_only_int4", 70),
        ("llm.int8", 70),
    ],
)
def test_rounding_next_to_ties(algo, arch, rounding, dtype, device, full):
    x = near_ties(dtype, 7 if "4" in algo else 127, 1 if full else 61).T
    expected = quantize(x, algo, arch, rounding=rounding)
    actual = quantize(moved(x, device), algo, arch, rounding=rounding, backend="triton")
    assert_same(dict(enumerate(actual)), dict(enumerate(expected)))


@pytest.mark.parametrize("format", [PaddleInt8(), PaddleW4A8()], ids=label)
def test_long_transposed_rows(format, device):
    weight = awkward(format, (48, 1216), torch.bfloat16).T.contiguous().T
    assert_kernels_match(format, weight, device)


@pytest.mark.parametrize("group", [-1, 64])
def test_llm_int8_takes_any_k_and_arch(group, device):
    x = awkward(LlmInt8(), (48, 1131), torch.float16).T.contiguous()
    expected = quantize(x, "llm.int8", 80, group)
    actual = quantize(x.to(device), "llm.int8", 70, group, backend="triton")
    assert_same(dict(enumerate(actual)), dict(enumerate(expected)))


@backends
@pytest.mark.parametrize(("K", "N"), [(0, 16), (64, 0), (0, 0)])
def test_empty_inputs(K, N, backend, device):
    x = torch.empty(K, N, dtype=torch.float16, device=device)
    for algo, rows in [("weight_only_int8", N), ("weight_only_int4", N // 2), ("llm.int8", N)]:
        weight, scale = quantize(x, algo, backend=backend)
        assert (weight.shape, weight.dtype, scale.tolist()) == ((rows, K), torch.int8, [0] * N)
        if algo != "llm.int8":
            assert_same(weight_dequantize(weight, scale, algo, backend=backend), x)
    for algo in ("w4a8", "w4afp8"):
        assert_same(quantize(x.char(), algo, backend=backend)[0], x.char())


X = torch.ones(64, 16, dtype=torch.float16)
CODES, SCALE = torch.ones(16, 64, dtype=torch.int8), X[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: weight_quantize(X.float()), r"float16, got float32 \[64, 16\]"),
        (lambda: weight_quantize(X.new_empty(1, 0, 10)), r"\[K, N\]"),
        (lambda: weight_quantize(X[:, :8]), "N to be a multiple of 16, got N = 8"),
        (lambda: weight_quantize(X[:63]), "K to be a multiple of 64, got K = 63"),
        (lambda: weight_quantize(X, "int8"), "algo must be"),
        (lambda: weight_quantize(X, arch=120), "arch must be"),
        (lambda: weight_quantize(X, group_size=32), "group_size must be -1, 64 or 128"),
        (lambda: weight_quantize(X, rounding="gpu"), "rounding must be"),
        (lambda: weight_quantize(X, "w4a8"), "packed int8"),
        (lambda: weight_quantize(X.char(), "w4a8", 70), "got 70"),
        (lambda: weight_quantize(X.char()[:16], "w4afp8"), "got K = 32"),
        (lambda: weight_quantize(X.char(), "w4a8", backend="cuda"), "backend must be"),
        (lambda: weight_dequantize(CODES, SCALE, "llm.int8"), "algo must be"),
        (lambda: weight_dequantize(CODES[0], SCALE), "2-D int8"),
        (lambda: weight_dequantize(CODES, SCALE.float()), "needs scale in"),
        (
            lambda: weight_dequantize(CODES, SCALE, "weight_only_int4"),
            r"scale to be float16 \[32\]",
        ),
        (lambda: weight_dequantize(CODES, SCALE, group_size=64), r"float16 \[1, 16\]"),
        (lambda: wp.encode(X.T.float(), "paddle-int8"), "got float32"),
        (lambda: wp.encode(X.T, "paddle-int4", group_size=32), "None or 64 or 128"),
        (lambda: wp.encode(X, "paddle-w4a8"), "got K = 16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_what_is_wrong(call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert isinstance(caught.value, wp.WeightpressError)


@backends
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_a_nonfinite_weight_is_located(value, backend, device):
    x = torch.ones(128, 16, dtype=torch.bfloat16, device=device)
    x[70, 3] = value
    with pytest.raises(ValueError, match=r"at \[70, 3\]"):
        weight_quantize(x, backend=backend)
    with pytest.raises(ValueError, match=r"at \[3, 70\]"):
        wp.encode(x.T, "paddle-w4afp8", group_size=64, backend=backend)
