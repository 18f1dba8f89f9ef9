"""The sparsifier and its schedulers, against recorded vectors and torch's own."""

import copy
import warnings

import pytest
import torch

import weightpress as wp
from tests.prune.cases import load, vectors
from tests.support import assert_same
from weightpress.prune import BaseDataScheduler, CubicScheduler, DataNormSparsifier

backends = pytest.mark.parametrize("backend", ["torch", "triton"])


class Decay(BaseDataScheduler):
    def get_schedule_param(self):
        if self.last_epoch == 0:
            return self.base_param
        return {name: value / 2 for name, value in self.get_last_param().items()}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@backends
@pytest.mark.parametrize("path", vectors("data_norm"), ids=lambda path: path.stem)
def test_vectors(path, backend, device):
    tensors, settings = load(path)
    data = tensors["in.data"].to(device)
    sparsifier = DataNormSparsifier([("a", data)], **settings, backend=backend)
    sparsifier.step()
    assert_same(sparsifier.get_mask("a"), tensors["out.mask"].view(data.shape))
    if (expected := tensors.get("out.sparsified")) is not None:
        actual = sparsifier.get_data("a", return_original=False).cpu()
        assert torch.equal(actual.isnan(), expected.isnan())
        assert_same(actual[~actual.isnan()], expected[~expected.isnan()])


@backends
def test_scheduler_vector(backend, device):
    tensors, settings = load(*vectors("data_scheduler"))
    sparsifier = DataNormSparsifier(zeros_per_block=settings["zeros_per_block"], backend=backend)
    for name, level in settings["sparsity_level"].items():
        sparsifier.add_data(name, tensors[f"in.{name}"].to(device), sparsity_level=level)
    scheduler = Decay(sparsifier, "sparsity_level")
    for epoch, state in enumerate(settings["state_dicts"]):
        sparsifier.step()
        for name in "ab":
            assert_same(sparsifier.get_mask(name), tensors[f"out.{epoch}.mask.{name}"])
        scheduler.step()
        assert scheduler.state_dict() == state


def test_it_behaves_and_saves_as_torch_does():
    peer = pytest.importorskip("torch.ao.pruning._experimental.data_sparsifier")

    def use(cls):
        table = torch.nn.Embedding.from_pretrained(random(9, 12))
        weight = torch.nn.Parameter(random(6, 10, seed=1))
        sparsifier = cls([("table", table)], sparsity_level=0.4, norm="L2")
        sparsifier.add_data("w", weight, sparse_block_shape=(2, 3), note="kept")
        sparsifier.step()
        with pytest.warns(UserWarning, match="Replacing existing data of the same name"):
            masked = sparsifier.add_data("w", random(6, 10, seed=2), sparsity_level=0.9)
        sparsifier.step()
        sparsifier.squash_mask(names=["table"])
        return sparsifier, {"masked": masked, "table": table.weight.data, "weight": weight.data}

    def assert_saves_alike(a, b):
        a, b = a.state_dict(), b.state_dict()
        assert a["data_groups"] == b["data_groups"]
        assert_same(a["_container"], b["_container"])
        for name, state in b["state"].items():
            assert a["state"][name]["mask"].is_sparse
            assert_same(a["state"][name]["mask"].to_dense(), state["mask"].to_dense())

    (ours, seen), (theirs, expected) = use(DataNormSparsifier), use(peer.DataNormSparsifier)
    assert_same(seen, expected)
    assert ours.defaults == theirs.defaults
    assert_saves_alike(ours, theirs)
    for saver, loader in [(ours, peer.DataNormSparsifier()), (theirs, DataNormSparsifier())]:
        loader.load_state_dict(saver.state_dict())
        assert_saves_alike(loader, theirs)


def test_masks_stay_the_same_objects_and_follow_the_data():
    data = torch.tensor([1.0, 2, 3, 4])
    sparsifier = DataNormSparsifier([("a", data)], sparse_block_shape=(1, 1))
    mask = sparsifier.get_mask("a")
    sparsifier.step()
    data[0], sparsifier.enable_mask_update = 9, False
    sparsifier.step()
    assert mask.tolist() == [0, 0, 1, 1]
    sparsifier.enable_mask_update = True
    sparsifier.step()
    assert mask.tolist() == [1, 0, 0, 1]
    sparsifier.squash_mask(leave_parametrized=False)
    assert data.tolist() == [9, 2, 3, 4]
    for call in (sparsifier.step, lambda: sparsifier.get_data("a"), sparsifier.squash_mask):
        with pytest.raises(ValueError, match="squashed"):
            call()


