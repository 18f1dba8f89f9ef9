"""`compat.xformers` against xformers' recorded outputs, and against dense arithmetic."""

import pytest
import torch
from safetensors.torch import load_file
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import assert_same, label
from tests.vectors import FOLDER
from weightpress import bits
from weightpress.compat.xformers import (
    AttentionMask,
    SparseCS,
    _create_random_sparsity,
    _dense_to_sparse,
    maybe_sparsify,
)
from weightpress.errors import InputError

INDICES = ["row_indices", "row_offsets", "column_indices"]
MATRIX = torch.tensor([[0.0, 5, 0, 0], [1, 0, 2, 3], [0, 4, 6, 0]])


def vectors(pattern):
    paths = sorted(FOLDER.glob(f"sputnik_csr/{pattern}.safetensors"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def indices(sparse):
    return [getattr(sparse, name) for name in INDICES]


def assert_indices(actual, vector, prefix):
    order, offsets, columns = (vector[prefix + name] for name in INDICES)
    assert_same(actual[1], offsets)
    assert_same(actual[2], columns)
    assert_same(actual[0].sort().values, order.sort().values)
    assert_same(offsets.diff()[actual[0]], offsets.diff()[order])
    if len(order) <= 16:  # beyond that the peer orders ties at will
        assert_same(actual[0], order)


def without_tail(dense):
    """What xformers keeps of [B, M, N]: a multiple of four nonzeros."""
    kept = (dense[0] != 0).flatten()
    kept &= kept.cumsum(0) <= kept.sum() // 4 * 4
    return dense.masked_fill(~kept.view(dense.shape[1:]), 0)


def random(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, generator=torch.manual_seed(seed)).to(dtype)


def pruned(B, M, N, dtype=torch.float64):
    """With an empty first row and an empty last column."""
    kept = random(M, N, seed=1) > 0
    kept[:1], kept[:, -1:] = False, False
    return random(B, M, N, dtype=dtype).masked_fill(~kept, 0)


@vectors("dense_to_sparse_*")
def test_dense_to_sparse(path):
    vector = load_file(path)
    values, *arrays = _dense_to_sparse(vector["in.dense"], torch.device("cpu"))
    assert_same(values, vector["out.values"])
    assert_indices(arrays, vector, "out.")


@vectors("sparsecs_*")
def test_keeps_the_nonzeros_that_xformers_drops(path):
    vector = load_file(path)
    dense = vector["in.dense"]
    sparse, batch = SparseCS(dense), dense.reshape(-1, *dense.shape[-2:])
    assert_same(sparse.values, batch[:, batch[0] != 0])
    assert_same(sparse.to_dense(), batch.masked_fill(batch == 0, 0))
    assert_same(without_tail(sparse.to_dense()), vector["out.to_dense"])
    assert (sparse.shape, sparse.ndim, sparse.is_sparse) == (dense.shape[-2:], 3, True)
    assert (sparse.dtype, sparse.device) == (dense.dtype, dense.device)


@vectors("sparsecs_*")
def test_arrays_transpose_and_logical_and(path):
    vector = load_file(path)
    sparse = SparseCS(vector["out.to_dense"])
    both = sparse & vector["in.and_mask"]
    assert_same(both.to_dense(), vector["out.to_dense"].logical_and(vector["in.and_mask"]))
    for prefix, result in {
        "out.": sparse,
        "out.transpose.": sparse.transpose(),
        "out.and.": SparseCS(without_tail(both.to_dense())),
    }.items():
        assert_same(result.values, vector[prefix + "values"], prefix)
        assert_indices(indices(result), vector, prefix)
    assert_indices(sparse._transp_info, vector, "out.transpose.")
    assert_same(sparse._transp_info[3], vector["out.transpose.perm"])
    assert_same(sparse.transpose().transpose().to_dense(), vector["out.to_dense"])
    assert_same(both.row_indices, SparseCS(both.to_dense()).row_indices)


@vectors("sparsecs_float32_[13]*")
def test_recorded_arithmetic(path):
    vector = load_file(path)
    sparse = SparseCS(vector["out.to_dense"])
    assert_close(sparse.spmm(vector["in.spmm_b"]), vector["out.spmm"])
    product = sparse.matmul_with_mask(vector["in.mm_a"], vector["in.mm_b"])
    assert_close(product.values, vector["out.matmul_with_mask.values"])
    assert_close(sparse.softmax().values, vector["out.softmax.values"])
    assert_same((sparse * 2.5).values, vector["out.mul_2p5.values"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=label)
def test_arithmetic_rounds_once(dtype, monkeypatch):
    monkeypatch.setitem(bits.TILE, "cpu", 1000)
    dense = pruned(2, 9, 300, dtype)
    sparse, kept = SparseCS(dense), dense[0] != 0
    a, b = random(5, 9, 40, dtype=dtype), random(5, 40, 300, dtype=dtype, seed=2)
    close = {"rtol": max(torch.finfo(dtype).eps, 1e-5), "atol": 2e-5}
    for actual, exact in [
        (sparse.spmm(b[:2].mT), dense.double() @ b[:2].mT.double()),
        (sparse.matmul_with_mask(a, b).to_dense(), (a.double() @ b.double()) * kept),
        (
            (sparse * 1024).softmax().to_dense(),
            (dense.double() * 1024).masked_fill(~kept, -torch.inf).softmax(2).nan_to_num(),
        ),
    ]:
        assert actual.dtype == dtype
        assert_close(actual.double(), exact, **close)


OPERATIONS = {
    "spmm": lambda s, a, b: s.spmm(b.mT).mul_(2),
    "matmul_with_mask": lambda s, a, b: s.matmul_with_mask(a, b).values,
    "softmax": lambda s, a, b: s.softmax().values,
    "to_dense": lambda s, a, b: (s * 3 + s).transpose().to_dense(),
    "attention": lambda s, a, b: (s.matmul_with_mask(a, b) + s).softmax().spmm(b.mT),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradients(name):
    sparse = SparseCS(pruned(2, 4, 6))

    def function(values, a, b):
        wrapped = SparseCS.wrap(sparse.shape, values, *indices(sparse), sparse._transp_info)
        return OPERATIONS[name](wrapped, a, b)

    inputs = [x.requires_grad_() for x in (sparse.values, random(2, 4, 3), random(2, 3, 6))]
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def test_gradients_reach_the_dense_matrix_and_the_values():
    dense, b = pruned(2, 4, 6).requires_grad_(), random(2, 6, 3)
    SparseCS(dense).spmm(b).sum().backward()
    assert_close(dense.grad, b.sum(2)[:, None] * (dense != 0))

    sparse = SparseCS(dense.detach())
    with torch.inference_mode():  # what this caches must still serve autograd
        sparse.transpose()
    sparse.values.requires_grad_()
    sparse.transpose().transpose().spmm(b).sum().backward()
    assert_close(sparse.values.grad, dense.grad[:, dense[0] != 0])


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.nbytes = max([self.nbytes, *(x.untyped_storage().nbytes() for x in tensors)])
        return result


def test_nothing_is_as_large_as_the_matrix(monkeypatch):
    monkeypatch.setitem(bits.TILE, "cpu", 1 << 14)
    mask = SparseCS(random(1024, 1024) > 2)
    q = random(1, 1024, 32, dtype=torch.float32).requires_grad_()
    with Largest() as largest:
        (mask & (q[0, :, 0] > 0)).matmul_with_mask(q, q.mT).softmax().spmm(q).sum().backward()
    assert q.nbytes <= largest.nbytes < 1024 * 1024 // 2
    assert q.grad.any()


@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 3, 0), (1, 0, 0), (2, 3, 4)], ids=label)
def test_no_nonzeros(shape):
    (B, M, N), dense = shape, torch.zeros(shape)
    sparse, a, b = SparseCS(dense), torch.ones(B, M, 2), torch.ones(B, 2, N, requires_grad=True)
    assert_same(sparse.transpose().to_dense(), dense.mT)
    assert_same((sparse & dense).to_dense(), dense.bool())
    out = OPERATIONS["attention"](sparse, a, b)
    out.sum().backward()
    assert_same(out.detach(), torch.zeros(B, M, 2))
    assert_same(b.grad, torch.zeros(B, 2, N))


def test_scaling_adding_and_moving():
    sparse = SparseCS(MATRIX)
    assert (sparse * 0).column_indices is sparse.column_indices
    assert ((sparse * 0) & MATRIX).values.shape == (1, 0)
    assert_same((sparse + SparseCS(MATRIX.expand(2, 3, 4))).to_dense(), 2 * MATRIX.expand(2, 3, 4))
    assert_same((sparse & torch.ones(2, 1, 4)).to_dense(), MATRIX.bool().expand(2, 3, 4))
    for moved in (sparse.to("meta"), SparseCS(MATRIX, torch.device("meta"))):
        assert all(array.is_meta for array in (moved.values, *indices(moved)))
    with pytest.raises(NotImplementedError, match="same positions"):
        sparse + SparseCS(MATRIX.flip(1))
    with pytest.raises(AttributeError):
        sparse.values = MATRIX


def test_maybe_sparsify():
    mask = torch.arange(100).view(10, 10) < 30
    assert_same(maybe_sparsify(mask).to_dense(), mask[None])
    mask[9, 9] = True
    additive = maybe_sparsify(mask)
    assert isinstance(additive, AttentionMask)
    assert (additive.is_sparse, additive.ndim, additive.shape) == (False, 3, (1, 10, 10))
    assert_same(additive.values, mask[None].float().log())
    assert_same(additive.to(dtype=torch.float16).to_bool(), mask[None])


@pytest.mark.parametrize("divisible_by", [1, 4, 5])
def test_create_random_sparsity(divisible_by):
    dense = random(3, 11, 13)
    places = (torch.rand(11 * 13, generator=torch.manual_seed(6)) > 0.7).nonzero()[:, 0]
    assert divisible_by == 1 or len(places) % divisible_by
    places = places[: len(places) // divisible_by * divisible_by]
    expected = torch.zeros(3, 11 * 13, dtype=dense.dtype)
    expected[:, places] = dense.flatten(1)[:, places]
    torch.manual_seed(6)
    assert_same(_create_random_sparsity(dense, 0.7, divisible_by), expected.view_as(dense))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: SparseCS(MATRIX[0]), r"2-D or 3-D tensor, got float32 \[4\]"),
        (lambda s: SparseCS([[1]]), "must be a torch.Tensor, got list"),
        (lambda s: SparseCS(torch.ones(0, 3, 4)), "at least one matrix"),
        (lambda s: SparseCS(torch.stack([MATRIX, MATRIX, MATRIX.flip(1)])), "matrix 2 has"),
        (lambda s: SparseCS(torch.tensor([[[1], [0]], [[0], [1]]])), "matrix 1 has"),
        (lambda s: s & torch.stack([MATRIX, 0 * MATRIX]), "one sparsity pattern"),
        (lambda s: s & s, "got SparseCS"),
        (lambda s: s & MATRIX.T, r"broadcasts to \[1, 3, 4\], got float32 \[4, 3\]"),
        (lambda s: s * MATRIX, "only by a number"),
        (lambda s: s + MATRIX, "only to a SparseCS"),
        (lambda s: s.to(torch.float16), "needs a device"),
        (lambda s: s.spmm(torch.ones(2, 4, 5)), r"\[1, 4, P\], got float32 \[2, 4, 5\]"),
        (lambda s: s.spmm(torch.ones(1, 4, 5).half()), "got float32 and float16"),
        (lambda s: s.to("meta").spmm(torch.ones(1, 4, 5)), "must be on meta, got cpu"),
        (lambda s: s.matmul_with_mask(MATRIX[None], MATRIX[None]), r"\[B, 3, D\] and \[B, D, 4\]"),
        (lambda s: (s & MATRIX).softmax(), "got bool"),
        (lambda s: SparseCS.wrap((3, 3), s.values, *indices(s), None), r"lie in 0\.\.2"),
        (lambda s: SparseCS.wrap((3, 4), s.values[0], *indices(s), None), "2-D tensor"),
        (lambda s: _dense_to_sparse(MATRIX[None], "cpu"), "2-D tensor"),
        (lambda s: _create_random_sparsity(MATRIX, 0.5), "3-D tensor"),
        (lambda s: _create_random_sparsity(MATRIX[None], 0.5, 0), "positive integer, got 0"),
        (lambda s: maybe_sparsify(MATRIX), "must be bool"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call(SparseCS(MATRIX))
