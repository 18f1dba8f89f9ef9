"""The reference of block-norm pruning, and its checks."""

import pytest
import torch

from tests.prune.cases import DTYPES, hard, oracle
from tests.support import assert_same, label
from weightpress.bits import TILE
from weightpress.errors import InputError
from weightpress.prune._masks import block_norm_mask

BLOCKS = [((1, 1), 1), ((1, 4), 2), ((3, 2), 6), ((2, 5), 7), ((40, 3), 50), ((2, 30), 45)]


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize(("block", "zeros"), BLOCKS, ids=label)
def test_reference_follows_the_rule(block, zeros, dtype, monkeypatch):
    data = hard((20, 23), dtype)
    for level, norm, tile in [(0.3, "L1", 1 << 19), (0.55, "L2", 64), (0.97, "L1", 16)]:
        monkeypatch.setitem(TILE, "cpu", tile)
        settings = (level, block, zeros, norm)
        assert_same(block_norm_mask(data, *settings), oracle(data, *settings))


@pytest.mark.parametrize("shape", [(10,), (10, 1), (1, 10), (1, 10, 1)])
def test_a_single_axis_is_a_row_and_keeps_its_shape(shape):
    data = torch.tensor([4.0, -1, 3, 2, 9, 8, 7, 6, 1, 5]).view(shape)
    expected = torch.tensor([1, 0, 1, 0, 1, 1, 1, 1, 0, 0], dtype=torch.int8).view(shape)
    assert_same(block_norm_mask(data, 0.7, (1, 4), 2), expected)


@pytest.mark.parametrize(
    ("size", "level", "pruned"),
    [(5, 0.5, 2), (7, 0.5, 4), (5, 0, 0), (5, 7, 5), (1, 1, 1), (0, 1, 0)],
)
def test_the_count_rounds_to_even(size, level, pruned):
    mask = block_norm_mask(torch.ones(size), level, (1, 1), 1)
    assert mask.tolist() == [0] * pruned + [1] * (size - pruned)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": [1.0]}, "got list"),
        ({"data": torch.ones(4, 4, dtype=torch.int8)}, "got int8"),
        ({"data": torch.ones(2, 2, 2)}, "at most two axes"),
        ({"level": -0.25}, "at least 0, got -0.25"),
        ({"level": float("nan")}, "got nan"),
        ({"level": "0.5"}, "must be a number"),
        ({"block_shape": (0, 4)}, "two positive integers"),
        ({"block_shape": 4}, "two positive integers"),
        ({"block_shape": (1, 2, 2)}, "two positive integers"),
        ({"zeros_per_block": 5}, "4 elements, got 5"),
        ({"zeros_per_block": -1}, "got -1"),
        ({"zeros_per_block": 1.5}, "got 1.5"),
        ({"norm": "L3"}, "got 'L3'"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_bad_input(change, message):
    good = {"data": torch.ones(4, 4), "level": 0.5, "block_shape": (1, 4), "zeros_per_block": 2}
    with pytest.raises(InputError, match=message):
        block_norm_mask(**good | change)
