"""The fused matmul and the repacking, on whatever runs the kernels."""

import pytest
import torch

import weightpress as wp
from tests.matmul.cases import (
    LAYOUTS,
    check,
    for_kernels,
    linear,
    packed,
    product,
    random,
    shuffled,
)
from tests.support import (
    FLOATS,
    INTERPRETED,
    VARIANTS,
    assert_near,
    assert_same,
    awkward,
    label,
    moved,
    sample,
)
from weightpress.autotune.search import JunkAllocations
from weightpress.bits import as_integers
from weightpress.kernels.common import launch
from weightpress.kernels.gemm import launcher as kernels
from weightpress.kernels.gemm import workspace
from weightpress.matmul import dispatch
from weightpress.matmul.jobs import matmul_job
from weightpress.matmul.reference import round_activations


@pytest.mark.parametrize(("format", "dtype"), sample(VARIANTS, FLOATS, 7))
def test_every_format(format, dtype, device):
    weight = packed(format, (37, 328), dtype)
    with JunkAllocations():
        assert_same(
            wp.prepare(weight.to(device), backend="triton")._parts, for_kernels(weight)._parts
        )
    check(weight, 3, device, dtype)


@pytest.mark.parametrize(("format", "dtype"), sample(VARIANTS, FLOATS, 5, slow=1))
def test_one_hot_rows_give_the_decoded_weight(format, dtype, device):
    weight = wp.encode(awkward(format, (22, 160), dtype), format.name, **format.options)
    dense, ready = wp.decode(weight), for_kernels(weight).to(device)
    rows = dense.isfinite().all(1)
    y = linear(torch.eye(dense.shape[1], dtype=dense.dtype), ready, None, device)
    expanded = dispatch.decode(ready._tensors, ready._key, dense.dtype, "triton").cpu()
    for actual in (y.T, expanded):
        # The matmul divides by nvfp4's global scale last.
        ulps = as_integers(actual[rows].abs()).long() - as_integers(dense[rows].abs())
        late = format.name == "nvfp4" and actual is not expanded
        assert ulps.abs().max() <= late * (1 + (dtype == torch.float32))
        assert torch.equal(actual[rows].sign(), dense[rows].sign())


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
@pytest.mark.parametrize(
    ("name", "scales", "fast"),
    [
        ("mxfp4", range(129), True),
        ("mxfp4", [0, 1, 120, 129, 140], False),
        ("nvfp4", range(1, 127), True),
        ("nvfp4", [0, 0x38], False),
        ("nvfp4", [0x01, 0x7F, 0xB8], False),  # NaN and -1
    ],
)
def test_every_fp4_code_meets_every_scale(name, scales, fast, dtype, device):
    codes = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8).repeat(len(scales), 4)
    scales = torch.tensor(scales, dtype=torch.uint8)
    tensors = {"weight_packed": codes, "weight_scale": torch.stack([scales, scales.flip(0)], 1)}
    if name == "nvfp4":
        tensors["weight_scale"] = tensors["weight_scale"].repeat(1, 2).view(torch.float8_e4m3fn)
        tensors["weight_global_scale"] = torch.ones(1)
    weight = wp.from_tensors(name, tensors, shape=(len(scales), 64), dtype=torch.bfloat16)
    ready, dense = for_kernels(weight), wp.decode(weight, dtype=dtype)
    assert ready._layout.fast_scales == fast
    y, nan = linear(torch.eye(64, dtype=dtype), ready, None, device).T, dense.isnan().any(1)
    assert y[nan].isnan().all()
    assert torch.equal(y[~nan], dense[~nan])


SIZES = [(1, 1, 1), (1, 130, 1024), (17, 70, 131), (33, 200, 256), (70, 16, 640), (130, 140, 264)]


@pytest.mark.parametrize(("format", "sizes"), sample(LAYOUTS, SIZES, 4))
def test_sizes(format, sizes, device):
    check(packed(format, sizes[1:]), sizes[0], device)


def runs_gemv(weight, M, device):
    ready, x = for_kernels(weight), random(M, weight.shape[1], dtype=weight.dtype).to(device)
    job, *_ = matmul_job(x, None, ready._tensors, ready._layout, None, dispatch.bucket_of(M))
    return "GEMV" in job.default_config


