"""One layer: `encode(hessian=)`, and the solver behind it."""

import pytest
import torch

import weightpress as wp
from tests.calibration.support import inputs, output_error
from tests.support import VARIANTS, assert_same, example, label
from weightpress.calibration.solver.layer import Target, scheme_of, solve
from weightpress.formats.registry import make_format
from weightpress.planning.pruning import Pruning
from weightpress.specs import Spec

QUANTIZED = [format for format in VARIANTS if scheme_of(format)]
WEIGHT = example(make_format("int4", {}), (32, 256), torch.bfloat16)


def errors(weight, x, format="int4", test=None, **options):
    """The output's error with the hessian of x, and without."""
    found = (wp.encode(weight, format, hessian=h, **options) for h in (x.T @ x, None))
    return [output_error(wp.decode(p), weight, x if test is None else test) for p in found]


@pytest.mark.parametrize("format", QUANTIZED, ids=label)
def test_every_quantized_format_gains_and_stays_an_ordinary_file(format):
    weight = example(format, (64, 256), torch.bfloat16)
    x, unseen = inputs(1024, 256), inputs(512, 256, seed=1)
    ours = wp.encode(weight, format.name, hessian=x.T @ x, **format.options)
    plain = wp.encode(weight, format.name, **format.options)
    after, before = (output_error(wp.decode(p), weight, unseen) for p in (ours, plain))
    assert after < (0.98 if format.sparse else 0.8) * before

    assert (ours.format, ours.options) == (plain.format, plain.options)
    assert ours.tensors.keys() == plain.tensors.keys()
    if not format.variable_size:
        assert [*map(Spec.of, ours.tensors.values())] == [*map(Spec.of, plain.tensors.values())]
    if "g_idx" in ours.tensors:
        assert torch.equal(ours.tensors["g_idx"], plain.tensors["g_idx"])
    for name in {"weight_scale", "scales", "scale", "weight.absmax"} & ours.tensors.keys():
        assert ours.tensors[name].float().min() >= 0
    wp.from_tensors(ours.format, ours.tensors, shape=ours.shape, dtype=ours.dtype, **ours.options)
    if format.sparse:
        assert not wp.decode(ours)[weight == 0].any()


@pytest.mark.parametrize("format", ["int3", "nf4", "nvfp4", "mxfp4", "gptq", "awq"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_ragged_shapes_and_other_dtypes(format, dtype):
    weight = example(make_format(format, {}), (7, 150), dtype)
    weight[2], weight[3, :128] = 0, 0
    after, before = errors(weight, inputs(600, 150), format)
    assert after < 0.8 * before


def test_scales_that_rows_share():
    weight = example(make_format("fp8", {}), (130, 200), torch.bfloat16)
    for format, strategy in [("fp8", "block"), ("fp8", "tensor"), ("int8-plain", "tensor")]:
        after, before = errors(weight, inputs(600, 200), format, strategy=strategy)
        assert after < 0.8 * before


def test_few_tokens_and_dead_and_repeated_columns():
    x = inputs(20, 256)
    x[:, :8], x[:, 8:16] = 0, x[:, 16:24]
    after, before = errors(WEIGHT, x)
    assert after < before
    dead = wp.decode(wp.encode(WEIGHT, "int4", hessian=x.T @ x))[:, :8].float()
    assert (dead - WEIGHT[:, :8]).norm() < 0.25 * WEIGHT[:, :8].float().norm()


def test_a_huge_channel_does_not_hide_the_others():
    x = inputs(1024, 256)
    weight, x[:, 5] = WEIGHT.index_fill(1, torch.tensor(5), 0), 70_000
    after, before = errors(weight, x)
    assert after < 0.8 * before


def test_without_information_it_rounds_to_nearest():
    ours = wp.encode(WEIGHT, "int4", hessian=torch.zeros(256, 256))
    for name, tensor in wp.encode(WEIGHT, "int4").tensors.items():
        assert_same(ours.tensors[name], tensor)


def test_a_hessian_that_rounding_made_indefinite():
    x = inputs(16, 256).bfloat16() + 8
    after, before = errors(WEIGHT, x)
    assert after < before


def test_the_hessians_scale_and_autocast_do_not_matter():
    hessian = (x := inputs(512, 256)).T @ x
    expected = wp.decode(wp.encode(WEIGHT, "int4", hessian=hessian))
    with torch.autocast("cpu"):
        assert_same(wp.decode(wp.encode(WEIGHT, "int4", hessian=hessian * 2.0**60)), expected)


def test_sparse24_prunes_by_the_hessian():
    after, before = errors(WEIGHT, inputs(1024, 256), "sparse24", prune=True)
    assert after < 0.6 * before


@pytest.mark.parametrize(
    ("name", "amount"),
    [("bitmask", 0.5), ("csr", 0.8), ("sparse24+int4", "2:4"), ("bitmask+fp8", 0.5), ("int4", 0.3)],
)
def test_each_weight_loses_its_share(name, amount):
    x, format = inputs(1024, 256), make_format(name, {})
    targets = [Target(format, WEIGHT.float() * size, torch.bfloat16) for size in (1, 64)]
    for target, solution in zip(
        targets, solve(targets, (x.T @ x)[None], None, Pruning(amount), "torch"), strict=True
    ):
        zeros = (solution.decoded == 0).float().mean()
        share = 0.5 if amount == "2:4" else amount
        assert share - 1e-3 <= zeros <= share + (0.1 if "int4" in name else 1e-3)
        assert solution.error == pytest.approx(
            output_error(solution.decoded, target.matrix, x), rel=1e-3
        )
        assert solution.error < 0.8 * solution.rounding_error


@pytest.mark.parametrize("name", ["int4", "nvfp4", "nf4"])
def test_experts_in_a_batch_each_follow_their_own_tokens(name):
    xs = [inputs(1024, 256), inputs(1024, 256).flip(1), torch.zeros(0, 256), inputs(3, 256)]
    format, tokens = make_format(name, {}), torch.tensor([len(x) for x in xs])
    halves = [Target(format, half.float(), torch.bfloat16) for half in WEIGHT.chunk(2)]
    found = solve(halves * 4, torch.stack([x.T @ x for x in xs]), tokens, None, "torch")
    experts = torch.cat([solution.decoded for solution in found]).chunk(4)
    plain = torch.cat([solution.rounded for solution in found[:2]])
    for decoded, x in zip(experts[:2], xs, strict=False):
        assert output_error(decoded, WEIGHT, x) < 0.8 * output_error(plain, WEIGHT, x)
    assert_same(experts[2], plain)
    assert output_error(experts[3], WEIGHT, xs[0]) < 1.05 * output_error(plain, WEIGHT, xs[0])


@pytest.mark.parametrize(
    ("format", "hessian", "message"),
    [
        ("int4", torch.eye(8), r"floats \[256, 256\]"),
        ("int4", torch.eye(256).long(), "floats"),
        ("int4", torch.eye(256) / 0, "NaN or infinity"),
        ("int4", -torch.eye(256), "negative"),
        ("int4", torch.ones(256, 256).triu(), "symmetric"),
        ("int4", [[1.0]], "hessian"),
        ("bitmask", torch.eye(256), "no use for a hessian"),
    ],
)
def test_refusals(format, hessian, message):
    with pytest.raises(wp.WeightpressError, match=message):
        wp.encode(WEIGHT, format, hessian=hessian)
