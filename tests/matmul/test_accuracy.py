"""The one bound that `linear` promises, on inputs whose errors do not average out."""

import pytest
import torch

import weightpress as wp
from tests.matmul.cases import linear, random
from tests.support import DEFAULTS, FLOATS, example, label, sample
from weightpress.formats.registry import make_format


def loud_row(weight, x):
    weight[7] *= 100
    return weight, x


def one_sign(weight, x):
    return weight, x.abs()


def constant(weight, x):
    return weight, torch.ones_like(x)


def subnormal(weight, x):
    return weight * 3.5e-4, x * 2000


def one_row(weight, x):
    return weight[:1], x


def assert_within_the_bound(format, change, dtype, M, device):
    weight = example(format, (128, 512), dtype)
    weight, x = change(weight, random(M, weight.shape[1], dtype=dtype))
    packed = wp.encode(weight, format.name, **format.options)
    rounded, unrounded = (wp.decode(packed, dtype=t).double() for t in (dtype, torch.float32))
    dense, exact, info = x.double() @ rounded.T, x.double() @ unrounded.T, torch.finfo(dtype)
    sums = 2.0**-20 * (x.double().abs() @ unrounded.abs().T)
    for backend in ("torch", "triton"):
        y = linear(x, wp.prepare(packed), None, device, backend).double()
        rounding = info.eps / 2 * y.abs().clamp(min=info.smallest_normal)
        assert ((y - exact).abs() <= (dense - exact).abs() + rounding + sums).all()


CHANGES = [loud_row, one_sign, constant, subnormal, one_row]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
def test_nf4_levels_are_exact(dtype, change, device):
    assert_within_the_bound(make_format("nf4", {}), change, dtype, 8, device)


@pytest.mark.parametrize("M", [1, 2049])  # the second would decode for cuBLAS
def test_a_wider_bias_is_added_unrounded(M, device):
    ready = wp.prepare(wp.encode(torch.eye(16, 128, dtype=torch.bfloat16), "lossless"))
    x, bias = torch.ones(M, 128, dtype=torch.bfloat16), torch.full((16,), -1.001)
    assert (linear(x, ready, bias, device) == (1 + bias).bfloat16()).all()


CASES = [(0, "bfloat16", 8), (1, "float16", 8), (2, "bfloat16", 64), (3, "float16", 8)]


@pytest.mark.parametrize(("format", "case"), sample(DEFAULTS, CASES, 4))
def test_every_format_keeps_the_bound(format, case, device):
    assert_within_the_bound(format, CHANGES[case[0]], getattr(torch, case[1]), case[2], device)


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_scaling_after_the_product_keeps_it_for_a_loud_row(name, device):
    assert_within_the_bound(make_format(name, {}), loud_row, torch.bfloat16, 8, device)