@pytest.mark.parametrize(("format", "M"), sample(VARIANTS, [1, 2, 3, 8], 5))
def test_few_tokens(format, M, device):
    """1000 columns are eight K tiles, the last of them short."""
    weight = packed(format, (37, 1000), torch.float16 if M == 2 else torch.bfloat16)
    check(weight, M, device, backends=["triton"])


@pytest.mark.parametrize(
    ("name", "K", "M", "gemv"),
    [
        ("int4", 1000, 8, True),
        ("int4", 1000, 9, False),
        ("int4", 640, 1, False),
        ("rowwise", 512, 1, True),
        ("sparse24", 512, 1, False),
    ],
)
def test_which_calls_take_the_gemv(name, K, M, gemv, device):
    assert runs_gemv(packed(name, (32, K)), M, device) == gemv


@pytest.mark.parametrize(("format", "dtype"), sample(LAYOUTS, FLOATS[:2], 2))
def test_one_hot_rows_give_the_decoded_weight_in_the_gemv(format, dtype, device):
    weight, columns = packed(format, (20, 1024), dtype), torch.arange(8) * 137
    y = linear(torch.eye(1024, dtype=weight.dtype)[columns], for_kernels(weight), None, device)
    ulps = as_integers(y.T.abs()).long() - as_integers(wp.decode(weight)[:, columns].abs())
    assert ulps.abs().max() <= (format.name == "nvfp4")


@pytest.mark.parametrize("M", [1030, 2049])  # the widest tile, and decoding first
def test_many_tokens(M, device):
    check(packed("int4", (24, 200)), M, device)


@pytest.mark.parametrize(("format", "dtype"), sample(LAYOUTS, FLOATS[1:], 2))
def test_activations_of_another_dtype_than_the_weight(format, dtype, device):
    check(packed(format, (24, 256)), 2, device, dtype)


@pytest.mark.parametrize(("bits", "size"), sample([4, 8], [8, 16, 64, 5, 48, 100, 256], 2))
def test_group_sizes(bits, size, device):
    check(packed(f"int{bits}", (20, 520), group_size=size, symmetric=size in (8, 100)), 2, device)


def test_columns_in_shuffled_groups(device):
    weight = shuffled((20, 300))
    ready = wp.prepare(weight.to(device), backend="triton")
    assert_same(ready.to_packed().tensors, weight.tensors)
    assert_same(
        dispatch.decode(ready._tensors, ready._key, weight.dtype, "triton"), wp.decode(weight)
    )
    check(weight, 2, device)


@pytest.mark.parametrize("zeros", [0.0, 0.1, 0.3, 0.97, 1.0])
def test_bitmasks_of_every_density(zeros, device):
    dense = random(40, 256) * (torch.rand(40, 256, generator=torch.manual_seed(0)) >= zeros)
    weight = wp.encode(dense, "bitmask")
    assert_same(wp.prepare(weight.to(device), backend="triton")._parts, for_kernels(weight)._parts)
    check(weight, 2, device)


def test_pruned_rows_give_the_bias(device):
    weight = wp.encode(random(300, 512), "rowwise", mask=torch.arange(300) % 30 == 7)
    check(weight, 2, device)


def test_views_of_x_and_of_the_bias(device):
    weight, wide, bias = packed("int4", (24, 256)), random(6, 600), random(48)[::2]
    ready = for_kernels(weight).to(device)
    views = [wide[:, :256], wide[:, 1:257], wide[:, 8:264], wide[:, :512:2], wide[0, :256]]
    views += [
        wide[:1, :256].expand(6, 256),
        wide.T.contiguous().T[:, :256],
        wide[:, :256].view(2, 3, 256),
    ]
    views += [wide[:, :256].reshape(2, 3, 256).contiguous(), wide.flatten()[1:513].view(1, 2, 256)]
    for x in views:
        y = wp.linear(moved(x, device), ready, moved(bias, device), backend="triton")
        assert_near(y, product(x, weight, bias))


