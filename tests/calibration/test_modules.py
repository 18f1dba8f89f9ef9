"""`pack_model` with a calibration, on models that are written here."""

import copy

import pytest
import torch
from torch import nn

import weightpress as wp
from tests.calibration.support import inputs
from tests.support import assert_same
from weightpress.calibration.probe import Pair, Probe
from weightpress.calibration.settings import Call
from weightpress.calibration.smoothing import Smoother
from weightpress.calibration.statistics import Statistics, token_weights
from weightpress.calibration.tape import Tape

K = 64
X = inputs(1024, K).view(8, 128, K) / 4
UNSEEN = inputs(256, K, seed=1).view(2, 128, K) / 4


class Norm(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.weight, self.offset = nn.Parameter(torch.rand(K) + 0.5 - offset), offset

    def forward(self, x):
        return nn.functional.rms_norm(x, (K,)) * (self.offset + self.weight)


class Block(nn.Module):
    def __init__(self, kind="plain"):
        super().__init__()
        self.kind = kind
        self.norm = nn.LayerNorm(K) if kind == "bias" else Norm(int(kind == "one plus"))
        self.left, self.up, self.down = nn.Linear(K, 128), nn.Linear(K, 128), nn.Linear(128, K)
        self.dropout = nn.Dropout(0.5)
        if kind in ("idle branch", "unheard reader"):
            self.other = nn.Linear(K, K)
        if kind == "bias":
            nn.init.normal_(self.norm.bias)

    def forward(self, x, state):
        normed = self.norm(x)
        y = self.down(self.dropout(nn.functional.silu(self.left(normed)) * self.up(normed)))
        if self.kind == "shared state":
            y, state["last"] = y + state.get("last", 0), normed
        if self.kind == "unheard reader":
            y = y + 0 * self.other(normed)
        if self.kind == "in place":
            return x.add_(y)
        return y + {"after": normed, "two branches": x + normed / 50}.get(self.kind, x)


class Net(nn.Module):
    def __init__(self, kind="plain"):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(K, K), nn.ModuleList(Block(kind) for _ in range(2))

    def forward(self, x):
        x = skip = self.first(x)
        x, state = x.clone(), {}
        for block in self.blocks:
            x = block.forward(x, state) + skip / 2
        return x


def error(model, original):
    with torch.no_grad():
        expected = original.eval()(UNSEEN)
        return float((model.eval()(UNSEEN) - expected).norm() / expected.norm())


def packed(model, format="int4", data=X, smooth=True, **options):
    calibration = None if data is None else wp.Calibration(list(data), smooth=smooth)
    return wp.pack_model(copy.deepcopy(model), format, calibration=calibration, **options)


@pytest.mark.parametrize("kind", ["plain", "shared state", "in place"])
def test_any_module_gains(kind):
    model = Net(kind)
    ours = packed(model)
    assert ours.training
    assert not any("forward" in vars(module) for module in ours.modules())
    assert error(ours, model) < 0.6 * error(packed(model, data=None), model)


@pytest.mark.filterwarnings("ignore:Pruning by")
@pytest.mark.parametrize(("format", "prune"), [("bitmask", 0.5), ("sparse24+fp8", "2:4")])
def test_pruning_gains(format, prune):
    model = Net()
    errors = [error(packed(model, format, data, prune=prune), model) for data in (X, None)]
    assert errors[0] < 0.6 * errors[1]


def test_a_sequential_model_and_other_kinds_of_batch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(K, 128), nn.ReLU(), nn.Linear(128, K))
    ours = packed(model)
    assert error(ours, model) < 0.6 * error(packed(model, data=None), model)
    for data in ([(x,) for x in X], [{"input": x} for x in X]):
        assert error(packed(model, data=data), ours) == 0


@pytest.mark.parametrize(
    ("kind", "folds_the_norm"),
    [
        *((kind, True) for kind in ("plain", "one plus", "bias", "in place")),
        *((kind, False) for kind in ("after", "two branches", "shared state")),
        *((kind, False) for kind in ("idle branch", "unheard reader")),
    ],
)
def test_smoothing_alone_changes_no_output(kind, folds_the_norm):
    model, call = Net(kind).eval().requires_grad_(False), Call((X[0], {}), {})
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    smoother = Smoother(Probe(model, "blocks.0"), [Pair(call, call, [])], dtypes)
    folds = smoother.find([["blocks.0.left", "blocks.0.up"], ["blocks.0.down"]])
    smoother.smooth(folds, set(), False)
    assert ("blocks.0.norm.weight" in smoother.smoothed) == folds_the_norm
    assert not torch.allclose(
        smoother.smoothed["blocks.0.down.weight"], model.blocks[0].down.weight
    )
    smoothed = copy.deepcopy(model)
    smoothed.load_state_dict(smoother.smoothed, strict=False)
    assert error(smoothed, model) < 1e-6


def test_without_smoothing_the_dense_tensors_stay():
    model = Net()
    assert_same(packed(model, smooth=False).blocks[0].norm.weight, model.blocks[0].norm.weight)
    assert not torch.equal(packed(model).blocks[0].norm.weight, model.blocks[0].norm.weight)


def statistics(pairs):
    model = nn.Sequential(nn.Linear(K, 8)).requires_grad_(False)
    found = Statistics("0", model[0].weight)
    for each in pairs:
        found.add(Probe(model, "0"), each, {})
    return found.hessian, found.tokens


