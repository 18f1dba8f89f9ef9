"""Pickles that an earlier version wrote must open for good, so never write objects.pt anew."""

import pickle
import pickletools

import pytest
import torch

import weightpress as wp
from tests import vectors
from tests.support import VARIANTS, assert_near, assert_same, example, label


@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_a_pickled_weight_names_no_private_class(format):
    weight = wp.encode(example(format, (16, 128)), format.name, **format.options)
    twin = pickle.loads(data := pickle.dumps(weight))
    assert (twin.format, twin.options, twin.shape) == (format.name, weight.options, weight.shape)
    assert_same(twin.tensors, weight.tensors)
    assert_same(wp.decode(twin), wp.decode(weight))
    names = {text for _, text, _ in pickletools.genops(data) if "weightpress" in str(text)}
    assert names == {"weightpress.packed"}


def test_frozen_pickles_open():
    stored = torch.load(vectors.FOLDER / "frozen" / "objects.pt", weights_only=False)
    x, ids, objects = stored["x"], stored["ids"], stored["objects"]
    assert_same(wp.decode(objects["Packed"]), stored["dense"])
    assert_same(wp.decode(objects["Prepared"].to_packed()), stored["dense"])
    ends = torch.tensor([1, 2])
    assert_near(wp.grouped_linear(x, objects["stack"], ends), stored["stack"])
    assert_near(objects["Linear"](x), stored["Linear"])
    for name in ("Embedding rowwise", "Embedding lossless", "EmbeddingBag"):
        assert_same(objects[name](ids), stored[name])


def test_the_legacy_format_is_refused_before_anything_is_lost(tmp_path):
    layer = wp.Linear(wp.encode(torch.ones(4, 8), "int4"))
    with pytest.raises(wp.WeightpressError, match="_use_new_zipfile_serialization"):
        torch.save(layer, tmp_path / "layer.pt", _use_new_zipfile_serialization=False)