@pytest.mark.parametrize("name", ["fp8", "bitmask+fp8"])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
def test_every_fp8_code_and_nan_keep_to_their_rows(name, dtype, device):
    codes = torch.arange(256, dtype=torch.uint8).view(256, 1).view(torch.float8_e4m3fn)
    tensors = {"weight": codes} if name == "fp8" else wp.encode(codes, "bitmask").tensors
    tensors["weight_scale"] = torch.ones(256, 1, dtype=dtype)
    weight = wp.from_tensors(name, tensors, shape=(256, 1), dtype=dtype)
    y = linear(torch.ones(1, 1, dtype=dtype), for_kernels(weight), None, device)
    torch.testing.assert_close(y.T, codes.to(dtype), rtol=0, atol=0, equal_nan=True)


ROUNDED = [
    ("int8-plain", {}, "int8"),
    ("int8-plain", {"symmetric": False}, "int8"),
    ("int8", {"group_size": 64}, "int8"),
    ("fp8", {}, "fp8"),
    ("fp8", {"strategy": "block"}, "fp8"),
    ("fp8", {"strategy": "block"}, "fp8-block"),
    ("int4", {}, "int8"),
    ("int4", {"group_size": 32, "symmetric": False}, "int8"),
    ("int4", {"group_size": 16}, "int8"),
    ("int4", {"group_size": 100}, "int8"),
    ("int4", {"group_size": None}, "fp8-block"),
    ("int4", {"group_size": 64}, "fp8"),
    ("int4", {"symmetric": False}, "fp8"),
    ("int4", {"group_size": 32, "symmetric": False}, "fp8-block"),
    ("paddle-w4a8", {}, "int8"),
    ("int3", {}, "int8"),
    ("mxfp8", {}, "fp8"),
    ("paddle-w4afp8", {}, "fp8"),
    ("sparse24+int8", {}, "int8"),
    ("bitmask+fp8", {}, "fp8"),
]


@pytest.mark.parametrize(("case", "M"), sample(ROUNDED, [5, 70], 2))
def test_8_bit_activations(case, M, device):
    name, options, kind = case
    weight = packed(name, (48, 580), torch.float16, **options)
    x, bias = random(M, weight.shape[1], dtype=torch.float16), random(48, dtype=torch.float16)
    x[1], x[2, :128], x[3, 7] = 0, x[2, :128] / 100, float("nan")
    expected = (
        round_activations(x, kind).double() @ wp.decode(weight, dtype=torch.float32).double().T
    )
    finite = torch.arange(M) != 3
    for backend in ("torch", "triton"):
        y = linear(x, for_kernels(weight), bias, device, backend, activations=kind)
        assert y[3].isnan().all()
        assert_near(y[finite], (expected + bias)[finite])


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_every_int4_code_meets_every_zero_point_in_8_bits(kind, device):
    steps = torch.arange(128) % 16 - torch.arange(16)[:, None]
    weight = wp.encode(steps.bfloat16(), "int4", symmetric=False)
    assert torch.equal(wp.decode(weight), steps.bfloat16())
    x = torch.eye(128, dtype=torch.bfloat16)
    assert torch.equal(linear(x, for_kernels(weight), None, device, activations=kind).T, steps)


@pytest.mark.parametrize(("name", "kind"), [("int4", "int8"), ("fp8", "fp8-block")])
def test_wide_tiles_scale_each_k_tile_by_its_own_scales(name, kind, device):
    options = {"strategy": "block"} if name == "fp8" else {}
    dense = random(20, 640) * torch.tensor([1, 4, 0.25, 2, 0.5]).repeat_interleave(128)
    weight, x = wp.encode(dense.bfloat16(), name, **options), random(100, 640)
    exact = round_activations(x, kind).double() @ wp.decode(weight, dtype=torch.float32).double().T
    assert_near(linear(x, for_kernels(weight), None, device, activations=kind), exact)


def test_the_rounding_of_activations_by_hand():
    x = torch.tensor([[254.0, 5, 7, -1.2], [0, 0, 0, 0], [896, 34, 38, 0.001]])
    assert round_activations(x, "int8")[:2].tolist() == [[254, 4, 8, -2], [0, 0, 0, 0]]
    assert round_activations(x, "fp8")[2].tolist() == [896, 32, 40, 0]


@pytest.mark.parametrize(("format", "M"), sample(LAYOUTS[::4], [3, 256], 1, slow=1))
def test_every_configuration_is_right_and_repeats_its_bits(format, M, device, full):
    weight = packed(format, (50, 512))
    ready, x = for_kernels(weight).to(device), random(M, 512).to(device)
    job, right, _ = matmul_job(x, None, ready._tensors, ready._layout, None, dispatch.bucket_of(M))
    candidates = job.candidates()
    for config in candidates if full else (candidates[0], candidates[1], candidates[-1]):
        with JunkAllocations():
            assert right(config)
            y = job.run(config)
        assert_near(y, product(x, weight))
        assert_same(job.run(config), y)


