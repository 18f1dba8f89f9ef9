"""Cases of `gptq` and `awq` that the recorded test vectors do not cover."""

import pytest
import torch

import weightpress as wp
from tests.support import assert_kernels_match, assert_near, assert_same, awkward, decode, example
from weightpress.formats.registry import make_format


@pytest.mark.parametrize(("name", "size"), [("gptq", 96), ("gptq", 256), ("awq", 32), ("awq", 512)])
def test_other_group_sizes(name, size, device):
    format = make_format(name, {"group_size": size})
    assert_kernels_match(format, awkward(format, (11, 600), torch.float16), device)


@pytest.mark.parametrize(
    ("name", "size", "shape"),
    [("gptq", 16, (128, 64)), ("gptq", 128, (64, 256)), ("awq", None, (32, 512))],
)
def test_a_weight_of_whole_tiles(name, size, shape, device):
    format = make_format(name, {"group_size": size})
    assert_kernels_match(format, awkward(format, shape, torch.bfloat16), device)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("dtype", "power"),
    [(torch.bfloat16, -64), (torch.bfloat16, 63), (torch.float16, -14), (torch.float16, 7)],
)
def test_scales_at_the_ends_of_the_fast_path(bits, dtype, power, device):
    format = make_format("gptq", {"bits": bits})
    weight = torch.rand(64, 256, generator=torch.manual_seed(0)) * 2 - 1
    weight[:, 0], weight[:, 128] = 1.01, 1.99
    assert_kernels_match(format, (weight * (2**bits - 1) * 2.0 ** (power - 1)).to(dtype), device)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_version_1_keeps_a_zero_point_of_0(bits, device):
    formats = [
        make_format("gptq", {"bits": bits, "symmetric": False, "version": v}) for v in (1, 2)
    ]
    weight = example(formats[0], (40, 128))
    weight[::3] = weight[::3].abs()
    old, new = (wp.encode(weight, "gptq", **format.options) for format in formats)
    assert new.tensors["qzeros"][0, 0] % (1 << bits) == 0
    assert_same(decode(old.to(device), "triton"), wp.decode(new))
    assert_kernels_match(formats[0], weight, device)


def test_desc_act_in_the_matmul(device):
    format = make_format("gptq", {"group_size": 32, "symmetric": False})
    tensors = wp.encode(example(format, (32, 256)), "gptq", **format.options).tensors
    tensors["g_idx"] = tensors["g_idx"][torch.randperm(256, generator=torch.manual_seed(0))]
    packed = wp.from_tensors(
        "gptq", tensors, shape=(32, 256), dtype=torch.bfloat16, **format.options
    )
    ready, x = wp.prepare(packed.to(device), backend="triton"), example(format, (5, 256), seed=1)
    y = wp.linear(x.to(device), ready, backend="triton")
    assert_near(y, x.double() @ wp.decode(packed).double().T)
    assert_same(ready.to_packed().tensors, tensors)
