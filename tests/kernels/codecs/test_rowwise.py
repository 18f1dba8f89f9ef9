"""`rowwise`, and the embeddings over it."""

import copy
import functools

import pytest
import torch

import weightpress as wp
from tests.support import FLOATS, assert_kernels_match, assert_same, label
from weightpress import bits
from weightpress.autotune.search import JunkAllocations
from weightpress.formats import rowwise
from weightpress.formats.rowwise import DTYPES, Rowwise

backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def table(dtype=torch.float32, K=37):
    generator = torch.Generator().manual_seed(0)
    weight = (torch.randn(20, K, generator=generator) * 50).to(dtype)
    packed = wp.encode(weight, "rowwise", mask=torch.arange(20) % 3 != 1)
    return packed, wp.decode(packed)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_rows_whose_only_nonzero_comes_late(dtype, device):
    weight = torch.zeros(6, 5000, dtype=dtype)
    weight[1, 0] = weight[2, 128] = weight[4, 4999] = 1
    assert wp.encode(weight, "rowwise").tensors["mapping"].tolist() == [-1, 0, 1, -1, 2, -1]
    assert_kernels_match(Rowwise(), weight, device)


@pytest.mark.parametrize("keep", [0.0, 0.5, 1.0])
def test_many_rows_under_a_strided_mask(keep, device):
    mask = (torch.rand(9001, 2, generator=torch.manual_seed(0)) < keep)[:, 0]
    assert_kernels_match(Rowwise(mask=mask), torch.arange(9001.0)[:, None], device)


@pytest.mark.parametrize("mapping", [[0, 2, -1], [1, 0, -1], [0, 1, -2], [0, 0, 1]])
def test_a_wrong_mapping_is_refused(mapping):
    tensors = {"weight": torch.ones(2, 4), "mapping": torch.tensor(mapping, dtype=torch.int32)}
    with pytest.raises(wp.WeightpressError, match="mapping must number"):
        wp.from_tensors("rowwise", tensors, shape=(3, 4), dtype=torch.float32)


@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8], ids=label)
def test_embedding(dtype, backend, device):
    packed, dense = table(dtype)
    layer = wp.Embedding(packed, backend=backend).to(device)
    ids = torch.tensor([[0, 1, 19], [4, 4, 2]])
    for chosen in (ids, ids.T.int(), ids[0, 2], ids[:0]):
        with JunkAllocations():
            assert_same(layer(chosen.to(device)), dense[chosen])


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=label)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_bags_equal_the_reference_and_follow_torch(mode, dtype, device):
    packed, dense = table(dtype, 300)
    ids = torch.randint(20, (23,), generator=torch.manual_seed(0))
    weights = torch.linspace(-1, 1, 23).to(dtype) if mode == "weighted" else None
    mode = mode.replace("weighted", "sum")
    for last, offsets in [(False, [0, 0, 1, 14, 23]), (True, [0, 9, 9, 23])]:
        arguments = [ids, torch.tensor(offsets), weights]
        expected = wp.EmbeddingBag(packed, mode, include_last_offset=last)(*arguments)
        layer = wp.EmbeddingBag(packed, mode, include_last_offset=last, backend="triton")
        with JunkAllocations():
            actual = layer.to(device)(*(a if a is None else a.to(device) for a in arguments))
        assert_same(actual, expected)
        stock = torch.nn.EmbeddingBag.from_pretrained(
            dense.double(), mode=mode, include_last_offset=last
        )(*arguments[:2], weights if weights is None else weights.double())
        # torch sums in an order of its own.
        assert (expected - stock).norm() <= 2 * torch.finfo(dtype).eps * stock.norm()


@backends
def test_bags_of_equal_size(backend, device):
    packed, dense = table(torch.int8)
    layer = wp.EmbeddingBag(wp.encode(dense.float(), "rowwise"), backend=backend).to(device)
    ids = torch.tensor([[0, 1, 19], [4, 4, 2]])
    assert_same(layer(ids.to(device)), dense.float()[ids].sum(1))
    assert_same(layer(ids[:, :0].to(device)), torch.zeros(2, packed.shape[1]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 20]],), r"0\.\.19, got 0\.\.20"),
        (([[-1]],), r"0\.\.19"),
        (([[0.5]],), "int32 or int64"),
        (([0, 1],), "1-D with 1-D offsets"),
        (([0, 1], [1]), "rise from 0"),
        (([0, 1], [0, 3]), "at most 2"),
        (([0, 1], [0], [1.0]), r"must be float32 \[2\]"),
    ],
)
def test_bad_bags_are_refused(arguments, message):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.EmbeddingBag(table()[0])(*map(torch.tensor, arguments))


def test_a_state_dict_may_keep_other_rows_but_must_be_sound():
    packed, dense = table()
    full = wp.encode(torch.ones_like(dense), "rowwise")
    layer = wp.Embedding(full)
    state = copy.deepcopy(wp.Embedding(packed)).state_dict()
    layer.load_state_dict(state)
    assert_same(layer(torch.arange(20)), dense)
    assert_same(wp.decode(full), torch.ones_like(dense))
    with pytest.raises(wp.WeightpressError, match="mapping must number"):
        layer.load_state_dict({**state, "packed.mapping": state["packed.mapping"] + 1})


def test_casting_spares_the_mapping():
    packed, dense = table()
    assert_same(wp.Embedding(packed).type(torch.float16)(torch.arange(20)), dense.half())


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_long_bags_are_reduced_in_order_and_a_tile_at_a_time(mode, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(50, 32, generator=generator)
    ids, offsets = torch.randint(50, (1000,), generator=generator), torch.tensor([0, 700, 700])
    expected = torch.zeros(3, 32)
    for row, bag in zip(expected, table[ids].tensor_split(offsets[1:]), strict=True):
        if len(bag):
            row += functools.reduce(torch.maximum if mode == "max" else torch.add, bag)
            row /= torch.tensor(len(bag) if mode == "mean" else 1)
    calls, look_up = [], rowwise.look_up
    monkeypatch.setattr(rowwise, "look_up", lambda *args: calls.append(look_up(*args)))
    monkeypatch.setitem(bits.TILE, "cpu", 256 * 32)
    assert_same(wp.EmbeddingBag(wp.encode(table, "rowwise"), mode)(ids, offsets), expected)
    assert len(calls) == 4