def test_a_single_row_keeps_to_the_decoded_weight(device):
    weight, x = packed("int4", (1, 1024)), random(32, 1024)
    assert_near(linear(x, for_kernels(weight), None, device), product(x, weight))


def test_the_checker_accepts_sums_that_are_scaled_last(device):
    ready = for_kernels(packed("int4", (1, 1024), group_size=None)).to(device)
    x = random(32, 1024).to(device)
    job, right, _ = matmul_job(x, None, ready._tensors, ready._layout, None, 32)
    assert right(job.default_config)


def test_permuted_columns_are_tuned_by_their_k_tiles():
    wider, plain = (for_kernels(packed("int4", (16, 1000), group_size=size)) for size in (100, 128))
    assert (str(wider._layout), wider._layout.k_tiles) == (str(plain._layout), 10)
    jobs = [
        matmul_job(random(1, 1000), None, r._tensors, r._layout, None, 16) for r in (wider, plain)
    ]
    assert [job.problem.K for job, *_ in jobs] == [1280, 1000]


def test_the_checker_rejects_a_wrong_product(device, monkeypatch):
    ready, x = for_kernels(packed("int4", (16, 128))).to(device), random(2, 128).to(device)
    job, right, _ = matmul_job(x, None, ready._tensors, ready._layout, None, 16)
    bind = kernels.GemmPlan.bind
    monkeypatch.setattr(kernels.GemmPlan, "bind", lambda *to: lambda *args: bind(*to)(*args) * 1.02)
    assert not right(job.default_config)


def test_no_dense_weight_is_written(device):
    ready, sizes = for_kernels(packed("int4", (256, 1024))).to(device), []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.Tensor.new_empty and result.is_floating_point():
                sizes.append(result.numel())
            return result

    with Watch():
        wp.linear(random(16, 1024).to(device), ready, backend="triton")
    assert 0 < max(sizes) <= 256 * 1024 // 16


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
def test_later_calls_skip_tritons_dispatch(device, monkeypatch):
    weight = packed("int4", (32, 512))
    ready, x = for_kernels(weight), random(16, 512)
    first = [linear(x, ready, None, device, activations=kind) for kind in (None, "int8")]
    monkeypatch.setattr(launch, "launch", None)
    for M in (16, 9, 13):
        for kind, expected in zip((None, "int8"), first, strict=True):
            assert_same(linear(x[:M], ready, None, device, activations=kind), expected[:M])


def test_calls_that_differ_in_one_respect_share_no_launch(device, monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_RUNNERS", 3)
    weight, wide = packed("int4", (24, 256)), random(4, 528).to(device)
    ready, bias = for_kernels(weight).to(device), random(48).to(device)
    calls = [(wide[:2, :256], None), (wide[:3, :256], None), (wide[::2, :256], None)]
    calls += [(wide[:2, 1:257], None), (wide[:2, :256], bias[:24]), (wide[:2, :256], bias[::2])]
    for x, added in calls:
        assert_near(wp.linear(x, ready, added, backend="triton"), product(x, weight, added))
    assert len(dispatch.runners) <= 3


def test_two_streams_share_no_workspace(device):
    index = torch.empty(0, device=device).get_device()
    borrowed = [workspace.borrow(index, stream, 2, 64) for stream in (-1, -2, -1)]
    assert borrowed[0][0] is borrowed[2][0]
    assert len({tensor.data_ptr() for tensor in (*borrowed[0], *borrowed[1])}) == 4
    assert len(workspace.borrow(index, -1, 2, 3 << 20)[1]) >= 3 << 20


def test_counters_are_left_at_zero(device):
    check(packed("int4", (200, 1024)), 9, device, backends=["triton"])
    index = torch.empty(0, device=device).get_device()
    assert not workspace.borrow(index, workspace.stream_of(index), 2, 1)[0].any()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_it_launches_on_the_tensors_device():
    check(packed("int4", (64, 1024)), 2, torch.device("cuda:1"))
