"""Helpers that several test modules use."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import weightpress as wp
from weightpress.autotune.search import JunkAllocations
from weightpress.bits import as_integers
from weightpress.formats.fp8 import Fp8
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.int8_plain import Int8Plain
from weightpress.formats.int_packed import PackedInt
from weightpress.formats.registry import FORMATS, all_variants
from weightpress.specs import Spec

ROOT = Path(__file__).parent.parent
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
VARIANTS = all_variants()
SCALED = [format for format in VARIANTS if isinstance(format, PackedInt | Int8Plain | Fp8)]
DEFAULTS = [cls() for cls in FORMATS.values()]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def label(value):
    """A test id without spaces."""
    if isinstance(value, tuple) and hasattr(value[0], "options"):
        return "-".join(map(label, value))
    if hasattr(value, "options"):
        return "-".join([value.name, *map(str, value.options.values())])
    return str(value).removeprefix("torch.").replace(" ", "")


def sample(formats, cases, share, slow=0):
    """Every (format, case). Without --full only one in `share` runs, a different one by format.

    The interpreter leaves the last `slow` cases to --full.
    """
    quick = len(cases) - slow * INTERPRETED
    return [
        pytest.param(
            format,
            case,
            id=f"{label(format)}-{label(case)}",
            marks=[pytest.mark.full] if (i + j) % share or j >= quick else [],
        )
        for i, format in enumerate(formats)
        for j, case in enumerate(cases)
    ]


def width(format, K):
    """K, or for GGUF's blocks the next that they divide."""
    return K + -K % format.group if isinstance(format, GgufFormat) else K


def example(format, shape, dtype=torch.bfloat16, seed=0):
    return format.example(Spec(shape, dtype), torch.Generator().manual_seed(seed))


def awkward(format, shape, dtype, seed=0):
    """An example whose rows hold zeros, ties, outliers, subnormals and extreme magnitudes."""
    shape, dtype = format.fit(Spec(shape, dtype))
    weight = example(format, shape, torch.float32, seed).float()
    info, K = torch.finfo(dtype), shape[1]
    if format.name == "awq" or isinstance(format, GgufFormat):  # which have float16 scales
        info = torch.finfo(torch.float16)
    generator = torch.Generator().manual_seed(seed)
    halves = torch.randint(-15, 16, (K,), generator=generator) / 2
    changes = [
        lambda row: row,
        lambda row: row * 0,  # keeps the signs
        lambda row: halves * (row != 0),
        lambda row: row.abs(),
        lambda row: -row.abs(),
        lambda row: row * 200 * info.smallest_normal * info.eps,
        lambda row: row * 50 * info.smallest_normal,
        lambda row: row * info.max,
        lambda row: row * 2.0 ** torch.randint(-40, 12, (K,), generator=generator),
        lambda row: torch.where(halves == 3, row * info.max, row * info.smallest_normal),
        lambda row: (row != 0) * 0.3,
    ]
    for n in range(shape[0]):
        weight[n] = changes[(n + seed) % len(changes)](weight[n])
    return weight.to(dtype)


def assert_same(actual, expected, what="tensor"):
    """Bit for bit, so that NaN and -0.0 count. Takes two tensors or two dicts of them."""
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected)
        for name in expected:
            assert_same(actual[name], expected[name], name)
        return
    assert Spec.of(actual) == Spec.of(expected), what
    a, b = as_integers(actual.cpu()), as_integers(expected.cpu())
    wrong = (a != b).nonzero()
    assert not len(wrong), (
        f"{what}: {len(wrong)} of {a.numel()} differ, first at {wrong[0].tolist()}"
    )


def assert_near(actual, expected):
    """Each row of a product is within its dtype's limit of the float64 one."""
    limit = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-5}[actual.dtype]
    assert actual.shape == expected.shape
    errors, sizes = (actual.cpu().double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (errors <= limit * sizes).all(), (errors / sizes).max()


def encode(format, weight, backend):
    with JunkAllocations():
        return wp.encode(weight, format.name, backend=backend, **format.options)


def decode(packed, backend, **arguments):
    with JunkAllocations():
        return wp.decode(packed, backend=backend, **arguments)


def moved(tensor, device):
    """On `device` with the same strides and offset, which `.to` would not keep."""
    if tensor.device.type == device.type:
        return tensor
    storage = tensor.untyped_storage().to(device=device)
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def assert_kernels_match(format, weight, device):
    """Both kernels against the reference on the CPU, which is the authority."""
    expected = encode(format, weight, "torch")
    assert_same(encode(format, moved(weight, device), "triton").tensors, expected.tensors)
    assert_same(decode(expected.to(device), "triton"), decode(expected, "torch"), "decoded")


def run_python(*args, env=None, **keywords):
    """A fresh interpreter in the repository's root, with no Triton interpreter unless asked."""
    inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, args)]
    environment = {**inherited, **(env or {})}
    return subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False, **keywords
    )
