import itertools

import pytest
import torch

import weightpress as wp
from tests.kernels.codecs.test_lossless import spotted
from tests.kernels.gemm.test_matmul import LAYOUTS
from tests.support import DEFAULTS, assert_near, assert_same, example, label, sample, width
from weightpress.autotune.search import JunkAllocations
from weightpress.engines._parallel import JoinedLinear, cut_columns
from weightpress.formats.registry import make_format
from weightpress.kernels.common import launch
from weightpress.matmul.jobs import matmul_job
from weightpress.matmul.reference import round_activations

INT4 = make_format("int4", {})
STACKABLE = [format for format in LAYOUTS if format.name != "rowwise"]


def experts_of(format, count, shape):
    weights = [example(format, shape, seed=seed) * 2**seed for seed in range(count)]
    if format.name == "lossless":
        weights = [spotted(shape) * 2**seed for seed in range(count)]
    packed = [wp.encode(weight, format.name, **format.options) for weight in weights]
    return wp.stack(map(wp.prepare, packed)), [wp.decode(each) for each in packed]


def check(format, counts, shape, device, spare=0, activations=None):
    (stack, dense), ends = experts_of(format, len(counts), shape), [*itertools.accumulate(counts)]
    x, bias = (
        example(INT4, (ends[-1] + spare, shape[1])),
        example(INT4, (len(counts), shape[0])) / 50,
    )
    seen = (round_activations(x, activations) if activations else x).double()
    expected = torch.zeros(len(x), shape[0], dtype=torch.float64)
    for weight, shift, start, end in zip(dense, bias, [0, *ends], ends, strict=False):
        expected[start:end] = seen[start:end] @ weight.double().T + shift
    offsets = torch.tensor(ends, dtype=torch.int32)
    assert_near(wp.grouped_linear(x, stack, offsets, bias, activations=activations), expected)
    with JunkAllocations():
        arguments = (tensor.to(device) for tensor in (x, stack, offsets, bias))
        y = wp.grouped_linear(*arguments, activations=activations, backend="triton")
    assert_near(y, expected)


CASES = [((2, 0, 1), (40, 512), 2), ((0, 17, 3), (144, 136), 0)]


@pytest.mark.parametrize(("format", "case"), sample(STACKABLE, CASES, 2))
def test_each_expert_multiplies_its_rows(format, case, device):
    check(format, *case[:2], device, case[2])


def test_outliers_of_experts_that_straddle_bands(device):
    check(make_format("lossless", {}), (1, 2, 1), (112, 128), device)


def test_many_tokens_and_many_experts(device):
    check(INT4, (150, 40), (32, 128), device)
    check(INT4, (1, 0, 0, 1) * 4, (16, 128), device)


@pytest.mark.parametrize(("name", "K"), [("mxfp4", 32), ("nvfp4", 16), ("mxfp8", 32)])
def test_a_lone_group_of_byte_scales(name, K, device):
    check(make_format(name, {}), (1, 2), (16, K), device)
    stack, dense = experts_of(make_format(name, {}), 1, (16, K))
    assert_same(wp.decode(stack[0].narrow(0, 3, 5).to_packed()), dense[0][3:8])


def test_8_bit_activations(device):
    check(make_format("fp8", {}), (3, 2), (32, 256), device, activations="fp8")


def test_it_is_one_launch(device, monkeypatch):
    stack, calls, run = (
        experts_of(INT4, 4, (32, 256))[0].to(device),
        [],
        launch.FastLauncher.__call__,
    )
    monkeypatch.setattr(launch.FastLauncher, "__call__", lambda *a: calls.append(a) or run(*a))
    x, offsets = example(INT4, (4, 256)).to(device), torch.arange(5, device=device)
    y = wp.grouped_linear(x, stack, offsets, backend="triton")
    assert len(calls) == 1
    assert_near(y[2], x[2].cpu().double() @ wp.decode(stack[2].to_packed()).cpu().double().T)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_rows_before_the_first_offset_belong_to_no_expert(backend, device):
    stack, x = experts_of(INT4, 2, (16, 128))[0].to(device), example(INT4, (6, 128)).to(device)
    bias, offsets = x.new_ones(2, 16).requires_grad_(), torch.tensor([2, 3, 5], device=device)
    y = wp.grouped_linear(x, stack, offsets, bias, backend=backend)
    assert not y[:2].any()
    assert_near(y[2:], wp.grouped_linear(x[2:], stack, offsets[1:] - 2, bias).double().cpu())
    y.sum().backward()
    assert bias.grad[:, 0].tolist() == [1, 2]


