"""Pickles that an earlier version wrote must open for good, so never write the frozen ones anew."""

import io
import pickle
import pickletools

import pytest
import torch

import weightpress as wp
from tests import vectors
from tests.matmul.cases import packed, random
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


def test_a_frozen_packed_model_and_its_w8a8_state_dict_open():
    stored = torch.load(vectors.FOLDER / "frozen" / "packed_model.pt", weights_only=False)
    assert_near(stored["model"](stored["x"]), stored["y"])
    fresh = wp.pack_model(torch.nn.Sequential(torch.nn.Linear(128, 16)), "int8", activations="int8")
    fresh.load_state_dict(stored["state"])
    assert_same({key: fresh.state_dict()[key] for key in stored["state"]}, stored["state"])
    assert_near(fresh(stored["x"]), stored["state y"])


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    file.seek(0)
    return file


@pytest.mark.parametrize("zipped", [True, False])
def test_both_of_torchs_formats_load_right(zipped):
    """The legacy loader fills tensors only after it has unpickled the objects around them."""
    x, ends, ids = random(2, 256), torch.tensor([1, 2]), torch.tensor([[0, 5], [23, 7]])
    ready = [wp.prepare(packed(name, (24, 256))) for name in ("int4", "bitmask", "fp8")]
    uses = [
        *((weight, lambda weight: wp.linear(x, weight)) for weight in ready),
        (wp.stack(ready[:1] * 2), lambda stack: wp.grouped_linear(x, stack, ends)),
        (wp.Linear(ready[0], random(24)), lambda layer: layer(x)),
        (wp.Embedding(packed("lossless", (24, 256))), lambda layer: layer(ids)),
        (wp.EmbeddingBag(packed("rowwise", (24, 256))), lambda layer: layer(ids)),
    ]
    for value, use in uses:
        twin = torch.load(saved(value, _use_new_zipfile_serialization=zipped), weights_only=False)
        assert_same(use(twin), use(value))


@pytest.mark.parametrize("zipped", [True, False])
def test_map_location_chooses_the_device(zipped, device):
    ready = wp.prepare(packed("int4", (24, 256))).to(device)

    def load(where):
        file = saved(ready, _use_new_zipfile_serialization=zipped)
        return torch.load(file, where, weights_only=False)

    assert (load(None).device, load("cpu").device.type) == (ready.device, "cpu")
    with pytest.raises(wp.WeightpressError, match=r"holds data, got .* on meta"):
        load("meta")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_serves(protocol):
    ready = wp.prepare(packed("int4", (24, 256)))
    assert_same(pickle.loads(pickle.dumps(ready, protocol))._parts, ready._parts)


def test_a_saved_weight_is_about_as_small_as_the_packed_one():
    weight = packed("int4", (512, 1024))
    assert len(saved(wp.prepare(weight)).getvalue()) < 1.03 * weight.nbytes
