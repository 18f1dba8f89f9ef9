"""Weights and activations for the matmul's tests. The oracle decodes the stored tensors."""

import torch

import weightpress as wp
from tests.support import assert_near, example
from weightpress.autotune.search import JunkAllocations
from weightpress.formats.registry import make_format

# One format for each storage and element.
LAYOUTS = [
    make_format(name, {})
    for name in (
        "int4",
        "int8-plain",
        "fp8",
        "sparse24",
        "bitmask",
        "rowwise",
        "sparse24+int8",
        "nvfp4",
        "mxfp4",
        "nf4",
        "sparse24+int4",
        "lossless",
    )
]


def packed(format, shape, dtype=torch.bfloat16, seed=0, **options):
    format = make_format(format, options) if isinstance(format, str) else format
    return wp.encode(example(format, shape, dtype, seed), format.name, **format.options)


def for_kernels(weight):
    """Prepared for the tensor cores, even on a CPU."""
    return wp.prepare(weight, backend="torch")


def random(*shape, dtype=torch.bfloat16, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def shuffled(shape, group_size=64):
    """Asymmetric int4 whose columns' groups are listed one by one."""
    plain = packed("int4", shape, group_size=group_size, symmetric=False)
    groups = torch.randperm(shape[1], generator=torch.Generator().manual_seed(0)) // group_size
    tensors = plain.tensors | {"weight_g_idx": groups.int()}
    return wp.from_tensors("int4", tensors, shape=shape, dtype=plain.dtype, **plain.options)


def product(x, weight, bias=None):
    y = x.cpu().double() @ wp.decode(weight, dtype=x.dtype).double().T
    return y if bias is None else y + bias.cpu().double()


def linear(x, ready, bias, device, backend="triton", **options):
    with JunkAllocations():
        bias = None if bias is None else bias.to(device)
        return wp.linear(x.to(device), ready.to(device), bias, backend=backend, **options).cpu()


def check(weight, M, device, dtype=None, backends=("torch", "triton")):
    (N, K), dtype = weight.shape, dtype or weight.dtype
    x, bias, ready = random(M, K, dtype=dtype), random(N, dtype=dtype) / 8, for_kernels(weight)
    for backend in backends:
        assert_near(linear(x, ready, bias, device, backend), product(x, weight, bias))
