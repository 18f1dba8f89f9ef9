"""`lossless`: every bit pattern, and outliers in the codec, the matmul and the embedding."""

import pytest
import torch

import weightpress as wp
from tests.support import assert_kernels_match, assert_near, assert_same, decode, encode, example
from weightpress.formats.lossless import Lossless

FORMAT = Lossless()
PATTERNS = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)


def shuffled(values):
    return values[torch.randperm(len(values), generator=torch.manual_seed(0))]


def spotted(shape, share=0.01):
    """A weight in which `share` of the elements lie below their group's shared exponent range."""
    weight = example(FORMAT, shape)
    tiny = torch.rand(shape, generator=torch.manual_seed(1)) < share
    return torch.where(tiny, weight * 2.0**-40, weight)


def among_large_ones():
    """Each pattern as an outlier, unless it is large itself."""
    weight = torch.full((1 << 16, 24), 2.0**127, dtype=torch.bfloat16)
    weight[:, 5] = PATTERNS
    return weight.view(-1, 4096)


@pytest.mark.parametrize(
    ("weight", "raw"), [(PATTERNS.view(64, 1024), False), (shuffled(PATTERNS).view(64, 1024), True)]
)
def test_every_bit_pattern(weight, raw, device):
    packed = encode(FORMAT, weight, "torch")
    assert (packed.tensors["low"].numel() == 0) == raw
    assert_same(decode(packed, "torch"), weight)
    assert_kernels_match(FORMAT, weight, device)
    assert_same(wp.decode(wp.prepare(packed).to_packed()), weight)


def test_every_bit_pattern_as_an_outlier():
    packed = wp.encode(weight := among_large_ones(), "lossless")
    assert len(packed.tensors["values"]) == 120 * 512
    assert_same(wp.decode(packed), weight)


@pytest.mark.parametrize("shape", [(1, 1), (300, 1), (3, 2), (7, 129), (64, 256)])
@pytest.mark.parametrize("share", [0, 0.04, 0.06, 0.5])
def test_nothing_grows(shape, share):
    assert wp.encode(weight := spotted(shape, share), "lossless").nbytes <= weight.nbytes


def test_the_bytes_that_the_manual_gives():
    weight = torch.zeros(1, 64, dtype=torch.bfloat16) + 1
    weight[0, :3] = torch.tensor([1.5, -0.125, 2.0**-20])
    tensors = wp.encode(weight, "lossless").tensors
    assert tensors["bases"].tolist() == [[0x38]]
    assert tensors["low"][0, :4].tolist() == [0xC0, 0, 0, 0x80]
    assert tensors["high"][0, :2].tolist() == [0xE7, 0x70]
    assert (tensors["positions"].tolist(), tensors["values"].tolist()) == ([2], [2.0**-20])


def test_outliers_reach_the_matmul_and_survive_narrowing(device):
    weight = spotted((144, 320))
    ready = wp.prepare(wp.encode(weight, "lossless").to(device), backend="triton")
    assert len(ready.to_packed().tensors["positions"]) > 300
    rows = torch.eye(320, dtype=torch.bfloat16, device=device)
    for x in (rows[130:146], rows[:130]):
        assert_same(
            wp.linear(x, ready, backend="triton"), (x.cpu().float() @ weight.float().T).bfloat16()
        )
    part = ready.narrow(0, 7, 130).narrow(1, 50, 203)
    assert_same(wp.decode(part.to_packed()), weight[7:137, 50:253])
    x = example(FORMAT, (3, 203), seed=2)
    y = wp.linear(x.to(device), part, backend="triton")
    assert_near(y, x.double() @ weight[7:137, 50:253].double().T)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("share", [0.01, 0.5])
def test_embedding(backend, share, device):
    weight, ids = spotted((150, 600), share), torch.tensor([[149, 0, 17], [128, 17, 127]])
    table = wp.Embedding(wp.encode(weight, "lossless").to(device), backend=backend)
    assert_same(table(ids.to(device)), weight[ids])
    table.load_state_dict(wp.Embedding(wp.encode(-weight, "lossless")).state_dict())
    assert_same(table(ids.to(device)), -weight[ids])
    with pytest.raises(wp.WeightpressError, match=r"0\.\.149"):
        table(ids.to(device) + 1)
