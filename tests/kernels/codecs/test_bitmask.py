"""What only `bitmask` has: any dtype, any rank, any density, and a scan."""

import pytest
import torch

import weightpress as wp
from tests.support import assert_kernels_match, assert_same, decode, encode, example, label
from weightpress.formats.bitmask import Bitmask
from weightpress.kernels.common.scan import exclusive_sum

BITMASK = Bitmask()
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.uint32,
    torch.int64,
    torch.float8_e4m3fn,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
    torch.float64,
    torch.complex64,
    torch.complex128,
]


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_dtypes(dtype, device):
    # Bytes of 0 and 0x80 make zeros, negative zeros, and numbers with a single bit set.
    pool = torch.tensor([0, 1] if dtype == torch.bool else [0] * dtype.itemsize**2 + [0x80, 0xFF])
    picks = torch.randint(len(pool), (7, 96 * dtype.itemsize), generator=torch.manual_seed(0))
    weight = pool[picks].to(torch.uint8).view(dtype)
    assert_kernels_match(BITMASK, weight, device)

    packed = encode(BITMASK, weight, "torch")
    wide = weight.to(torch.complex128 if dtype.is_complex else torch.float64)
    kept = weight.view(torch.uint8) != 0 if dtype == torch.float8_e8m0fnu else wide != 0
    elements = weight.view(torch.uint8).view(7, 96, -1)
    assert torch.equal(packed.tensors["compressed"].view(torch.uint8), elements[kept].flatten())
    assert_same(wp.decode(packed), (elements * kept[..., None]).view(7, -1).view(dtype))


@pytest.mark.parametrize(
    "shape",
    [(5000,), pytest.param((70001,), marks=pytest.mark.full), (3, 4, 40), (2, 1, 3, 5, 11)],
    ids=label,
)
def test_ranks(shape, device):
    weight = example(BITMASK, shape)
    assert_kernels_match(BITMASK, weight, device)
    assert torch.equal(wp.decode(wp.encode(weight, "bitmask")), weight)


def test_leading_axes_that_do_not_merge(device):
    weight = example(BITMASK, (4, 6, 5, 24)).permute(2, 0, 3, 1)[:, 1:, ::2]
    assert_kernels_match(BITMASK, weight, device)
    packed = encode(BITMASK, weight, "torch")
    assert_same(packed.tensors, encode(BITMASK, weight.contiguous(), "torch").tensors)
    for backend in ("torch", "triton"):
        out = torch.ones(6, 12, 3, 5, dtype=weight.dtype, device=device).permute(3, 2, 1, 0)
        assert_same(decode(packed.to(device), backend, out=out), weight)


@pytest.mark.parametrize("K", [8, 16, 24, 40, 4104])
@pytest.mark.parametrize("density", [0, 0.02, 1])
def test_densities_and_rows_that_straddle_words(density, K, device):
    kept = torch.rand((13000 // K, K), generator=torch.manual_seed(0)) < density
    weight = (torch.arange(kept.numel()).view_as(kept) + 1).to(torch.int16) * kept
    assert_kernels_match(BITMASK, weight, device)


@pytest.mark.parametrize("length", [1, 4095, 4096, 9000])
def test_scan_passes_32_bits(length, device):
    counts = torch.randint(2**18, 2**19, (length,), generator=torch.manual_seed(0))
    expected = torch.cat([torch.zeros(1, dtype=torch.int64), counts.cumsum(0)])
    assert_same(exclusive_sum(counts.int().to(device)), expected)
