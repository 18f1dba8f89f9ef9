"""The contenders. Each turns a format and a weight into its own encode and decode calls.

A contender returns None for a format that it has no counterpart of, and imports its package only
when asked, so that a missing package becomes a row that says so.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import weightpress as wp
from bench import dfloat
from weightpress.checkpoint.dialects.compressed_tensors import config_groups as ct
from weightpress.checkpoint.dialects.compressed_tensors.formats import NAMES
from weightpress.formats.base import Format
from weightpress.formats.fp8 import Fp8
from weightpress.formats.int8_plain import Int8Plain
from weightpress.formats.int_packed import PackedInt
from weightpress.formats.microscaled import Microscaled
from weightpress.quant.granularity import Granularity
from weightpress.specs import Spec


class CodecCalls(NamedTuple):
    encode: Callable[[torch.Tensor], Any]
    decode: Callable[[Any], torch.Tensor] | None  # takes what `encode` returned
    timed: bool = True  # whether `encode` is timed


def weightpress(format: Format, weight: torch.Tensor) -> CodecCalls:
    return CodecCalls(
        lambda w: wp.encode(w, format.name, backend="triton", check_finite=False, **format.options),
        lambda packed: wp.decode(packed, backend="triton"),
    )


def compiled_reference(format: Format, weight: torch.Tensor) -> CodecCalls | None:
    if format.name in ("bitmask", "csr", "lossless"):
        return None  # their sizes depend on the data, which breaks them into many small graphs

    def decode(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        out = torch.empty_like(weight)
        format.decode(tensors, out)
        return out

    backend = "inductor" if weight.is_cuda else "eager"
    return CodecCalls(
        torch.compile(format.encode, dynamic=False, backend=backend),
        torch.compile(decode, dynamic=False, backend=backend),
    )


def compressed_tensors(format: Format, weight: torch.Tensor) -> CodecCalls | None:
    if name := {"bitmask": "BitmaskTensor", "sparse24": "Sparse24BitMaskTensor"}.get(format.name):
        import compressed_tensors as peer

        if (kind := getattr(peer, name, None)) is None:  # gone after 0.14
            return None
        return CodecCalls(kind.from_dense, lambda sparse: sparse.decompress().to(weight.device))
    if not isinstance(format, PackedInt | Int8Plain | Fp8):
        return None
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], **ct.describe_group(format, {}))
    compressor = BaseCompressor.get_value_from_registry(NAMES[format.name])
    height, width = _block(format.scheme.granularity, weight)
    shape = format.specs(Spec.of(weight))["weight_scale"].shape

    def encode(w: torch.Tensor) -> Any:
        cells = w.view(len(w) // height, height, -1, width)
        lo, hi = cells.amin((1, 3)).view(shape), cells.amax((1, 3)).view(shape)
        scale, zero = calculate_qparams(lo, hi, scheme.weights)
        state = {"weight": w, "weight_scale": scale, "weight_zero_point": zero}
        return compressor.compress(state, scheme)

    return CodecCalls(encode, lambda state: compressor.decompress(state, scheme)["weight"])


def torchao(format: Format, weight: torch.Tensor) -> CodecCalls | None:
    """torchao's nearest scheme, whose bytes differ from ours."""
    if isinstance(format, Microscaled):
        from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

        kind = torch.float4_e2m1fn_x2 if format.bits == 4 else torch.float8_e4m3fn
        to_mx = partial(mx_tensor.MXTensor.to_mx, elem_dtype=kind, block_size=32)
        quantize = nvfp4_tensor.NVFP4Tensor.to_nvfp4 if format.name == "nvfp4" else to_mx
        return CodecCalls(quantize, lambda tensor: tensor.dequantize(weight.dtype))
    if not isinstance(format, PackedInt | Int8Plain | Fp8) or format.bits not in (4, 8):
        return None
    from torchao import quantization as q

    block = _block(format.scheme.granularity, weight)
    if format.bits == 4:
        return CodecCalls(lambda w: q.Int4TilePackedTo4dTensor.from_hp(w, list(block)), None)
    granularity = {
        "tensor": q.PerTensor(),
        "block": q.PerBlock(block),
        "channel": q.PerRow(),
    }.get(format.options.get("strategy", ""), q.PerGroup(block[1]))
    mapping = q.MappingType.SYMMETRIC if format.scheme.symmetric else q.MappingType.ASYMMETRIC

    def encode(w: torch.Tensor) -> Any:
        if isinstance(format, Fp8):
            return q.Float8Tensor.from_hp(w, granularity=granularity)
        return q.Int8Tensor.from_hp(w, granularity, mapping)

    return CodecCalls(encode, lambda tensor: tensor.dequantize())


def bitsandbytes(format: Format, weight: torch.Tensor) -> CodecCalls | None:
    if format.name != "nf4":
        return None
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    encode = partial(quantize_4bit, blocksize=format.options["block_size"], quant_type="nf4")
    return CodecCalls(encode, lambda parts: dequantize_4bit(*parts))


def dfloat11(format: Format, weight: torch.Tensor) -> CodecCalls | None:
    if format.name != "lossless" or weight.numel() > dfloat.MOST_WEIGHTS:
        return None
    return CodecCalls(dfloat.encode, dfloat.decode, timed=False)


def masked_scatter(format: Format, weight: torch.Tensor) -> CodecCalls | None:
    """torch's own operators, with a byte of mask for each weight."""
    if format.name not in ("bitmask", "csr"):
        return None
    return CodecCalls(
        lambda w: (mask := w != 0, w.masked_select(mask)),
        lambda parts: torch.zeros_like(weight).masked_scatter_(*parts),
    )


def sparse_csr(format: Format, weight: torch.Tensor) -> CodecCalls | None:
    if format.name not in ("bitmask", "csr"):
        return None
    return CodecCalls(lambda w: w.to_sparse_csr(), lambda sparse: sparse.to_dense())


def index_select(format: Format, weight: torch.Tensor) -> CodecCalls | None:
    """`torch._rowwise_prune` itself takes only CPU tensors."""
    if format.name != "rowwise":
        return None
    return CodecCalls(
        lambda w: (rows := w.any(1).nonzero()[:, 0], w.index_select(0, rows)),
        lambda parts: torch.zeros_like(weight).index_copy_(0, *parts),
    )


def _block(granularity: Granularity, weight: torch.Tensor) -> tuple[int, int]:
    return granularity.rows or weight.shape[0], granularity.columns or weight.shape[1]


CONTENDERS: dict[str, Callable[[Format, torch.Tensor], CodecCalls | None]] = {
    "weightpress": weightpress,
    "torch.compile": compiled_reference,
    "compressed-tensors": compressed_tensors,
    "torchao": torchao,
    "bitsandbytes": bitsandbytes,
    "DFloat11": dfloat11,
    "masked_scatter": masked_scatter,
    "to_sparse_csr": sparse_csr,
    "index_select": index_select,
}
