"""What only `csr` has: the peer's arrays, any dtype, full blocks, long rows, and bad indices."""

import pytest
import torch
from safetensors.torch import load_file

import weightpress as wp
from tests.support import assert_kernels_match, assert_same, decode, encode, example, label
from tests.vectors import FOLDER
from weightpress import bits, ops
from weightpress.compat.xformers import SparseCS
from weightpress.errors import InputError
from weightpress.formats import csr

CSR = csr.Csr()
BACKENDS = ["torch", "triton"]
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.int64,
    torch.float8_e4m3fn,
    torch.float8_e5m2fnuz,
    torch.float64,
    torch.complex64,
    torch.complex128,
]


def numbered(kept, dtype=torch.int16):
    """Nonzeros that differ from their neighbours, half of them negative."""
    numbers = torch.arange(kept.numel()).view_as(kept) * 2 % 30011 + 1
    return (torch.where(numbers % 4 == 1, numbers, -numbers) * kept).to(dtype)


def chosen(shape, density):
    return torch.rand(shape, generator=torch.manual_seed(0)) < density


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("sputnik_csr/*.safetensors")), ids=lambda path: path.stem
)
def test_vectors(path, backend, device):
    vector = load_file(path)
    names = ["values", "row_indices", "row_offsets", "column_indices"]
    peer = {name: vector[f"out.{name}"] for name in names}
    if "out.to_dense" in vector:  # what is left after the peer has dropped its last nonzeros
        weight, peer["values"] = vector["out.to_dense"][-1], peer["values"][-1]
    else:
        weight = vector["in.dense"]
    ours = encode(CSR, weight.to(device), backend).to("cpu").tensors
    assert_same(ours["values"].to(peer["values"].dtype), peer["values"])
    assert_same(ours["row_offsets"], peer["row_offsets"])
    assert_same(ours["column_indices"], peer["column_indices"])
    lengths = peer["row_offsets"].diff().tolist()
    assert ours["row_indices"].tolist() == sorted(range(len(weight)), key=lambda n: -lengths[n])
    if len(weight) <= 16:  # beyond that the peer orders ties at will
        assert_same(ours["row_indices"], peer["row_indices"])

    stored = {**peer, "values": ours["values"]}
    packed = wp.from_tensors("csr", stored, shape=weight.shape, dtype=weight.dtype)
    assert_same(decode(packed.to(device), backend), weight.masked_fill(weight == 0, 0))


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_dtypes(dtype, device):
    # Bytes of 0 and 0x80 make zeros, negative zeros, and numbers with a single bit set.
    pool = torch.tensor([0, 1] if dtype == torch.bool else [0] * dtype.itemsize + [0x80, 0xFF])
    picks = torch.randint(len(pool), (12, 720, dtype.itemsize), generator=torch.manual_seed(0))
    elements = pool[picks].to(torch.uint8)
    elements[:6] *= chosen((6, 720, 1), 0.15)  # these blocks are staged; the later ones overflow
    weight = elements.flatten(1).view(dtype)
    assert_kernels_match(CSR, weight, device)

    packed = encode(CSR, weight, "torch")
    kept = weight.to(torch.complex128 if dtype.is_complex else torch.float64) != 0
    assert_same(packed.tensors["values"].view(torch.uint8), elements[kept].flatten())
    assert_same(packed.tensors["column_indices"], kept.nonzero()[:, 1].int())
    assert_same(wp.decode(packed), (elements * kept[..., None]).flatten(1).view(dtype))


