"""The empty `weight` of a packed layer tells its dtype and device, and never makes up a value."""

import copy
import pickle

import pytest
import torch

import weightpress as wp


@pytest.fixture
def layer():
    return wp.pack_model(torch.nn.Sequential(torch.nn.Linear(128, 16)), "int8")[0]


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.norm(),
        lambda w: w.data.half().abs().mean(),
        lambda w: w.detach().max(),
        lambda w: torch.sum(input=w * w),
        lambda w: torch.cat([w, torch.ones(2)]),
        lambda w: torch.nn.functional.linear(torch.ones(2, 128), w),
        lambda w: w[0],
        lambda w: torch.cat([w.data, w.data]),
    ],
)
def test_reading_values_raises(read, layer):
    for each in (layer, copy.deepcopy(layer).double(), pickle.loads(pickle.dumps(layer))):
        with pytest.raises(wp.WeightpressError, match="packed layer's `weight`"):
            read(each.weight)


def test_it_serves_as_a_template(layer):
    weight, x = layer.half().weight, torch.ones(3)
    assert (weight.dtype, weight.device.type, weight.numel()) == (torch.float16, "cpu", 0)
    for made in (x.to(weight), x.type_as(weight), weight.new_ones(3)):
        assert (type(made), made.dtype, made.sum()) == (torch.Tensor, torch.float16, 3)
    assert type(layer.state_dict()["weight"]) is torch.Tensor
    layer.load_state_dict(layer.state_dict())
    assert pickle.loads(pickle.dumps(copy.deepcopy(weight))).dtype == torch.float16
