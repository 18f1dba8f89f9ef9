"""What the registry's tests leave open about `mxfp4`, `mxfp8` and `nvfp4`."""

import pytest
import torch

import weightpress as wp
from tests.support import assert_kernels_match, assert_same, decode, example, label
from weightpress.formats.microscaled import Mxfp4, Mxfp8, Nvfp4

FORMATS = [Mxfp4(), Mxfp8(), Nvfp4()]


def test_by_hand():
    mx = wp.encode(torch.tensor([[6, -0.1, 2.5, -0.75]]), "mxfp4").tensors
    assert (mx["weight_packed"].tolist(), mx["weight_scale"].item()) == ([[0x87, 0xA4]], 127)
    nv = wp.encode(torch.tensor([[0.75, -0.2]]).bfloat16(), "nvfp4").tensors
    assert [tensor.float().item() for tensor in nv.values()] == [0xB7, 448, 3584]


@pytest.mark.parametrize("format", [Mxfp4(), Nvfp4(global_scale=1)], ids=label)
def test_each_tie_and_its_neighbours(format, device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    rows = [torch.cat([ties.nextafter(ties * factor), -ties]) for factor in (0, 1, 2)]
    assert_kernels_match(format, torch.stack(rows).clamp(max=6), device)


@pytest.mark.parametrize("given", [3.0, torch.tensor([1e5]), 2, 2.0**-8, 2.0**51])
def test_a_given_global_scale(given, device):
    format = Nvfp4(global_scale=given)
    weight = example(format, (5, 70))
    assert_kernels_match(format, weight, device)
    packed = wp.encode(weight, "nvfp4", global_scale=given)
    assert packed.tensors["weight_global_scale"].item() == float(given)


@pytest.mark.parametrize("given", [2.0**-7, 2.0**-20, 2.0**50])
def test_quotients_that_underflow_or_overflow(given, device):
    sizes = 2.0 ** torch.arange(-133, 127, 2.03125)[:, None]
    weight = sizes * torch.tensor([1, -1, 0.3, -0.0]).repeat(4)
    weight[::2, 0] = 2.0**40
    assert_kernels_match(Nvfp4(global_scale=given), weight.bfloat16(), device)


@pytest.mark.parametrize("given", [0, -1.0, float("nan"), 1e39, "1", True, torch.ones(2)])
def test_a_bad_global_scale(given):
    with pytest.raises(wp.WeightpressError, match="global_scale must be"):
        wp.encode(torch.ones(1, 16), "nvfp4", global_scale=given)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("format", [*FORMATS, Nvfp4(global_scale=1)], ids=label)
def test_weights_that_are_not_finite(format, backend, device):
    for value, name in [(float("nan"), "NaN"), (-float("inf"), "infinity")]:
        weight = example(format, (3, 64))
        weight[2, 40] = value
        with pytest.raises(wp.WeightpressError, match=rf"{name}.* at \[2, 40\]"):
            wp.encode(weight.to(device), format.name, backend=backend, **format.options)


@pytest.mark.parametrize("format", FORMATS, ids=label)
def test_every_stored_scale(format, device):
    tensors = wp.encode(example(format, (256, format.group)), format.name).tensors
    tensors["weight_scale"].view(torch.uint8)[:, 0] = torch.arange(256)
    packed = wp.from_tensors(format.name, tensors, shape=(256, format.group), dtype=torch.bfloat16)
    dense = decode(packed, "torch")
    assert_same(decode(packed.to(device), "triton"), dense)

    eye = torch.eye(format.group, dtype=torch.bfloat16, device=device)
    y = wp.linear(eye, packed.to(device), backend="triton").cpu().T
    finite = dense.isfinite().all(1)
    assert torch.equal(y.isfinite().all(1), finite)
    torch.testing.assert_close(y[finite], dense[finite], rtol=2**-7 * (format.group == 16), atol=0)


@pytest.mark.parametrize(("dtype", "least"), [(torch.bfloat16, -133), (torch.float16, -24)])
def test_a_quotient_that_rounds_to_zero_loses_its_sign(dtype, least, device):
    weight = (-torch.arange(64.0) * 2.0**least).repeat(2, 1)
    weight[:, ::32] = torch.tensor([[64.0], [256]])
    assert_kernels_match(Mxfp4(), weight.to(dtype), device)
