"""`sparse24` on both backends: the peer's vectors, ties, and input that is not 2:4."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

import weightpress as wp
from tests import vectors
from tests.support import assert_kernels_match, assert_same, decode, encode, label
from weightpress.bits import INTEGERS
from weightpress.formats.sparse24 import _RANKINGS, Sparse24

PRUNE = Sparse24(prune=True)
PATHS = sorted((vectors.FOLDER / "sparse_24_bitmask").glob("*.safetensors"))
backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@backends
@pytest.mark.parametrize("path", PATHS, ids=vectors.name)
def test_vectors(path, backend, device):
    content = load_file(path, device.type)
    dense, peer = content["in.dense"], content["out.decompressed"]
    if "straddle" in path.stem:
        with pytest.raises(wp.WeightpressError, match="K % 4 == 0"):
            encode(PRUNE, dense, backend)
        return
    stored = {name: content[f"out.{name}"] for name in ("shape", "compressed", "bitmask")}
    packed = wp.from_tensors("sparse24", stored, shape=dense.shape, dtype=dense.dtype)
    assert_same(decode(packed, backend), peer)

    ours = encode(Sparse24(prune="pruned" not in path.stem), dense, backend)
    if dense.element_size() > 1 or "pruned" in path.stem:
        assert_same(ours.tensors, stored)
        return
    # The peer misranks -128 and negative fp8. Elsewhere it keeps what we keep.
    groups, mine, theirs = (t.view(torch.int8).view(-1, 4) for t in (dense, wp.decode(ours), peer))
    misranked = (groups == -128 if dense.dtype == torch.int8 else groups < 0).any(1)
    assert_same(mine[~misranked], theirs[~misranked])
    size = [t.cpu().float().abs().nan_to_num(999).view(-1, 4) for t in (dense, wp.decode(ours))]
    assert_same(size[0].topk(2).values, size[1].topk(2).values)


@pytest.mark.parametrize("dtype", list(_RANKINGS), ids=label)
def test_every_order_of_awkward_bits(dtype, device):
    info = torch.iinfo(INTEGERS[dtype.itemsize])
    bits = [0, 1, -1, info.max // 2, info.max - 1, info.max, info.min]
    groups = torch.tensor(list(itertools.product(bits, repeat=4)), dtype=INTEGERS[dtype.itemsize])
    assert_kernels_match(PRUNE, groups.view(49, -1).view(dtype), device)


@backends
def test_the_code_minus_128_survives(backend, device):
    weight = torch.tensor([[-128, 0, 0, 5]], dtype=torch.int8, device=device)
    assert_same(decode(encode(Sparse24(), weight, backend), backend), weight)


@backends
@pytest.mark.parametrize("format", ["sparse24", "sparse24+int8", "sparse24+fp8"])
def test_a_third_nonzero_is_refused(format, backend, device):
    weight = torch.zeros(9, 44, device=device)
    weight[7, 41:] = 1
    with pytest.raises(wp.WeightpressError, match="row 7 has 3 nonzeros in columns 40 to 43"):
        wp.encode(weight, format, backend=backend)


@pytest.mark.parametrize(("column", "flip"), [(0, 0x01), (1, 0x30)])
def test_the_mask_must_mark_two_of_four(column, flip):
    tensors = wp.encode(torch.zeros(3, 12), "sparse24").tensors
    tensors["bitmask"][2, column] ^= flip
    with pytest.raises(wp.WeightpressError, match="two of every four"):
        wp.from_tensors("sparse24", tensors, shape=(3, 12), dtype=torch.float32)
