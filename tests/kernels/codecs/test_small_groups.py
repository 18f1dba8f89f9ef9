"""Groups that a peer's arithmetic would wipe or clip: small fp16 weights, and those of one sign."""

import pytest
import torch

import weightpress as wp
from tests.support import FLOATS, VARIANTS, assert_kernels_match, example, label, sample
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.registry import make_format

QUANTIZED = [format for format in VARIANTS if isinstance(format, QuantizedFormat)]


def error(format, weight):
    packed = wp.encode(weight, format.name, backend="torch", **format.options)
    decoded = wp.decode(packed, dtype=torch.float32, backend="torch")
    return float((decoded - weight.float()).norm() / weight.float().norm())


@pytest.mark.quick
@pytest.mark.parametrize("format", QUANTIZED, ids=label)
def test_small_fp16_weights_have_the_usual_error(format):
    weight = example(format, (16, 256), torch.float16).float() * 50
    usual = error(format, weight.half())
    for power in range(-23, -3):
        for size in (1.0, 1.4):
            small = (weight * size * 2.0**power).half()
            assert error(format, small) < max(2.3 * usual, 0.04), (power, size)  # a step may double


@pytest.mark.quick
@pytest.mark.parametrize("format", QUANTIZED, ids=label)
def test_groups_of_one_sign_are_held(format):
    weight = example(format, (16, 256), torch.float16)
    usual = error(format, weight)
    for mean in (0.06, 0.2, 1.0, -0.06, -1.0):
        assert error(format, (weight + mean) * (weight != 0)) < 1.6 * usual, mean


@pytest.mark.parametrize(("format", "largest"), sample(QUANTIZED, [96, 4096], 2))
def test_kernels_on_subnormal_scales(format, largest, device):
    """Rows whose largest weights are spread over the first `largest` multiples of 2**-24."""
    weight = example(format, (96, 128), torch.float16).float()
    sizes = torch.linspace(1, largest, 96).round()[:, None] * 2.0**-24
    weight = weight / weight.abs().amax(1, keepdim=True) * sizes
    assert_kernels_match(format, weight.half(), device)


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_awq_widens_only_a_range_that_it_would_clip(dtype, device):
    near = torch.tensor([0, 0.5, 1, 1.25, 16, 31])[:, None]
    weight = near + (31 - near) * torch.linspace(0, 1, 32)
    weight, format = torch.cat([weight, -weight]).to(dtype), make_format("awq", {"group_size": 32})
    scales = wp.encode(weight, "awq", group_size=32).tensors["scales"]
    assert torch.equal(scales[0], (torch.tensor([31, 30.5, 30, 31, 31, 31] * 2) / 15).half())
    assert_kernels_match(format, weight, device)


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_nvfp4_holds_groups_at_the_bottom_of_its_scales(dtype, device):
    format = make_format("nvfp4", {"global_scale": 1})
    weight = (torch.linspace(0.26, 4, 64)[:, None] * 2.0**-9 * torch.linspace(-6, 6, 16)).to(dtype)
    decoded = wp.decode(wp.encode(weight, "nvfp4", global_scale=1))
    assert (decoded[:, -1] >= 0.79 * weight[:, -1]).all()
    assert_kernels_match(format, weight, device)


def test_small_fused_fp16_layers_share_a_global_scale_that_holds_them():
    format = make_format("nvfp4", {})
    parts = [example(format, (16, 64), torch.float16, seed) / (8 << seed) for seed in (0, 1)]
    assert all(error(format.with_shared_scale(parts), part) < 0.11 for part in parts)
