"""`Embedding` over a quantized table gives the rows that `decode` gives."""

import pickle

import pytest
import torch

import weightpress as wp
from tests.support import FLOATS, VARIANTS, assert_same, awkward, encode, sample
from weightpress.nn.lookup import can_look_up, look_up

TABLES = [format for format in VARIANTS if can_look_up(format) and format.name != "lossless"]


@pytest.mark.parametrize(("format", "dtype"), sample(TABLES, FLOATS, 3))
def test_rows_are_the_decoded_ones(format, dtype, device):
    packed = encode(format, awkward(format, (40, 640), dtype), "torch")
    N = packed.shape[0]
    ids, dense = torch.tensor([[N - 1, 0, 5], [12, 5, 27]]) % N, wp.decode(packed, backend="torch")
    for backend in ("torch", "triton"):
        table = wp.Embedding(packed.to(device), backend=backend)
        assert_same(table(ids.to(device)).cpu() + 0.0, dense[ids] + 0.0, backend)
        outside = torch.tensor([-1, N, 3], dtype=torch.int32, device=device)
        assert look_up(table.packed, outside).any(1).tolist() == [
            False,
            False,
            bool(dense[3].any()),
        ]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_columns_that_the_layout_permutes(backend, device):
    weight = torch.randn(20, 100, generator=torch.manual_seed(0))
    packed, ids = wp.encode(weight, "nf4"), torch.arange(20)
    table = wp.Embedding(packed.to(device), backend=backend)
    assert table.packed._prepared._layout.permuted
    assert_same(table(ids.to(device)).cpu(), wp.decode(packed))


def test_state_dicts_name_the_format_and_pickles_open():
    weight, ids = torch.randn(20, 64, generator=torch.manual_seed(0)), torch.arange(20)
    table, other = (wp.Embedding(wp.encode(weight, name)) for name in ("int8", "mxfp4"))
    other.load_state_dict(table.state_dict())
    assert_same(other(ids), table(ids))
    assert_same(pickle.loads(pickle.dumps(table))(ids), table(ids))
    sparse = wp.encode(weight * (torch.arange(64) % 2), "sparse24+int8")
    with pytest.raises(RuntimeError, match="cannot be in the format"):
        other.packed.load_state_dict(wp.Linear(sparse).state_dict())
    with pytest.raises(wp.WeightpressError, match="not sparse"):
        wp.Embedding(sparse)
