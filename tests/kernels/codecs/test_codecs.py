"""Every registered format's kernels against its reference, bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

import weightpress as wp
from tests import vectors
from tests.support import (
    DEFAULTS,
    FLOATS,
    VARIANTS,
    assert_kernels_match,
    assert_same,
    awkward,
    decode,
    encode,
    example,
    label,
    moved,
    sample,
)
from weightpress.autotune.search import JunkAllocations
from weightpress.kernels.common import launch
from weightpress.ops import decode_job, encode_job

LAYOUTS = {
    "contiguous": lambda w: w,
    "transposed": lambda w: w.T.contiguous().T,
    "padded": lambda w: torch.cat([w, w.new_ones(len(w), 16)], 1)[:, : w.shape[1]],
    "offset": lambda w: torch.cat([w.new_ones(1), w.flatten()])[1:].view(w.shape),
    "stepped": lambda w: torch.stack([w, torch.ones_like(w)], 2)[:, :, 0],
    "broadcast": lambda w: w[:1].expand(w.shape),
}


@pytest.mark.parametrize("path", vectors.PATHS, ids=vectors.name)
def test_vectors(path, device):
    vectors.check(path, "triton", device)


@pytest.mark.parametrize(
    ("format", "dtype"),
    sample(DEFAULTS, FLOATS, 1) + sample([f for f in VARIANTS if f not in DEFAULTS], FLOATS, 3),
)
def test_awkward_values(format, dtype, device):
    assert_kernels_match(format, awkward(format, (22, 256), dtype), device)


SHAPES = [(1, 1), (131, 7), (3, 576), (130, 131), (5, 1000), (2, 5120), (1, 32768), (2, 32801)]


@pytest.mark.parametrize(("format", "shape"), sample(VARIANTS, SHAPES, 7, slow=3))
def test_shapes(format, shape, device):
    assert_kernels_match(format, example(format, shape), device)


@pytest.mark.parametrize("format", VARIANTS, ids=label)
def test_empty(format, device):
    for shape in [(0, 0), (0, 64), (5, 0)]:
        assert_kernels_match(format, example(format, shape), device)


@pytest.mark.parametrize(("format", "layout"), sample(VARIANTS, list(LAYOUTS)[1:], 8))
def test_strides(format, layout, device):
    weight = LAYOUTS[layout](example(format, (9, 256)))
    assert_kernels_match(format, weight, device)
    if layout != "broadcast":
        packed, out = encode(format, weight, "torch"), LAYOUTS[layout](torch.ones_like(weight))
        actual = moved(LAYOUTS[layout](torch.ones_like(weight)), device)
        assert wp.decode(packed.to(device), out=actual, backend="triton") is actual
        wp.decode(packed, out=out, backend="torch")
        assert_same(actual, wp.decode(packed))
        assert actual.untyped_storage().tolist() == out.untyped_storage().tolist()  # and the gaps


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_random_shapes_strides_and_dtypes(format, device, full):
    @settings(max_examples=100 if full else 3)
    @given(
        st.sampled_from([f for f in VARIANTS if f.name == format.name]),
        st.tuples(
            st.integers(1, 40), st.integers(1, 400) | st.integers(1, 12).map(lambda n: 32 * n)
        ),
        st.sampled_from(FLOATS),
        st.sampled_from(list(LAYOUTS)),
        st.integers(0, 1000),
    )
    def check(variant, shape, dtype, layout, seed):
        assert_kernels_match(variant, LAYOUTS[layout](awkward(variant, shape, dtype, seed)), device)

    check()


@pytest.mark.parametrize(("format", "dtype"), sample(DEFAULTS, FLOATS[1:], 2))
def test_decoding_to_another_dtype(format, dtype, device):
    packed = encode(format, awkward(format, (22, 256), torch.bfloat16), "torch")
    decoded = decode(packed.to(device), "triton", dtype=dtype)
    assert_same(decoded, decode(packed, "torch", dtype=dtype))
    assert_same(decoded, wp.decode(packed, dtype=torch.float32).to(dtype))  # one rounding


@pytest.mark.parametrize(("format", "shape"), sample(VARIANTS, [(9, 1024), (17, 300)], 9))
def test_every_configuration_gives_the_same_bytes(format, shape, device, full):
    weight = awkward(format, shape, torch.bfloat16).to(device)
    jobs = encode_job(format, weight), decode_job(format, format.encode(weight), weight.clone())
    for job, check in jobs:
        candidates = job.candidates()
        assert len(candidates) > 1
        for config in candidates if full else (candidates[1], candidates[-1]):
            with JunkAllocations():
                assert check(config), (job.problem.kernel, config)


@pytest.mark.parametrize(("format", "shape"), sample(VARIANTS, [(9, 256), (5, 131)], 5))
def test_64_bit_indices(format, shape, device, monkeypatch):
    monkeypatch.setattr(launch, "INT32_SAFE", 0)
    assert_kernels_match(format, example(format, shape), device)


@pytest.mark.parametrize("format", DEFAULTS, ids=label)
def test_offsets_beyond_2_to_the_31(format, device):
    # Only the few rows of this 4 GiB are ever touched.
    weight = example(format, (3, 256))
    strides = (2**31 // (len(weight) - 1) // 256 * 256 + 256, 1)
    spread = torch.empty_strided(weight.shape, strides, dtype=weight.dtype, device=device)
    packed = encode(format, spread.copy_(weight), "triton")
    assert_same(packed.tensors, encode(format, weight, "torch").tensors)
    wp.decode(packed, out=spread.zero_(), backend="triton")
    assert_same(spread.clone(), wp.decode(packed.to("cpu"), backend="torch"))


class LargeOperations(TorchDispatchMode):
    """Records each torch operation on more than `limit` elements, but allocation and views."""

    def __init__(self, limit):
        super().__init__()
        self.limit, self.seen = limit, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        allocates = func.overloadpacket.__name__.startswith(("new_", "empty"))
        touched = tree_leaves(result if allocates else (args, kwargs, result))
        large = any(isinstance(t, torch.Tensor) and t.numel() > self.limit for t in touched)
        if large and not func.is_view and "empty" not in func.name():
            self.seen.append(func.name())
        return result


@pytest.mark.parametrize(("format", "layout"), sample(VARIANTS, ["contiguous", "transposed"], 3))
def test_torch_does_none_of_the_work(format, layout, device, monkeypatch):
    interpret = GridExecutor.__call__

    def unwatched(*args, **kwargs):  # the interpreter itself copies every argument
        with _disable_current_modes():
            return interpret(*args, **kwargs)

    monkeypatch.setattr(GridExecutor, "__call__", unwatched)
    weight = moved(LAYOUTS[layout](example(format, (22, 256))), device)
    for backend in ("triton", "torch"):
        with LargeOperations(weight.numel() // 16) as mode:
            packed = wp.encode(weight, format.name, backend=backend, **format.options)
            wp.decode(packed, backend=backend)
        assert bool(mode.seen) == (backend == "torch"), mode.seen
