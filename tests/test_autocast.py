"""Autocast changes the dtype that `linear` computes in, and nothing about a stored weight."""

import pytest
import torch

import weightpress as wp
from tests.support import DEFAULTS, assert_same, example, label


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_weights_of_the_other_16_bit_dtype(format):
    weight = example(format, (32, 128), torch.float16)
    other = torch.bfloat16 if weight.dtype == torch.float16 else torch.float16
    x = torch.ones(2, weight.shape[1], dtype=other)

    def work():
        packed = wp.encode(weight, format.name)
        ready = wp.prepare(packed)
        layer = wp.Linear(wp.cat([ready.narrow(0, 0, 16), ready.narrow(0, 16, 16)]))
        layer.load_state_dict(state := layer.state_dict())
        results = {"decoded": wp.decode(packed), "y": layer(x), "cat": wp.cat([ready] * 2, 1)}
        results["cat"] = wp.linear(x.repeat(1, 2), results["cat"])
        if format.name != "rowwise":
            results["experts"] = wp.grouped_linear(x, wp.stack([ready] * 2), torch.tensor([1, 2]))
        return packed.tensors | state | results

    expected = work()
    with torch.autocast("cpu", other):
        assert_same(work(), expected)
