"""The jobs that `compile_only` builds. Their arguments arrive as JSON."""

import torch

import weightpress as wp
from tests.matmul.cases import for_kernels
from weightpress.autotune.space import Job
from weightpress.formats.registry import make_format
from weightpress.kernels.calibration import column_solve, scale_search
from weightpress.kernels.codecs import rowwise
from weightpress.kernels.codecs.paddle import repack as paddle_repack
from weightpress.kernels.embedding import rowwise_bag
from weightpress.kernels.embedding.lossless_lookup import job as lookup_job
from weightpress.kernels.embedding.quantized_lookup import job as quantized_job
from weightpress.kernels.gemm import launcher
from weightpress.kernels.pruning import block_norm
from weightpress.layouts.tensor_core.repacking import to_compute_layout
from weightpress.matmul.dispatch import bucket_of
from weightpress.matmul.jobs import matmul_job
from weightpress.quant.elements import ELEMENTS
from weightpress.specs import Spec
from weightpress.sweep import cases


def codec(name, options, shape, dtype):
    format = make_format(name, options)
    weight = format.example(Spec(tuple(shape), getattr(torch, dtype)), torch.manual_seed(0))
    return format.encoder(weight), format.decoder(format.encode(weight), weight.clone())


def mask(dtype, shape, block, zeros, square):
    data = torch.zeros(shape, dtype=getattr(torch, dtype))
    return [block_norm.masker(data, tuple(block), 2, zeros, square)]


def embedding(dtype, mode):
    table = torch.ones(4, 320, dtype=getattr(torch, dtype))
    tensors, indices = make_format("rowwise", {}).encode(table), torch.arange(4)
    weights = table[0, :4] if mode == "sum" else None
    bags = rowwise_bag.job(tensors, indices, indices, weights, mode, table)
    return bags, rowwise.decoder(tensors, table, indices)


def calibration(element, every_input):
    w, element = torch.ones(2, 128, 64), ELEMENTS[element]
    optional, steps = w if every_input else None, w[None, :, :2].contiguous()
    search = scale_search.job(element, w, w[:, :, 0], steps, steps if every_input else None, 64)
    return search, column_solve.job(element, w, torch.ones(2, 128, 128), w, optional, optional)


def lookup():
    ready = for_kernels(wp.encode(table := torch.ones(16, 320, dtype=torch.bfloat16), "lossless"))
    return [lookup_job(ready._parts, 16, torch.arange(16), table)]


def quantized_lookup(name):
    ready = for_kernels(wp.encode(table := torch.ones(16, 320, dtype=torch.bfloat16), name))
    return [quantized_job(ready._layout, ready._parts, torch.arange(16), table)]


def rearrange(name):
    pairs = torch.zeros(64, 64, dtype=torch.int8).T
    return [paddle_repack.repacker(make_format(name, {}).kernel_params(), pairs)]


def matmul(name, options, M, K, dtype, activations, N=4096, encoded=None):
    """The weight claims N rows, so that the configuration is that of a real layer. Nothing runs."""
    format, dtype = make_format(name, options), getattr(torch, dtype)
    weight = format.example(
        Spec((16, K), getattr(torch, encoded) if encoded else dtype), torch.manual_seed(0)
    )
    ready = for_kernels(wp.encode(weight, name, **options))
    layout = ready._layout._replace(N=N, stored=N - (ready._layout.stored < 16))
    x, bias = torch.empty(M, K, dtype=dtype), torch.empty(N, dtype=dtype)
    return [matmul_job(x, bias, ready._tensors, layout, activations, bucket_of(M))[0]]


def grouped(name, M):
    case = cases.Case(
        "matmul", make_format(name, {}), Spec((1536, 2048), torch.bfloat16), M, None, 8
    )
    return [cases.build(case, None).job]


def tuned(operation, name, activations):
    case = cases.Case(operation, make_format(name, {}), Spec((4096, 4096), torch.bfloat16))
    if operation == "matmul":
        return [cases.build(case._replace(M=16, activations=activations), None).job]
    return [cases.build(case._replace(weight=Spec((128, 4096), torch.bfloat16)), None).job]


def repack(name):
    format = make_format(name, {})
    packed = wp.encode(format.example(Spec((16, 256), torch.bfloat16), torch.manual_seed(0)), name)
    quantized = format.to_quantized(packed.tensors, packed._weight, False)

    def run(_):
        layout, parts = to_compute_layout(quantized, True)
        launcher.decode(layout, list(parts.values()), torch.bfloat16)

    return [Job(None, None, {}, list, run, [])]