@pytest.mark.parametrize("K", [3, 16, 1001, 4112])
@pytest.mark.parametrize("density", [0, 0.02, 0.25, 1])
def test_densities(density, K, device):
    assert_kernels_match(CSR, numbered(chosen((9000 // max(K, 8), K), density)), device)


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_a_block_that_just_fills_its_staging_buffer(extra, device):
    kept = torch.zeros(3, 4096, dtype=torch.bool)
    kept[:, -(1024 + extra) :] = True
    assert_kernels_match(CSR, numbered(kept), device)


@pytest.mark.parametrize("K", [16, 4112])
def test_empty_rows_around_full_ones(K, device):
    kept = torch.zeros(max(20000 // K, 9), K, dtype=torch.bool)
    kept[[2, 3, -3]] = True
    kept[5, -1] = True
    assert_kernels_match(CSR, numbered(kept), device)


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32], ids=label)
def test_rows_that_several_programs_decode(dtype, device):
    kept = chosen((3, 2**16 + 48), 0.01)
    kept[0, 2**15 - 700 : 2**15 + 700] = True
    kept[1] = False
    kept[1, [2**15 - 1, 2**16]] = True  # and nothing in the span between
    kept[2, 2**15 :] = False
    assert_kernels_match(CSR, numbered(kept, dtype), device)


def test_sparse_cs_converts_with_the_kernels(device, monkeypatch):
    dense = numbered(chosen((9, 37), 0.3).expand(3, -1, -1), torch.float32)
    expected = SparseCS(dense)
    monkeypatch.setattr(ops, "resolve_backend", lambda *_: "triton")  # as for a GPU's tensors
    for reference in ("encode", "decode"):
        monkeypatch.setattr(csr.Csr, reference, lambda *_: pytest.fail("the reference ran"))
    sparse = SparseCS(dense.to(device), device)
    for name in ("values", "row_indices", "row_offsets", "column_indices"):
        assert_same(getattr(sparse, name), getattr(expected, name), name)
    assert_same(sparse.to_dense(), dense)
    assert_same(sparse.transpose().to_dense(), dense.mT)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("row_offsets", [1, 1, 4, 6], "from 0 to the number of values, 6, got 1 to 6"),
        ("row_offsets", [0, 1, 4, 7], "got 0 to 7"),
        ("row_offsets", [0, 9, 4, 6], r"must not decrease, got \[9, 4\] for row 1"),
        ("row_offsets", [0, -1, 4, 6], "must not decrease"),
        ("row_offsets", [0, 1, 6], r"row_offsets to be int32 \[4\]"),
        ("column_indices", [1, 0, 2, 4, 1, 2], r"lie in 0\.\.3, got 0 to 4"),
        ("column_indices", [-1, 0, 2, 3, 1, 2], "got -1 to 3"),
        ("column_indices", [1, 2, 0, 3, 1, 2], r"ascend strictly .* \[2, 0\] in row 1"),
        ("column_indices", [1, 0, 2, 3, 2, 2], r"\[2, 2\] in row 2"),
        ("column_indices", [1, 0, 2, 3, 1], "as many column_indices as values, got 5 and 6"),
        ("row_indices", [1, 1, 0], "row 2 is missing"),
        ("row_indices", [1, 3, 0], r"row_indices must lie in 0\.\.2"),
        ("values", [1, 2, 3, 4, 5, 6], r"values to be float32 \[6\]"),
    ],
)
def test_bad_arrays(name, content, message, monkeypatch):
    monkeypatch.setitem(bits.TILE, "cpu", 2)  # so that faults fall on the edges of tiles too
    weight = torch.tensor([[0.0, 5, 0, 0], [1, 0, 2, 3], [0, 4, 6, 0]])
    arrays = wp.encode(weight, "csr").tensors
    wp.from_tensors("csr", arrays, shape=(3, 4), dtype=torch.float32)
    arrays[name] = torch.tensor(content, dtype=torch.int32)
    with pytest.raises(InputError, match=message):
        wp.from_tensors("csr", arrays, shape=(3, 4), dtype=torch.float32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_weights(backend, device, monkeypatch):
    with pytest.raises(InputError, match=r"2-D weight, got bfloat16 \[2, 3, 4\]"):
        encode(CSR, example(CSR, (2, 3, 4)).to(device), backend)
    with pytest.raises(InputError, match="at most 2147483647 rows and columns"):
        encode(CSR, torch.ones(1, device=device).expand(1, 2**31), backend)
    monkeypatch.setattr(csr, "_INT32_MAX", 63)
    with pytest.raises(InputError, match="at most 63 nonzeros, got 64"):
        encode(CSR, torch.ones(4, 16, device=device), backend)
