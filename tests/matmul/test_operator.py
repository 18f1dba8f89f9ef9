"""`linear` among torch's machinery, and `Linear` as a module."""

import copy
import io
import json
import pickle

import pytest
import safetensors.torch
import torch

import weightpress as wp
from tests.matmul.cases import packed, product, random, shuffled
from tests.support import DEFAULTS, assert_near, assert_same, label, width
from weightpress.matmul import operator

backends = pytest.mark.parametrize("backend", ["torch", "triton"])
WEIGHT = packed("int4", (24, 256))
READY = wp.prepare(WEIGHT)


@pytest.mark.parametrize(
    ("name", "activations", "backend"),
    [("int4", "int8", "torch"), ("bitmask", None, "torch"), ("fp8", None, "triton")],
)
def test_opcheck(name, activations, backend, device):
    ready = wp.prepare(packed(name, (24, 136))).to(device)
    x, bias = (random(*shape).to(device).requires_grad_() for shape in [(2, 3, 136), (24,)])
    arguments = (x, bias, ready._tensors, ready._key, activations, backend)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    outcome = torch.library.opcheck(torch.ops.weightpress.linear, arguments)
    assert {outcome[check] for check in checks} == {"SUCCESS"}


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
def test_one_compiled_graph_serves_every_m(compiler, device):
    layer = wp.Linear(WEIGHT, random(24), backend="triton").to(device)
    ready = READY.to(device)

    def model(x):
        return layer(x).relu() + wp.linear(x, ready, backend="triton")

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    compiled(random(3, 256).to(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for M in (2, 40, 130):
            x = random(M, 256).to(device)
            assert_same(compiled(x), model(x))


@backends
@pytest.mark.parametrize("weight", [WEIGHT, packed("rowwise", (24, 256)), shuffled((24, 256))])
def test_gradients(weight, backend, device):
    x, bias = (random(*shape).to(device).requires_grad_() for shape in [(2, 3, 256), (24,)])
    grad = random(2, 3, 24, seed=2)
    wp.linear(x, wp.prepare(weight).to(device), bias, backend=backend).backward(grad.to(device))
    assert_near(x.grad, grad.double() @ wp.decode(weight).double())
    assert_near(bias.grad, grad.double().sum((0, 1)))


def test_an_adapter_trains_through_a_packed_layer():
    layer, x = wp.Linear(WEIGHT), random(8, 256, dtype=torch.float32)
    shift = torch.zeros(256, requires_grad=True)
    optimizer, losses = torch.optim.Adam([shift], lr=0.05), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((layer(x + shift) - layer(x) - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


@backends
@pytest.mark.parametrize("sizes", [(0, 24, 256), (3, 0, 256), (3, 24, 0)], ids=label)
def test_empty(sizes, backend, device):
    (M, N, K), bias = sizes, random(sizes[1])
    for name in ("int4", "bitmask", "rowwise"):
        layer = wp.Linear(packed(name, (N, K)).to(device), bias.to(device), backend=backend)
        assert_same(layer(random(2, M, K).to(device)), bias.expand(2, M, N))


def test_autocast_inference_mode_and_meta():
    x = random(2, 256, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert_same(wp.linear(x, WEIGHT), wp.linear(x.bfloat16(), READY))
    assert wp.Linear(WEIGHT).to("meta")(x.to("meta")).shape == (2, 24)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": random(2, 255)}, r"needs x to be \[\.\.\., 256\] .* got bfloat16 \[2, 255\]"),
        ({"x": random(2, 256).double()}, "got float64"),
        ({"x": random()}, r"got bfloat16 \[\]"),
        ({"x": [1.0]}, "must be tensors, got list"),
        ({"x": random(2, 256).to("meta")}, "x must be on cpu"),
        ({"bias": random(25)}, r"bias must be a float tensor \[24\]"),
        ({"bias": random(24).int()}, "got int32"),
        ({"weight": random(24, 256)}, "needs a Prepared weight, got Tensor"),
        ({"activations": "int4"}, "got 'int4'"),
        ({"activations": "int8", "weight": packed("fp8", (24, 256))}, "need int4 or int8 weights"),
        ({"backend": "cuda"}, "backend must be"),
        ({"backend": None, "x": random(2, 256).requires_grad_()}, "backend must be"),
        ({"activations": ["int8"]}, "activations must be"),
        ({"x": random(2, 256).to_sparse()}, "sparse_coo"),
    ],
)
def test_bad_input_also_after_a_good_call(change, message):
    good = {"x": random(2, 256), "weight": READY, "bias": random(24)}
    wp.linear(**good)
    with pytest.raises(wp.WeightpressError, match=message):
        wp.linear(**good | change)


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_the_state_dict_is_in_the_storage_format(format):
    K = width(format, 192)
    weight, other = (packed(format, (32, K), seed=seed) for seed in (0, 1))
    model = torch.nn.Sequential(wp.Linear(weight, random(32)))
    state = model.state_dict()
    named = json.loads(bytes(state.pop("0.packed_format").tolist()))
    assert (named["format"], named["shape"]) == (format.name, [32, K])
    expected = {f"0.packed.{name}": tensor for name, tensor in weight.tensors.items()}
    assert_same(state, expected | {"0.bias": random(32)})
    twin = torch.nn.Sequential(wp.Linear(other, random(32, seed=5)))
    twin.load_state_dict(state)
    assert_same(twin(random(2, K)), model(random(2, K)))


def test_a_wrong_state_dict_is_named_and_changes_nothing():
    layer, x = wp.Linear(WEIGHT), random(2, 256)
    state = layer.state_dict()
    scale = state.pop("packed.weight_scale")
    for wrong, message in [
        (state, "missing tensor weight_scale"),
        (state | {"packed.weight_scale": scale[1:]}, r"weight_scale to be bfloat16 \[24, 2\]"),
        (layer.state_dict() | {"packed_format": scale}, "packed_format must be"),
        (wp.Linear(packed("int4", (24, 255))).state_dict(), r"state dict's \[24, 255\]"),
        ({"weight": scale}, r'Missing key.*"packed.weight_packed"(.|\n)*Unexpected key.*"weight"'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(wrong)
    assert_same(layer(x), wp.linear(x, READY))


@pytest.mark.parametrize(
    ("saved", "held"),
    [
        (("gptq", {"version": 2}), ("gptq", {})),
        (("int8", {}), ("int7", {})),
        (("int4", {"group_size": 160}), ("int4", {})),
        (("paddle-int8", {"arch": 70}), ("paddle-int8", {})),
        (("paddle-w4a8", {}), ("paddle-w4afp8", {})),
        (("nf4", {}), ("fp8", {})),
    ],
)
def test_a_state_dict_is_read_in_its_own_format(saved, held):
    source, target = (wp.Linear(packed(n, (32, 256), **options)) for n, options in (saved, held))
    target.load_state_dict(safetensors.torch.load(safetensors.torch.save(source.state_dict())))
    assert_same(target(random(2, 256)), source(random(2, 256)))
    assert_same(target.state_dict(), source.state_dict())


def test_the_state_dict_of_a_cut_loads_into_any_layer_of_its_shape():
    cut, x = wp.Linear(READY.narrow(1, 32, 192)), random(2, 192)
    for target in (copy.deepcopy(cut).to("meta"), wp.Linear(packed("int4", (24, 192)))):
        target.load_state_dict(cut.state_dict(), assign=True)
        assert_same(target(x), cut(x))


def test_a_format_that_the_layers_activations_cannot_use_is_refused():
    layer = wp.Linear(WEIGHT, activations="int8")
    with pytest.raises(RuntimeError, match="activations"):
        layer.load_state_dict(wp.Linear(packed("nf4", (24, 256))).state_dict())
    assert layer.prepared.format == "int4"


def test_casts_copies_and_pickles(device):
    weight, bias = packed("int4", (24, 256), torch.float32), random(24)
    layer, x = wp.Linear(weight, bias), random(2, 256, dtype=torch.float16)
    layer = layer.to(device).half().type(torch.float16)
    assert_same(layer.prepared.to_packed().tensors, weight.tensors)
    assert_near(layer(x.to(device)), product(x, weight, bias.half()))
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    twins = [
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.load(file, weights_only=False),
    ]
    for twin in twins:
        assert_same(twin(x.to(device)), layer(x.to(device)))
    assert sum(buffer.nbytes for buffer in layer.buffers()) == layer.prepared.nbytes


def test_copies_of_a_cut_and_loading_into_meta():
    x, cut = (
        random(2, 200),
        wp.prepare(packed("fp8", (16, 256), strategy="block")).narrow(1, 5, 200),
    )
    assert_same(copy.deepcopy(wp.Linear(cut))(x), wp.linear(x, cut))
    layer = wp.Linear(READY.narrow(1, 5, 200))
    layer.load_state_dict(layer.state_dict())
    assert_near(layer(x), x.double() @ wp.decode(WEIGHT)[:, 5:205].double().T)
    empty = wp.Linear(WEIGHT).to("meta")
    empty.load_state_dict(wp.Linear(WEIGHT).state_dict(), assign=True)
    assert_same(empty.prepared._parts, READY._parts)


def test_plain_calls_go_around_the_dispatcher(monkeypatch):
    calls = []
    monkeypatch.setattr(operator, "_multiply", lambda *args: calls.append(args))
    wp.linear(random(2, 256), READY)
    wp.linear(random(2, 256).requires_grad_(), READY)
    assert len(calls) == 1


@backends
def test_the_result_may_change_in_place_and_x_may_be_negated_lazily(backend, device):
    ready, x = READY.to(device), random(2, 3, 256).to(device).requires_grad_()
    for view in (x, x.transpose(0, 1)):
        wp.linear(view, ready, backend=backend).relu_().sum().backward()
    negated = wp.linear(torch._neg_view(x.detach()), ready, backend=backend)
    assert_near(negated, -product(x.detach(), WEIGHT))


def test_forward_mode_is_refused():
    with pytest.raises(wp.WeightpressError, match="forward-mode"):
        torch.func.jvp(wp.Linear(WEIGHT), (random(2, 256),), (random(2, 256),))


def test_loading_keeps_addresses_but_spares_a_callers_prepared():
    other = wp.Linear(packed("int4", (24, 256), seed=3))
    own, borrowing = wp.Linear(WEIGHT), wp.Linear(READY)
    addresses = [buffer.data_ptr() for buffer in own.buffers()]
    for layer in (own, borrowing):
        layer.load_state_dict(other.state_dict())
        assert_same(layer.prepared._parts, other.prepared._parts)
    assert [buffer.data_ptr() for buffer in own.buffers()] == addresses
    assert_same(READY.to_packed().tensors, WEIGHT.tensors)


def test_loading_does_not_depend_on_what_the_layer_held():
    source = wp.Linear(packed("rowwise", (24, 256)))
    junk = copy.deepcopy(source)
    for buffer in junk.buffers():
        buffer.fill_(1 << 30)
    junk.load_state_dict(source.state_dict())
    assert_same(junk.state_dict(), source.state_dict())
    a, b = (wp.prepare(packed("fp8", (8, 64), seed=i, strategy="tensor")) for i in (0, 1))
    alike, mixed = wp.Linear(wp.cat([a, a])), wp.Linear(wp.cat([a, b]))
    alike.load_state_dict(mixed.state_dict())
    assert_same(alike.state_dict(), mixed.state_dict())


def test_a_bias_that_is_no_plain_parameter():
    layer, x = wp.Linear(WEIGHT, random(24)), random(2, 256)
    expected = product(x, WEIGHT, layer.bias.relu())
    torch.nn.utils.parametrize.register_parametrization(layer, "bias", torch.nn.ReLU())
    assert_near(layer(x), expected)


@pytest.mark.parametrize(("name", "moves"), [("mxfp4", True), ("mxfp8", False)])
def test_loading_stays_in_place_unless_a_graph_would_misread_the_scales(name, moves):
    small, large = (wp.Linear(wp.encode(random(16, 64) * size, name)) for size in (1, 3000))
    small_state, large_state = small.state_dict(), large.state_dict()
    before = [small._codes, large._codes]
    small.load_state_dict(large_state)
    large.load_state_dict(small_state)
    assert (small._codes is not before[0], large._codes is before[1]) == (moves, True)
    assert_same(large.state_dict(), small_state)
