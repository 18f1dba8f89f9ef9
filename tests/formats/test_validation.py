"""`from_tensors` is what stands between a damaged file and a kernel."""

import pytest
import torch

import weightpress as wp
from tests.support import VARIANTS, assert_same, encode, example, label
from weightpress.formats.registry import make_format
from weightpress.specs import Spec

SHAPE = (9, 300)


def rewrap(packed, tensors, shape=None):
    return wp.from_tensors(
        packed.format, tensors, shape=shape or packed.shape, dtype=packed.dtype, **packed.options
    )


def packed_as(name, **options):
    format = make_format(name, options)
    return encode(format, example(format, SHAPE), "torch")


@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_each_tensor_is_checked(format):
    packed = encode(format, example(format, SHAPE), "torch")
    for name, tensor in packed.tensors.items():
        others = {key: value for key, value in packed.tensors.items() if key != name}
        longer = torch.cat([tensor, tensor[:1]])
        for wrong in (None, longer, tensor[:-1], tensor[..., None], tensor.double(), "text"):
            if isinstance(wrong, torch.Tensor) and Spec.of(wrong) == Spec.of(tensor):
                continue  # an empty tensor
            with pytest.raises(ValueError, match=name) as caught:
                rewrap(packed, others if wrong is None else {**others, name: wrong})
            assert isinstance(caught.value, wp.WeightpressError)
    with pytest.raises(wp.WeightpressError, match="unexpected tensor bias"):
        rewrap(packed, {**packed.tensors, "bias": torch.zeros(9)})


@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_shape_is_checked(format):
    packed = encode(format, example(format, SHAPE), "torch")
    N, K = packed.shape
    for shape in [(N + 1, K), (N, K // 2), (N,), (N, K, 1), (-N, K), (float(N), K), N]:
        with pytest.raises(wp.WeightpressError):
            rewrap(packed, packed.tensors, shape)


@pytest.mark.parametrize(
    ("name", "index", "flip", "message"),
    [
        ("bitmask", (8, 0), 1, "marks"),
        ("bitmask", (0, -1), 0x80, "beyond the last column"),
        ("row_offsets", 4, 1, "row_offsets disagree"),
        ("shape", 1, 1, "shape says"),
    ],
)
def test_bitmask_contents_are_checked(name, index, flip, message):
    packed = packed_as("bitmask")
    tensors = {**packed.tensors, name: packed.tensors[name].clone()}
    tensors[name][index] ^= flip
    with pytest.raises(wp.WeightpressError, match=message):
        rewrap(packed, tensors)


@pytest.mark.parametrize("group", [3, -2])
def test_group_index_stays_inside_the_scales(group):
    packed = packed_as("int4")
    index = torch.zeros(300, dtype=torch.int32).index_fill(0, torch.tensor(7), group)
    with pytest.raises(wp.WeightpressError, match=r"weight_g_idx must lie in 0\.\.2"):
        rewrap(packed, {**packed.tensors, "weight_g_idx": index})


def test_group_index_of_minus_one_means_no_reordering():
    packed = packed_as("int4")
    index = torch.full((300,), -1, dtype=torch.int32)
    assert_same(rewrap(packed, {**packed.tensors, "weight_g_idx": index}).tensors, packed.tensors)


def test_plain_zero_points_must_fit_their_fields():
    packed = packed_as("int4", symmetric=False)
    zeros = torch.full((9, 3), 8, dtype=torch.int8)
    with pytest.raises(wp.WeightpressError, match=r"weight_zero_point must lie in -8\.\.7"):
        rewrap(packed, {**packed.tensors, "weight_zero_point": zeros})


@pytest.mark.parametrize("name", ["fp8", "bitmask+fp8", "sparse24+fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu], ids=label)
def test_a_foreign_fp8_scale_is_brought_into_todays_layout(name, dtype):
    packed = packed_as(name, strategy="tensor")
    foreign = rewrap(packed, {**packed.tensors, "weight_scale": torch.tensor(0.25).to(dtype)})
    assert_same(foreign.tensors, {**packed.tensors, "weight_scale": torch.tensor([0.25])})
