"""The layouts of torch's packed matmuls: what they take, and that they lose nothing."""

import copy
import pickle

import pytest
import torch

import weightpress as wp
from tests.matmul.cases import for_kernels, linear, packed, product, random
from tests.support import assert_near, assert_same
from weightpress.layouts.cpu import nibbles
from weightpress.matmul import cpu, reference

pytestmark = pytest.mark.skipif(not nibbles.block_rows(), reason="needs AVX2 or AVX-512")
HELD = [(f"int{bits}", size) for bits in range(2, 9) for size in (32, None)]
HELD += [("int4", 96), ("int8", 128)]


@pytest.fixture
def no_reference(monkeypatch):
    monkeypatch.setattr(reference, "multiply", None)


def every_code(name, size, shape=(70, 384)):
    dense = torch.rand(shape, generator=torch.manual_seed(0)).mul(2).sub(1).bfloat16()
    return wp.encode(dense * random(shape[0], 1).abs(), name, group_size=size)


def assert_within_the_bound(y, x, weight, bias):
    """One rounding from the exact product, and from sums in fp32."""
    w, added = wp.decode(weight, dtype=torch.float32).double(), 0 if bias is None else bias.double()
    sums = 2.0**-20 * (x.double().abs() @ w.abs().T + abs(added))
    assert ((y - (x.double() @ w.T + added)).abs() <= y.abs().double() / 256 + sums).all()


@pytest.mark.parametrize(("name", "size"), HELD)
def test_one_hot_rows_give_the_decoded_weight(name, size, no_reference):
    weight = every_code(name, size)
    ready, eye = wp.prepare(weight), torch.eye(384, dtype=torch.bfloat16)
    assert torch.equal(torch.cat([wp.linear(x, ready) for x in eye.split(32)]).T, wp.decode(weight))
    assert_same(ready.to_packed().tensors, weight.tensors)


@pytest.mark.parametrize("slab", [1 << 23, 1])
@pytest.mark.parametrize(("name", "size"), HELD)
def test_a_bias_that_cancels_the_product_keeps_the_bound(name, size, slab, monkeypatch):
    monkeypatch.setattr(cpu, "_SLAB", slab)
    weight, x = every_code(name, size, (130, 384)), random(3, 384).abs()
    bias = -product(x[0], weight).bfloat16()
    for added in [None] if (name, size) == ("int8", None) else [None, bias]:  # the reference's
        assert_within_the_bound(wp.linear(x, wp.prepare(weight), added), x, weight, added)


@pytest.mark.parametrize("name", ["int4", "int8-plain", "int6"])
def test_views_of_x(name, no_reference):
    weight, wide = packed(name, (40, 256)), random(6, 600)
    views = [wide[:, 1:257], wide[0, 8:264], wide[:, :512:2], wide[:, :256].view(2, 3, 256)]
    for x in (*views, wide[:1, :256].expand(6, 256), wide.flatten()[1:513].view(2, 256)):
        y = wp.linear(x, wp.prepare(weight))
        assert y.is_contiguous()
        assert_near(y, product(x, weight))


@pytest.mark.parametrize("name", ["int4", "int8-plain", "int3"])
def test_other_calls_take_the_reference_or_the_kernels(name, device):
    weight = packed(name, (40, 256))
    ready = wp.prepare(weight)
    for x, bias in [
        (random(200, 256), None),
        (random(2, 256).half(), None),
        (random(2, 256), torch.rand(40)),
    ]:
        assert_near(wp.linear(x, ready, bias), product(x, weight, bias))
    for backend in ("torch", "triton"):
        y, same = (linear(x, r, bias, device, backend) for r in (ready, for_kernels(weight)))
        assert_same(y, same)


@pytest.mark.parametrize(
    ("name", "options", "shape", "dtype"),
    [
        ("int4", {"symmetric": False}, (32, 128), torch.bfloat16),
        ("int4", {"group_size": 16}, (32, 128), torch.bfloat16),
        ("int8", {}, (32, 136), torch.bfloat16),
        ("int4", {}, (32, 128), torch.float16),
        ("fp8", {}, (32, 128), torch.bfloat16),
    ],
)
def test_what_they_do_not_hold(name, options, shape, dtype):
    assert not wp.prepare(packed(name, shape, dtype, **options))._layout.cpu_rows


@pytest.mark.parametrize("scale", [0, -1, 1e-39, 1e38, float("nan")])
def test_unusual_scales_keep_to_the_reference(scale):
    weight = packed("int8", (32, 256))
    weight.tensors["weight_scale"][3, 1] = scale
    assert not wp.prepare(weight)._layout.cpu_rows


def test_a_module_takes_the_layout_of_its_backend_and_keeps_it():
    weight, x = packed("int5", (40, 256)), random(2, 256)
    layer = wp.Linear(for_kernels(weight))
    assert not wp.Linear(wp.prepare(weight), backend="torch").prepared._layout.cpu_rows
    codes = layer._codes
    for twin in (layer.to("cpu").float(), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.prepared._layout.cpu_rows
        assert_near(twin(x), product(x, weight))
    assert layer._codes is codes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_moving_converts_the_layout():
    weight, x = packed("int4", (40, 256)), random(2, 256)
    layer = wp.Linear(weight).cuda()
    assert_same(layer.prepared._parts, for_kernels(weight)._parts)
    assert_near(layer(x.cuda()), product(x, weight))
    assert_same(layer.cpu().prepared._parts, wp.prepare(weight)._parts)
    assert_same(wp.prepare(weight).to("cuda")._parts, for_kernels(weight)._parts)


@pytest.mark.parametrize(
    ("name", "N"),
    [("int4", 64), ("int4", 40), ("int6", 60), ("int8-plain", 24), ("int8-plain", 32)],
)
def test_experts(name, N):
    weights = [packed(name, (N, 256), seed=seed) for seed in range(3)]
    stack, x = wp.stack(map(wp.prepare, weights)), random(204, 256)
    for bias in None, random(3, N):
        y = wp.grouped_linear(x, stack, torch.tensor([2, 2, 202]), bias)
        for number, rows in (0, slice(0, 2)), (2, slice(2, 202)):
            added = None if bias is None else bias[number]
            assert_near(y[rows], product(x[rows], weights[number], added))
        assert not y[202:].any()


@pytest.mark.parametrize(("name", "size"), HELD[::3])
def test_embeddings(name, size):
    weight, ids = every_code(name, size), torch.tensor([69, 0, 33, 0])
    assert_same(wp.Embedding(weight)(ids), wp.decode(weight)[ids])