def test_h_of_a_bf16_model_is_not_rounded_to_bf16():
    x = torch.randn(512, 300, generator=torch.manual_seed(0)).bfloat16().float()
    found = Statistics("0", torch.empty(0, 300), dtype=torch.bfloat16)
    found.add_inputs([x])
    assert (found.hessian - x.T @ x).norm() < 2e-5 * found.hessian.norm()


def pair(x, *masks):
    return Pair(Call((x,), {}), Call((x,), {}), list(masks))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("residual", [None, "blocks.0.norm"])
def test_the_drift_is_what_the_output_and_the_residual_have_moved(residual, dtype, limit):
    model, moved = Net("bias").eval().requires_grad_(False), X[0] + X[1] / 10
    block, layer = model.blocks[0], model.blocks[0].down
    found = Statistics("blocks.0.down", layer.weight, residual, dtype=dtype)
    found.add(Probe(model, "blocks.0"), Pair(Call((X[0], {}), {}), Call((moved, {}), {}), []), {})
    then, now = (
        nn.functional.silu(block.left(block.norm(x))) * block.up(block.norm(x))
        for x in (X[0], moved)
    )
    drift = layer(then) - layer(now) + (X[0] - moved) * bool(residual)
    weights = torch.stack([*map(token_weights, [now, moved][: 1 + bool(residual)])]).amin(0)
    expected = drift.T @ (now * weights.square())
    assert (found.drift_of(layer.weight) - expected).norm() < limit * expected.norm()


def test_a_block_may_write_to_a_product_that_the_tape_keeps():
    tape, expected = Tape().limit(1 << 20), nn.functional.linear(X[0], X[1]) + 1
    for _ in range(2):
        with tape.rewind(()):
            assert_same(nn.functional.linear(X[0], X[1]).add_(1), expected)


def test_a_tape_reuses_its_memory_but_not_its_products():
    tape, found = Tape().limit(1 << 20), []
    for x in X[0], X[1], X[1, :5]:  # as for three blocks
        for _ in range(2):
            with tape.rewind(()):
                found.append((x, nn.functional.linear(x, X[2])))
        tape.erase()
    for x, product in found:
        assert_same(product, nn.functional.linear(x, X[2]))


def test_padding_never_counts():
    short, long = X[0, :4], X[1, :64]
    batch = torch.stack([torch.cat([torch.full((60, K), 9.0), short]), long])
    mask = torch.arange(64) >= torch.tensor([[60], [0]])
    apart, tokens = statistics([pair(short[None]), pair(long[None])])
    for together in (
        pair(batch, mask),
        pair(batch.flatten(0, 1), mask),
        pair(batch.transpose(0, 1), mask),
    ):
        hessian, count = statistics([together])
        assert count == tokens == 68
        assert torch.allclose(hessian, apart, rtol=1e-4, atol=1e-5 * float(apart.max()))


def test_many_batches_and_a_channel_that_overflows_fp16_when_squared():
    x = inputs(4096 * 2, K) + 60_000 * (torch.arange(K) == 3)
    hessian, *_ = statistics([pair(part) for part in x.half().split(2)])
    exact = x.half().double().T @ x.half().double()
    assert ((hessian - exact).abs() < 1e-4 * exact.diag().outer(exact.diag()).sqrt()).all()


def test_an_attention_sink_does_not_take_the_layer_for_itself():
    torch.manual_seed(0)
    model, loud = nn.Sequential(nn.Linear(K, 128)), X.clone()
    loud[:, 0] = X[0, 0] * 3000
    assert error(packed(model, data=loud), model) < 1.1 * error(packed(model), model)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(K, K, bias=False)

    def forward(self, x):
        return torch.cat([self.layer(x[..., :1].expand_as(x) / 9), self.layer(x.flip(-1))], -1)


def test_a_layer_that_runs_twice_is_fitted_to_both_inputs():
    model = Twice()
    assert error(packed(model), model) < 0.6 * error(packed(model, data=None), model)


def test_a_layer_that_never_runs_is_rounded_and_named():
    model = Net()
    model.spare = nn.Linear(K, K)
    with pytest.warns(UserWarning, match=r"only rounded: spare\.weight"):
        ours = packed(model)
    assert_same(ours.spare(UNSEEN), packed(model, data=None).spare(UNSEEN))


@pytest.mark.parametrize(
    ("format", "data", "message"),
    [
        ("int4", [X[0], X[0, :, :5]], "first takes 64 channels, but a batch gives it 5"),
        ("int4", [{"y": X[0]}], "Net fails on the calibration data"),
        ("int4", [X[0] / 0], "inputs of first are not finite"),
        ("int4", ["some text"], "takes no text"),
        ("lossless", [X[0]], "needs a layer that is quantized"),
    ],
)
def test_after_an_error_the_model_is_as_it_was(format, data, message):
    model = Net().to(torch.bfloat16 if format == "lossless" else torch.float32)
    before = {name: (p, p.clone()) for name, p in model.named_parameters()}
    with pytest.raises(wp.WeightpressError, match=message):
        wp.pack_model(model, format, calibration=wp.Calibration(data))
    assert all(p is before[n][0] and p.equal(before[n][1]) for n, p in model.named_parameters())
    assert model.training
    assert torch.is_grad_enabled()
    assert not any("forward" in vars(module) for module in model.modules())
