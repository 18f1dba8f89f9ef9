"""What only the scaled formats have: group sizes, non-finite weights, foreign tensors."""

import pytest
import torch

import weightpress as wp
from tests.support import (
    DEFAULTS,
    FLOATS,
    SCALED,
    assert_kernels_match,
    assert_same,
    awkward,
    decode,
    encode,
    example,
    label,
    sample,
)
from weightpress.formats.registry import make_format

KINDS = [make_format(n, {"symmetric": s}) for n in ("int4", "int8") for s in (True, False)]


@pytest.mark.parametrize(("kind", "size"), sample(KINDS, [1, 3, 8, 16, 20, 64, 96, 200, 2**40], 4))
def test_group_sizes(kind, size, device):
    format = make_format(kind.name, {**kind.options, "group_size": size})
    for K in (384, 411):
        assert_kernels_match(format, awkward(format, (11, K), torch.bfloat16), device)


@pytest.mark.parametrize(("format", "dtype"), sample(SCALED, FLOATS, 3))
def test_non_finite_weights_are_refused(format, dtype, device):
    for value, word in [("nan", "NaN"), ("-nan", "NaN"), ("inf", "inf"), ("-inf", "-inf")]:
        weight = example(format, (3, 256), dtype)
        weight[2, 201] = float(value)
        for backend in ("torch", "triton"):
            with pytest.raises(ValueError, match=rf"finite weights, got .*{word}.* at \[2, 201\]"):
                encode(format, weight.to(device), backend)
    unchecked = wp.encode(
        weight.to(device), format.name, backend="triton", check_finite=False, **format.options
    )
    assert unchecked.shape == (3, 256)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_range_that_overflows_is_refused(backend, device):
    weight = torch.tensor([[40000.0, -40000.0]], dtype=torch.float16, device=device)
    with pytest.raises(wp.WeightpressError, match="span more than float16 can hold"):
        wp.encode(weight, "int4", symmetric=False, backend=backend)


@pytest.mark.parametrize(
    ("format", "dtype"), sample([f for f in DEFAULTS if f in SCALED], FLOATS, 1)
)
def test_any_stored_bytes_decode_alike(format, dtype, device):
    """Random codes and scales include NaN codes, and scales that are negative or not finite."""
    generator = torch.Generator().manual_seed(0)
    tensors = encode(format, example(format, (64, 256), dtype), "torch").tensors
    for name in tensors.keys() - {"weight_shape"}:
        tensors[name].view(torch.uint8).random_(256, generator=generator)
    tensors["weight_scale"][:3, 0] = torch.tensor([torch.inf, torch.nan, 0])
    packed = wp.from_tensors(format.name, tensors, shape=(64, 256), dtype=dtype)
    assert_same(decode(packed.to(device), "triton"), decode(packed, "torch"))


def test_scales_wider_than_the_weight(device):
    packed = wp.encode(torch.randn(5, 256, generator=torch.Generator().manual_seed(0)), "fp8")
    narrow = wp.from_tensors("fp8", packed.tensors, shape=(5, 256), dtype=torch.bfloat16)
    assert_same(decode(narrow.to(device), "triton"), wp.decode(packed).bfloat16())


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_stored_tensors_may_be_any_views(format, device):
    packed = encode(format, example(format, (9, 256)), "torch")
    for view in (
        lambda t: torch.stack([t, t], -1)[..., 0],
        lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    ):
        tensors = {name: view(t.to(device)) for name, t in packed.tensors.items()}
        again = wp.from_tensors(format.name, tensors, shape=packed.shape, dtype=packed.dtype)
        assert_same(decode(again, "triton"), wp.decode(packed))
