"""`rowwise_prune`, against recorded vectors and torch's errors."""

import pytest
import torch

import weightpress as wp
from tests.prune.cases import load, vectors
from tests.support import assert_same
from weightpress.prune import rowwise_prune

KEEP = torch.tensor([True, False, True])


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("path", vectors("rowwise_prune"), ids=lambda path: path.stem)
def test_vectors(path, backend, device):
    tensors, settings = load(path)
    dtype = getattr(torch, settings["compressed_indices_dtype"].removeprefix("torch."))
    weight, mask = tensors["in.weight"].to(device), tensors["in.mask"].to(device)
    pruned, mapping = rowwise_prune(weight, mask, dtype, backend=backend)
    assert_same(pruned, tensors["out.weight"])
    assert_same(mapping, tensors["out.mapping"])


def test_strides_and_torchs_keyword():
    weight = torch.arange(6.0).view(2, 3).T
    pruned, mapping = rowwise_prune(weight, KEEP, compressed_indices_dtype=torch.int64)
    assert pruned.tolist() == [[0, 3], [2, 5]]
    assert_same(mapping, torch.tensor([0, -1, 1]))


@pytest.mark.parametrize(
    ("weight", "mask", "dtype", "kind", "message"),
    [
        (torch.ones(3), KEEP, torch.int32, RuntimeError, "2-D"),
        (torch.ones(4, 2), KEEP, torch.int32, RuntimeError, "each of 4 rows, got 3"),
        (torch.ones(3, 2), KEEP.int(), torch.int32, RuntimeError, "bool tensor"),
        (torch.ones(3, 2), KEEP, torch.int16, RuntimeError, "index_dtype"),
        (torch.ones(3, 2).bool(), KEEP, torch.int32, NotImplementedError, "got bool"),
    ],
)
def test_errors_are_of_torchs_types(weight, mask, dtype, kind, message):
    with pytest.raises(kind, match=message) as caught:
        rowwise_prune(weight, mask, dtype)
    assert isinstance(caught.value, wp.WeightpressError)


@pytest.mark.parametrize("module", [wp.Embedding, wp.EmbeddingBag])
def test_a_table_refuses_an_unknown_backend_when_it_is_made(module):
    with pytest.raises(wp.WeightpressError, match="backend must be"):
        module(wp.encode(torch.ones(3, 4), "rowwise"), backend="cuda")