def test_a_first_offset_beyond_the_second_is_refused():
    stack = experts_of(INT4, 2, (16, 128))[0]
    with pytest.raises(ValueError, match="offsets must rise"):
        wp.grouped_linear(torch.ones(4, 128), stack, torch.tensor([3, 2, 4]))


def test_wild_offsets_stay_in_bounds(device):
    """On a GPU nothing checks them. The emulator checks every access."""
    rows, x = experts_of(INT4, 3, (16, 128))[0].to(device)._rows, example(INT4, (5, 128)).to(device)
    ends = torch.tensor([2**40, 2**41, -7], device=device)
    job = matmul_job(x, None, rows._tensors, rows._layout, None, 8, experts=(ends, 16))[0]
    y, first = job.run(job.default_config), wp.linear(x, rows.narrow(0, 0, 16), backend="torch")
    assert (((y - first).abs() < 1e-3) | (y == 0)).all()  # the first expert's rows, or nobody's


def test_the_operator_compiles_and_has_gradients():
    (stack, dense), ends = experts_of(INT4, 2, (24, 128)), torch.tensor([1, 4])
    x, bias = (example(INT4, s, torch.float32).requires_grad_() for s in ((5, 128), (2, 24)))
    rows = stack._rows
    arguments = (x, ends, bias, rows._tensors, rows._key, 24, None, "auto")
    torch.library.opcheck(torch.ops.weightpress.grouped_linear, arguments)
    run = torch.compile(
        lambda x: wp.grouped_linear(x, stack, ends, bias),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    run(x).sum().backward()
    assert bias.grad[:, 0].tolist() == [1, 3]
    assert torch.allclose(x.grad[3], dense[1].float().sum(0), atol=5e-3)
    assert not x.grad[4].any()


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([2, 1], "must rise"), ([1, 9], "at most 4"), ([4], r"int64 \[2\]"), ([1.0, 4.0], "float32")],
)
def test_bad_offsets(offsets, message):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.grouped_linear(
            torch.ones(4, 128), experts_of(INT4, 2, (16, 128))[0], torch.tensor(offsets)
        )


def test_stack_needs_weights_of_one_kind_and_shape():
    a, b = (experts_of(INT4, 1, (N, 128))[0][0] for N in (16, 32))
    other = wp.prepare(wp.encode(example(INT4, (16, 128)), "fp8"))
    for parts, message in [
        ([a, b], r"one N.*\[16, 32\]"),
        ([a, other], "one kind"),
        ([], "one or"),
    ]:
        with pytest.raises(wp.WeightpressError, match=message):
            wp.stack(parts)
    assert_same(wp.stack([a, a])[-1].to_packed().tensors, a.to_packed().tensors)


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_tensor_parallel_ranks_sum_to_the_whole(format):
    """The cuts fall inside groups of scales, and inside 2:4 groups."""
    packed = wp.encode(example(format, (32, K := width(format, 384))), format.name)
    whole, x, total = wp.prepare(packed), example(INT4, (3, K), torch.float32), 0
    for start, length in [(0, 70), (70, 201), (271, K - 271)]:
        part, margins = cut_columns(whole, start, length)
        layer = JoinedLinear(
            [part.narrow(0, 0, 5), part.narrow(0, 5, 27)], [None] * 2, margins, "auto"
        )
        assert len(layer.parts) == 1
        total += layer(x[:, start : start + length], None)
    assert_near(total, x.double() @ wp.decode(packed, dtype=torch.float32).double().T)
