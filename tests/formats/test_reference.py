"""The references against bytes worked out by hand, recorded vectors, and their own invariants."""

import pytest
import torch
from safetensors.torch import load, save
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import weightpress as wp
from tests import vectors
from tests.support import (
    FLOATS,
    VARIANTS,
    assert_same,
    awkward,
    decode,
    encode,
    example,
    label,
    sample,
)
from weightpress import bits
from weightpress.formats.stacked import Stacked
from weightpress.specs import Spec


@pytest.mark.parametrize("path", vectors.PATHS, ids=vectors.name)
def test_vectors(path):
    vectors.check(path, "torch", torch.device("cpu"))


def test_int4_by_hand():
    weight = torch.tensor([[-7.5, -2.5, -0.5, 0, 0.5, 1.5, 3.25, 7.5], [0.0] * 8])
    packed = wp.encode(weight, "int4")
    assert (packed.tensors["weight_packed"].long() & 0xFFFFFFFF).tolist() == [
        [0xFBA88860],
        [0x88888888],
    ]
    assert packed.tensors["weight_scale"].tolist() == [[1.0], [2.0**-23]]
    assert wp.decode(packed)[0].tolist() == [-8, -2, 0, 0, 0, 2, 3, 7]


def test_fp8_by_hand():
    weight = torch.tensor([[448, -0.0, -1e-5, 17, 19, 2.0**-10, 3 * 2.0**-10]])
    codes = wp.encode(weight, "fp8").tensors["weight"].view(torch.uint8)
    assert codes.tolist() == [[0x7E, 0x00, 0x80, 0x58, 0x5A, 0x00, 0x02]]


def test_bitmask_by_hand():
    weight = torch.tensor([[0, 5, 0, 0, 0, 0, 0, -0.0, 7], [1, 2, 0, 0, 0, 0, 0, 0, 0]])
    stored = {name: t.tolist() for name, t in wp.encode(weight, "bitmask").tensors.items()}
    assert stored == {
        "shape": [2, 9],
        "compressed": [5, 7, 1, 2],
        "bitmask": [[2, 1], [3, 0]],
        "row_offsets": [0, 2],
    }


@pytest.mark.parametrize("shape", [(0, 0), (0, 40), (9, 0), (1, 1), (9, 300)], ids=label)
@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_tensors_are_as_planned_and_survive_a_file(format, shape):
    weight = example(format, shape)
    packed = encode(format, weight, "torch")
    assert {name: Spec.of(t) for name, t in packed.tensors.items()} == format.measure(weight)
    assert packed.nbytes <= sum(spec.nbytes for spec in format.specs(Spec.of(weight)).values())
    again = wp.from_tensors(
        packed.format,
        load(save(packed.tensors)),
        shape=packed.shape,
        dtype=packed.dtype,
        **packed.options,
    )
    assert_same(decode(again, "torch"), decode(packed, "torch"))


@pytest.mark.parametrize(("format", "dtype"), sample(VARIANTS, FLOATS, 3))
def test_tiling_changes_no_byte(format, dtype, monkeypatch):
    weight = awkward(format, (131, 333), dtype)
    whole = encode(format, weight, "torch")
    decoded = decode(whole, "torch")
    for limit in (160, 1024):  # inside a row, and several rows
        monkeypatch.setitem(bits.TILE, "cpu", limit)
        assert_same(encode(format, weight, "torch").tensors, whole.tensors)
        assert_same(decode(whole, "torch"), decoded)


class LargestTemporary(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.sizes.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
        return result

    def apart_from(self, *kept):
        for tensor in kept:
            self.sizes.pop(tensor.untyped_storage()._cdata, None)
        return max(views[0].untyped_storage().nbytes() for views in self.sizes.values())


@pytest.mark.parametrize("shape", [(512, 1024), (2, 1 << 18)], ids=label)
@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_temporaries_are_bounded(format, shape, monkeypatch):
    monkeypatch.setitem(bits.TILE, "cpu", 1 << 14)
    weight = example(format, shape)
    with LargestTemporary() as mode:
        packed = wp.encode(weight, format.name, **format.options)
        decoded = wp.decode(packed)
    limit = weight.numel() if isinstance(format, Stacked) else weight.nbytes // 8  # dense codes
    assert mode.apart_from(weight, decoded, *packed.tensors.values()) <= limit
