"""Compute layouts lose nothing, also when they are cut and joined."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import weightpress as wp
from tests.matmul.cases import linear, packed, product, random, shuffled
from tests.support import DEFAULTS, FLOATS, VARIANTS, assert_near, assert_same, awkward, label
from weightpress.formats.gguf import GgufFormat
from weightpress.matmul import dispatch


def dense(ready):
    return dispatch.decode(ready._tensors, ready._key, ready.dtype, "torch")


def stored(ready):
    """Decoded from `to_packed`, whose tensors must pass validation."""
    p = ready.to_packed()
    return wp.decode(
        wp.from_tensors(p.format, p.tensors, shape=p.shape, dtype=p.dtype, **p.options)
    )


@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_round_trip(format):
    shapes = [(70, 333), (1, 1), (0, 64), (5, 0), (0, 0), (131, 128)]
    for shape, dtype in zip(shapes, FLOATS * 2, strict=True):
        weight = packed(format, shape, dtype)
        if weight.shape.numel():
            weight = wp.encode(awkward(format, shape, dtype), format.name, **format.options)
        ready = wp.prepare(weight)
        again = ready.to_packed()
        assert (again.format, again.options) == (weight.format, weight.options)
        assert (again.shape, again.dtype, ready.shape) == (weight.shape, weight.dtype, weight.shape)
        if weight.shape.numel():
            assert_same(again.tensors, weight.tensors)
        assert_same(stored(ready), wp.decode(weight))
        assert_same(dense(ready), wp.decode(weight))


@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_size(format):
    weight = packed(format, (512, 512))
    for backend in ("auto", "torch"):
        limit = weight.nbytes * (1.10 if format.sparse or isinstance(format, GgufFormat) else 1.05)
        assert wp.prepare(weight, backend=backend).nbytes <= limit


@pytest.mark.parametrize("bits", [2, 3, 5, 6, 7])
@pytest.mark.parametrize("size", [16, 32])
def test_narrow_integers_keep_their_size_with_many_zero_points(bits, size):
    weight = packed(f"int{bits}", (128, 128), group_size=size, symmetric=False)
    assert wp.prepare(weight).nbytes <= 1.05 * weight.nbytes


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_cuts_and_joins(format, full):
    @settings(max_examples=100 if full else 10)
    @given(
        st.sampled_from([f for f in VARIANTS if f.name == format.name]),
        st.integers(0, 1),
        st.lists(st.integers(0, 48) | st.sampled_from([16, 32]), max_size=3),
        st.sampled_from([4, 8, 3]),
    )
    def check(variant, dim, cuts, unit):
        weight = packed(variant, (48, 384))
        ready, whole = wp.prepare(weight), wp.decode(weight)
        unit = 1 if dim == 0 else 4 if unit == 3 and "24" in format.name else unit
        edges = [0, *sorted(cut * unit for cut in cuts), whole.shape[dim]]
        parts = [ready.narrow(dim, a, b - a) for a, b in pairwise(edges)]
        for part, start in zip(parts, edges, strict=False):
            expected = whole.narrow(dim, start, part.shape[dim]).contiguous()
            assert_same(dense(part), expected)
            # These have no way to store a cut inside a block.
            blocks = variant.options.get("strategy") == "block" or variant.name == "nf4"
            if not blocks and not (dim and hasattr(variant, "group")):
                assert_same(stored(part), expected)
        assert_same(wp.cat(parts, dim).to_packed().tensors, weight.tensors)
        assert_same(
            dense(wp.cat(parts[::-1], dim)), torch.cat([dense(p) for p in parts[::-1]], dim)
        )

    check()


@pytest.mark.parametrize("weight", ["groups of 16", "groups of 128", "shuffled"])
def test_slices_inside_groups_sum_to_the_whole(weight, device):
    if weight == "shuffled":
        weight = shuffled((32, 1856))
    else:
        weight = packed("int4", (32, 1856), group_size=int(weight.split()[-1]))
    ready, x = wp.prepare(weight), random(2, 1856, dtype=torch.float32)
    parts = [ready.narrow(1, k, 232) for k in range(0, 1856, 232)]
    total = sum(linear(xs, p, None, device) for xs, p in zip(x.split(232, 1), parts, strict=True))
    assert_near(total, product(x, weight))
    assert_same(torch.cat([stored(part) for part in parts], 1), wp.decode(weight))


@pytest.mark.parametrize(
    ("name", "options", "dim", "becomes"),
    [
        ("fp8", [{"strategy": "tensor"}] * 2, 0, "fp8"),
        ("int8-plain", [{}] * 2, 1, "int8"),
        ("int4", [{"group_size": 64}, {"group_size": 48}], 0, "int4"),
        ("paddle-int4", [{}, {"group_size": 64}], 0, "int4"),
        ("sparse24+int8", [{"strategy": "tensor"}] * 2, 0, "sparse24+int8"),
        ("rowwise", [{}] * 2, 0, "rowwise"),
    ],
)
def test_joined_parts_keep_their_own_scales(name, options, dim, becomes):
    weights = [packed(name, (20, 192), seed=i, **option) for i, option in enumerate(options)]
    joined = wp.cat(map(wp.prepare, weights), dim)
    assert joined.to_packed().format == becomes
    assert_same(stored(joined), torch.cat([wp.decode(weight) for weight in weights], dim))


def test_joined_nvfp4_keeps_each_global_scale(device):
    weights = [packed("nvfp4", (20, 192), global_scale=scale) for scale in (900, 20000)]
    x, joined = random(2, 192), wp.cat(map(wp.prepare, weights))
    assert_near(linear(x, joined, None, device), torch.cat([product(x, w) for w in weights], 1))


def test_copies():
    ready = wp.prepare(packed("int4", (20, 192)))
    for twin in (copy.deepcopy(ready), pickle.loads(pickle.dumps(ready))):
        assert_same(twin._parts, ready._parts)
        assert twin._tensors[0].data_ptr() != ready._tensors[0].data_ptr()
    assert b"codes" not in pickle.dumps(ready)  # the layout is never stored


def ready(name, shape=(16, 256), **options):
    return wp.prepare(packed(name, shape, **options))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wp.prepare(torch.ones(2, 2)), "needs a Packed, got Tensor"),
        (lambda: wp.prepare(wp.encode(torch.ones(4), "bitmask")), r"\[N, K\]"),
        (lambda: wp.prepare(wp.encode(torch.ones(2, 2).int(), "csr")), "float weight"),
        (lambda: wp.prepare(wp.encode(torch.ones(2, 2).double(), "csr")), "got float64"),
        (lambda: ready("int4").narrow(2, 0, 1), "dim must be"),
        (lambda: ready("int4").narrow(0, 10, 7), "do not fit in 16"),
        (lambda: ready("int4").narrow(0, 1.0, 7), "needs integers"),
        (lambda: ready("sparse24").narrow(1, 2, 8), "multiples of 4"),
        (lambda: ready("fp8", strategy="block").narrow(1, 5, 200).to_packed(), "cannot store"),
        (lambda: ready("int4").to("meta").to_packed(), "meta"),
        (lambda: wp.cat(ready("int4")), "a sequence"),
        (lambda: wp.cat([ready("int3"), ready("int4")]), "int3 .*; plain int4"),
        (lambda: wp.cat([ready("nvfp4"), ready("nvfp4", global_scale=3)], 1), "global scales"),
        (
            lambda: wp.cat([ready("nvfp4"), ready("nvfp4", global_scale=3)]).to_packed(),
            "cannot store",
        ),
        (lambda: wp.cat([]), "one or more"),
        (lambda: wp.cat([ready("int4"), ready("int8")]), "int4 .*; plain int8"),
        (lambda: wp.cat([ready("int4"), ready("int4", (16, 128))]), "K = 256; .* K = 128"),
        (lambda: wp.cat([ready("rowwise"), ready("rowwise", seed=1)], 1), "the same rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(wp.WeightpressError, match=message):
        call()


def test_nf4_weights_join_whether_or_not_their_scales_fit_their_dtype():
    weights = [random(17, 200, dtype=torch.float16, seed=seed) for seed in (0, 1)]
    weights[1][-1] = 0  # the scale of its short last block is 1e-38
    encoded = [wp.encode(weight, "nf4") for weight in weights]
    parts, dense = [*map(wp.prepare, encoded)], [*map(wp.decode, encoded)]
    assert parts[0]._layout.scale_type != parts[1]._layout.scale_type
    for dim in (0, 1):
        whole = wp.cat(parts, dim)
        eye = torch.eye(whole.shape[1], dtype=torch.float16)
        assert torch.equal(wp.linear(eye, whole).T, torch.cat(dense, dim))
    for expert, weight in zip(wp.stack(parts), dense, strict=True):
        assert_same(wp.decode(expert.to_packed()), weight)
