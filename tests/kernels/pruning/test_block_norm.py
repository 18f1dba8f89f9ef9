"""The kernels of block-norm pruning against the reference on the CPU."""

import pytest
import torch

from tests.prune.cases import DTYPES, hard
from tests.support import assert_same, label, moved, sample
from weightpress.autotune.search import JunkAllocations
from weightpress.kernels.common import launch
from weightpress.kernels.pruning import block_norm
from weightpress.prune._masks import block_norm_mask
from weightpress.prune._reference import block_mask

SETTINGS = [
    (0.5, (1, 1), 1, "L1"),
    (0.4, (1, 1), 1, "L2"),
    (0.98, (1, 1), 1, "L1"),
    (1.0, (1, 4), 2, "L2"),
    (0.6, (1, 4), 4, "L1"),
    (0.95, (2, 3), 4, "L1"),
    (0.3, (5, 1), 1, "L2"),
    (0.7, (8, 8), 40, "L1"),
]


def check(data, settings, device):
    with JunkAllocations():
        mask = block_norm_mask(moved(data, device), *settings, "triton")
    assert_same(mask, block_norm_mask(data, *settings, "torch"))


@pytest.mark.parametrize(("dtype", "settings"), sample(DTYPES, SETTINGS, 3))
def test_matches_the_reference(dtype, settings, device):
    check(hard((43, 61), dtype), settings, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_scores_are_summed_in_order(dtype, device):
    # Every block holds the same elements, so only the rounding of the sums tells them apart.
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(12, generator=generator, dtype=torch.float64).to(dtype)
    data = values[torch.rand(200, 12, generator=generator).argsort()]
    check(data, (0.5, (1, 12), 12, "L2"), device)


@pytest.mark.parametrize("pruned", [1, 1024, 1025, 8500, 9000])
def test_ties_across_programs(pruned, device):
    data = torch.zeros(9000, dtype=torch.bfloat16, device=device)
    mask = block_norm_mask(data, pruned / 9000, (1, 1), 1, "L1", "triton")
    assert mask.tolist() == [0] * pruned + [1] * (9000 - pruned)


@pytest.mark.parametrize("zeros", [700, 1200, 1295, 1296])
def test_a_block_larger_than_a_program(zeros, device):
    data = hard((36, 40), torch.float16).round()
    check(data, (1.0, (36, 36), zeros, "L1"), device)


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[5]], ids=label)
def test_strides(settings, device):
    data = hard((30, 37), torch.bfloat16)
    for view in (data.T, data[1::2, 3::3], data[:, 4], data[1].expand(5, 37), data[:1, :1]):
        check(view, settings, device)


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[5]], ids=label)
def test_wide_indices(settings, device, monkeypatch):
    monkeypatch.setattr(launch, "INT32_SAFE", 0)
    check(hard((30, 37), torch.bfloat16).T, settings, device)


def test_every_configuration(device, full):
    data = hard((43, 131), torch.bfloat16).to(device)
    task = ((1, 2), 1500, 1, False)
    job, expected = block_norm.masker(data, *task), block_mask(data.cpu(), *task)
    for config in job.candidates() if full else job.candidates()[1::3]:
        with JunkAllocations():
            assert_same(job.run(config), expected, str(config))
