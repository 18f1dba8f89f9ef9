"""The primitives over whole code spaces: the PTX when compiled, the fallbacks when interpreted."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support import assert_same, label
from weightpress.bits import round_into
from weightpress.kernels.common import numerics
from weightpress.kernels.common.launch import launch

HALVES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _map(out_ptr, a_ptr, b_ptr, FUNCTION: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if b_ptr is not None:
        y = FUNCTION(tl.load(a_ptr + i), tl.load(b_ptr + i), DTYPE)
    elif DTYPE is not None:
        y = FUNCTION(tl.load(a_ptr + i), DTYPE)
    else:
        y = FUNCTION(tl.load(a_ptr + i))
    tl.store(out_ptr + i, y)


def apply(function, device, result, a, b=None, dtype=None):
    out = torch.empty(len(a), dtype=result, device=device)
    block = min(len(a), 4096)
    arguments = (out, a.to(device), b if b is None else b.to(device), function, dtype, block)
    launch(_map, len(a) // block, arguments, num_warps=8)
    return out.cpu()


def every(dtype):
    """Each bit pattern, with zeros for the NaNs."""
    values = torch.arange(-32768, 32768).to(torch.int16).view(dtype)
    return values.masked_fill(values.isnan(), 0)


@pytest.mark.parametrize("dtype", HALVES, ids=label)
def test_widen(dtype, device):
    assert_same(apply(numerics.widen, device, torch.float32, every(dtype)), every(dtype).float())


@pytest.mark.parametrize("dtype", HALVES, ids=label)
def test_rounding_at_and_beside_every_tie(dtype, device):
    values = every(dtype).double()
    ties = ((values + values.roll(1)) / 2).nan_to_num(0).float().view(torch.int32)
    x = torch.cat([ties - 1, ties, ties + 1, every(dtype).float().view(torch.int32)])
    x = x.view(torch.float32)
    expected = round_into(torch.empty_like(x, dtype=dtype), x)
    assert_same(apply(numerics.narrow, device, dtype, x, dtype=HALVES[dtype]), expected)
    x = x.nan_to_num(0)
    rounded = apply(numerics.round_to, device, torch.float32, x, dtype=HALVES[dtype])
    assert_same(rounded, x.to(dtype).float())


@pytest.mark.parametrize("dtype", HALVES, ids=label)
def test_division_of_every_pair_of_significands(dtype, device):
    significands = 1 + torch.arange(0, 1, torch.finfo(dtype).eps)
    w, s = torch.cartesian_prod(significands, significands).T.contiguous()
    quotient = apply(numerics.divide, device, torch.float32, w, s, HALVES[dtype])
    assert_same(quotient, (w / s).to(dtype).float())


@pytest.mark.parametrize("dtype", HALVES, ids=label)
def test_division_across_the_range(dtype, device):
    info = torch.finfo(dtype)
    least = info.smallest_normal * info.eps
    for scale in (least, 3 * least, 1.5 * info.smallest_normal, 6, 14, info.max / 7.5):
        w, s = every(dtype).float(), torch.full((65536,), scale, dtype=dtype).float()
        w = w.masked_fill(~(w / s).abs().lt(1024), 0)  # a scale follows its largest weight
        quotient = apply(numerics.divide, device, torch.float32, w, s, HALVES[dtype])
        expected = (w / s).to(dtype).float()
        normal = expected.abs() > torch.finfo(torch.float32).smallest_normal
        assert_same(quotient[normal], expected[normal])
        assert torch.equal(quotient == 0, expected == 0)


@pytest.mark.parametrize("error", [-2, -1, 0, 1, 2])
def test_division_allows_for_any_hardware_reciprocal(error):
    """The two formulas again in torch, with a reciprocal up to twice as far off as PTX permits."""
    for dtype in HALVES:
        significands = 1 + torch.arange(0, 1, torch.finfo(dtype).eps)
        w, s = torch.cartesian_prod(significands, significands).T
        r = ((1 / s).view(torch.int32) + error).view(torch.float32)
        q = w * r
        if dtype == torch.float16:
            remainder = (w.double() - q.double() * s).float()
            q = (q.double() + remainder.double() * r).float()
        assert_same(q.to(dtype), (w / s).to(dtype))


def test_to_e4m3(device):
    x = every(torch.float16).float()
    beside = [(x.view(torch.int32) + step).view(torch.float32).nan_to_num(0) for step in (-1, 1)]
    x = torch.cat([x, every(torch.bfloat16).float(), *beside])
    expected = x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert_same(apply(numerics.to_e4m3, device, torch.uint8, x), expected)


def test_from_e4m3(device):
    codes = torch.arange(256).to(torch.uint8).repeat(16)
    values = apply(numerics.from_e4m3, device, torch.float32, codes)
    expected = codes.view(torch.float8_e4m3fn).float()
    assert_same(*(round_into(torch.empty_like(x), x) for x in (values, expected)))


def test_popcount(device):
    words = torch.randint(2**32, (4096,), generator=torch.manual_seed(0))
    words[:2] = torch.tensor([0, 2**32 - 1])
    counts = apply(numerics.popcount, device, torch.int32, words.to(torch.uint32))
    assert counts.tolist() == [word.bit_count() for word in words.tolist()]
