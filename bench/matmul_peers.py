"""The matmul's contenders. Each turns a case into a function of x that holds its own weight.

A contender returns None for a case that it has no counterpart of. A peer quantizes and repacks for
itself, and the quantization of activations counts towards its time.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

import weightpress as wp
from bench import dfloat, gemlite_layers
from weightpress.formats.base import Format

Multiply = Callable[[torch.Tensor], torch.Tensor]


class MatmulCase(NamedTuple):
    format: Format
    activations: str | None
    weight: torch.Tensor
    packed: wp.Packed

    @property
    def bits(self) -> int:
        return getattr(self.format, "bits", 0)

    @property
    def group(self) -> int:
        return self.format.options.get("group_size") or 0


def cublas(case: MatmulCase) -> Multiply:
    return partial(torch.nn.functional.linear, weight=case.weight.clone())


def weightpress(case: MatmulCase) -> Multiply:
    ready = wp.prepare(case.packed, backend="triton")
    return lambda x: wp.linear(x, ready, activations=case.activations, backend="triton")


def humming(case: MatmulCase) -> Multiply | None:
    if not case.bits or case.format.name in ("mxfp8", "nf4"):
        return None
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    names = {"int8": "int8", "fp8": "float8e4m3"}
    code = names.get(case.format.name, f"int{case.bits}")
    scheme: dict[str, object] = {"dtype": code, "group_size": case.group}
    if case.format.name == "awq":
        scheme["has_zero_point"] = True
    if case.format.name == "mxfp4":
        scheme = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    if case.format.name == "nvfp4":
        scheme = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3"}
        scheme["scale_2_type"] = "tensor"
    layer: Any = HummingLayer(
        shape_n=case.weight.shape[0],
        shape_k=case.weight.shape[1],
        weight_config=scheme,
        input_config={"dtype": names[case.activations]} if case.activations else None,
        torch_dtype=case.weight.dtype,
    ).to(case.weight.device)
    layer.load_from_unquantized(case.weight)
    layer.transform()

    # Left to itself, Humming would compile the kernel of every range of M at the first call.
    @cache
    def config(M: int) -> str:
        return json.dumps(get_heuristics_config(layer.humming_config, M))

    return lambda x: layer(x, tuning_config=config(len(x)))


def gemlite(case: MatmulCase) -> Multiply | None:
    if (case.format.name, case.activations) not in gemlite_layers.CASES:
        return None
    layer = gemlite_layers.layer(case.weight, case.packed, case.activations)
    return lambda x: layer(x)


def int4pack(case: MatmulCase) -> Multiply | None:
    if case.activations or case.format.name != "int4" or not case.weight.is_cuda:
        return None
    codes, scales, _ = gemlite_layers.integer_codes(case.packed)
    tiled = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    table = torch.stack([scales.T, torch.zeros_like(scales.T)], 2).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, tiled, case.group, table)


def bitsandbytes(case: MatmulCase) -> Multiply | None:
    if case.format.name != "nf4":
        return None
    from bitsandbytes import functional, matmul_4bit

    codes, state = functional.quantize_4bit(case.weight, blocksize=64, quant_type="nf4")
    return lambda x: matmul_4bit(x, codes.t(), quant_state=state)


def dfloat11(case: MatmulCase) -> Multiply | None:
    if case.format.name != "lossless" or case.weight.numel() > dfloat.MOST_WEIGHTS:
        return None
    layer = dfloat.encode(case.weight)
    return lambda x: x @ dfloat.decode(layer).T


def _compiled(function: Multiply, case: MatmulCase) -> Multiply:
    return torch.compile(function, dynamic=False) if case.weight.is_cuda else function


def scaled_mm(case: MatmulCase) -> Multiply | None:
    if (case.format.name, case.activations) != ("fp8", "fp8") or not case.weight.is_cuda:
        return None
    codes, scales = case.packed.tensors["weight"].clone(), case.packed.tensors["weight_scale"]
    scales = scales.float().T.contiguous()

    def multiply(x: torch.Tensor) -> torch.Tensor:
        scale = x.abs().amax(1, keepdim=True).float() / 448
        return torch._scaled_mm(
            (x / scale).to(codes.dtype), codes.T, scale, scales, None, None, x.dtype
        )

    return _compiled(multiply, case)


def int_mm(case: MatmulCase) -> Multiply | None:
    if (case.format.name, case.activations) != ("int8-plain", "int8"):
        return None
    codes, scales = case.packed.tensors["weight"].clone(), case.packed.tensors["weight_scale"]

    def multiply(x: torch.Tensor) -> torch.Tensor:
        scale = x.abs().amax(1, keepdim=True).float() / 127
        padding = (0, 0, 0, max(32 - len(x), 0))  # `_int_mm` needs more than 16 rows
        rounded = torch.nn.functional.pad((x / scale).round().to(torch.int8), padding)
        return (torch._int_mm(rounded, codes.T)[: len(x)] * scale * scales.T).to(x.dtype)

    return _compiled(multiply, case)


def cusparselt(case: MatmulCase) -> Multiply | None:
    if case.format.name != "sparse24" or not case.weight.is_cuda:
        return None
    sparse: Any = torch.sparse.semi_structured.SparseSemiStructuredTensorCUSPARSELT
    return partial(torch.nn.functional.linear, weight=sparse.from_dense(case.weight))


def cusparse(case: MatmulCase) -> Multiply | None:
    if case.format.name not in ("bitmask", "csr") or not case.weight.is_cuda:
        return None
    csr = wp.encode(case.weight, "csr").tensors
    sparse = torch.sparse_csr_tensor(
        csr["row_offsets"], csr["column_indices"], csr["values"], case.weight.shape
    )
    return lambda x: (sparse @ x.T).T


CONTENDERS: dict[str, Callable[[MatmulCase], Multiply | None]] = {
    "cuBLAS": cublas,
    "weightpress": weightpress,
    "Humming": humming,
    "GemLite": gemlite,
    "_weight_int4pack_mm": int4pack,
    "bitsandbytes": bitsandbytes,
    "DFloat11": dfloat11,
    "_scaled_mm": scaled_mm,
    "_int_mm": int_mm,
    "cuSPARSELt": cusparselt,
    "cuSPARSE": cusparse,
}