@pytest.mark.parametrize(("strict", "names"), [(True, ["a"]), (False, ["b", "a"])])
def test_loading_copies(strict, names):
    data = random(2, 8)
    sparsifier = DataNormSparsifier([("b", random(4))])
    state = DataNormSparsifier([("a", data)]).state_dict()
    with pytest.raises(wp.WeightpressError, match="lacks the data"):
        sparsifier.load_state_dict({**state, "_container": {}}, strict)
    assert list(sparsifier.data_groups) == ["b"]
    sparsifier.load_state_dict(state, strict)
    data.zero_()
    assert list(sparsifier.data_groups) == names
    assert_same(sparsifier.get_data("a"), random(2, 8))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda s: DataNormSparsifier(norm="L3"), AssertionError, "got 'L3'"),
        (lambda s: s.add_data("b", torch.nn.Linear(2, 2)), AssertionError, "got Linear"),
        (lambda s: s.add_data("a", torch.ones(3)), AssertionError, r"shape, \[3\], got \[4\]"),
        (lambda s: s.add_data("b.c", torch.ones(3)), ValueError, "without a dot"),
        (lambda s: s.get_mask("b"), ValueError, "no data is named 'b'"),
        (lambda s: s.update_mask("a", torch.ones(4), -1, (1, 4), 4), ValueError, "data a: "),
        (lambda s: Decay(torch.nn.Linear(2, 2), "sparsity_level"), TypeError, "got Linear"),
        (lambda s: CubicScheduler(s, 0), ValueError, "steps >= 1"),
    ],
)
def test_errors_are_of_torchs_types(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(DataNormSparsifier([("a", torch.ones(4))]))
    assert isinstance(caught.value, wp.WeightpressError)


def test_only_the_first_step_in_the_wrong_order_warns():
    sparsifier = DataNormSparsifier([("a", torch.ones(4))])
    scheduler = Decay(sparsifier, "sparsity_level")
    with pytest.warns(UserWarning, match=r"Detected call of `scheduler.step\(\)` before"):
        scheduler.step()
    with warnings.catch_warnings(action="error"):
        scheduler.step()
        twin = copy.deepcopy(Decay(sparsifier, "sparsity_level"))
        twin.data_sparsifier.step()
        twin.step()
    scheduler, sparsifier.step = Decay(sparsifier, "sparsity_level"), lambda: None
    with pytest.warns(UserWarning, match="has been overridden"):
        scheduler.step()


def test_the_cubic_schedule_and_its_resumption():
    def make():
        sparsifier = DataNormSparsifier([("a", torch.ones(4))], sparsity_level=0.75)
        return sparsifier, CubicScheduler(sparsifier, 2, start=1, initial_level=0.25)

    (sparsifier, scheduler), levels = make(), []
    for _ in range(5):
        levels.append(sparsifier.data_groups["a"]["sparsity_level"])
        state, (sparsifier, scheduler) = scheduler.state_dict(), make()
        scheduler.load_state_dict(state)
        assert sparsifier.data_groups["a"]["sparsity_level"] == levels[-1]
        sparsifier.step()
        scheduler.step()
    assert levels == [0.25, 0.25, 0.6875, 0.75, 0.75]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 1), (1, 0)], ids=str)
def test_a_resumed_run_prunes_the_model_as_an_unbroken_one(order):
    """Model, sparsifier and scheduler load in `order`; without the last, `last_epoch` resumes."""

    def make(seed):
        model = torch.nn.ParameterList([random(8, 16, seed=seed)])
        sparsifier = DataNormSparsifier([("w", model[0])], 0.75)
        return [model, sparsifier, CubicScheduler(sparsifier, 6)]

    def train(parts, epochs):
        for epoch in epochs:
            with torch.no_grad():
                parts[0][0].add_(random(8, 16, seed=10 + epoch))
            parts[1].step()
            parts[2].step()

    whole, resumed = make(0), make(1)
    train(whole, range(2))
    for index in order:
        resumed[index].load_state_dict(copy.deepcopy(whole[index].state_dict()))
    if 2 not in order:
        resumed[2] = CubicScheduler(resumed[1], 6, last_epoch=1)
    assert resumed[1].data_groups == whole[1].data_groups
    for parts in (whole, resumed):
        train(parts, range(2, 8))
        parts[1].squash_mask()
    assert_same(resumed[0].state_dict(), whole[0].state_dict())
    assert (resumed[0][0] == 0).float().mean() == 0.75


def test_loading_spares_other_weights_and_squashing_masks_them():
    saved, own = DataNormSparsifier([("a", random(4, 8))]), random(4, 8, seed=1)
    saved.step()
    sparsifier = DataNormSparsifier([("a", own)])
    sparsifier.load_state_dict(saved.state_dict())
    assert_same(own, random(4, 8, seed=1))
    assert_same(sparsifier.get_data("a"), random(4, 8))
    sparsifier.squash_mask()
    assert_same(own, random(4, 8, seed=1) * saved.get_mask("a"))


@pytest.mark.parametrize("fused", [False, True])
def test_a_resumed_sparsifier_sees_writes_that_torch_does_not_count(fused):
    saved, own = DataNormSparsifier([("a", random(4, 8))]), torch.nn.Parameter(random(4, 8, seed=1))
    sparsifier = DataNormSparsifier([("a", own)])
    sparsifier.load_state_dict(saved.state_dict())
    own.grad = random(4, 8, seed=2)
    if fused:
        torch.optim.Adam([own], lr=1, fused=True).step()
    else:
        own.data.copy_(own.grad)
    assert sparsifier.get_data("a") is own


def test_last_epoch_resumes_a_state_that_records_no_final_level():
    def resume(**own):
        sparsifier = DataNormSparsifier(sparsity_level=0.75)
        sparsifier.add_data("a", random(4, 8), **own)
        scheduler = CubicScheduler(sparsifier, 6)
        sparsifier.step()
        scheduler.step()
        del sparsifier.data_groups["a"]["final_sparsity_level"]
        return CubicScheduler(sparsifier, 6, last_epoch=1).base_param["a"]

    assert resume() == 0.75
    with pytest.warns(UserWarning, match="No final_sparsity_level is recorded"):
        resume(sparsity_level=0.5)
