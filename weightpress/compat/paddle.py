"""The weight-only calls of `paddle.nn.quant`, on torch tensors.

As in Paddle, a weight is [K, N] = [in, out], the transpose of torch's.
"""

from collections.abc import Mapping

import torch

from weightpress.backends import Backend, resolve_backend
from weightpress.errors import InputError
from weightpress.formats import paddle
from weightpress.formats.common.paddle_packer import HALVES
from weightpress.formats.common.validation import require_finite
from weightpress.formats.paddle import PaddleFormat
from weightpress.matmul import linear
from weightpress.ops import decode, encode_as, run_exact
from weightpress.packed import Packed, require_tensor, wrap
from weightpress.specs import Spec

__all__ = ["weight_dequantize", "weight_only_linear", "weight_quantize"]

_WEIGHT_ONLY = {"weight_only_int8": paddle.PaddleInt8, "weight_only_int4": paddle.PaddleInt4}
_REARRANGING = {"w4a8": paddle.PaddleW4A8, "w4afp8": paddle.PaddleW4AFp8}
_ALGORITHMS = {**_WEIGHT_ONLY, "llm.int8": paddle.LlmInt8, **_REARRANGING}


def weight_quantize(
    x: torch.Tensor,
    algo: str = "weight_only_int8",
    arch: int | None = None,
    group_size: int = -1,
    *,
    rounding: str = "cpu",
    backend: Backend = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """The stored codes and the scales of a weight [K, N] in float16 or bfloat16.

    "w4a8" and "w4afp8" instead rearrange int8 [K/2, N], two codes to a byte, and their scales are
    zeros with no meaning. `arch=None` means 80. `rounding` names the one of Paddle's kernels to
    match, "cpu" or "cuda", wherever `x` is.
    """
    x = require_tensor(x, "x")
    format = _format(_ALGORITHMS, algo, 80 if arch is None else arch, group_size, rounding)
    if algo in _REARRANGING:
        if x.ndim != 2 or x.dtype != torch.int8:
            raise InputError(f"{algo} needs x to be packed int8 [K/2, N], got {Spec.of(x)}")
        return _rearrange(format, x.T, backend), x.new_zeros(x.shape[1], dtype=torch.float32)
    if x.ndim != 2 or x.dtype not in HALVES:
        raise InputError(f"{algo} needs x to be [K, N] in bfloat16 or float16, got {Spec.of(x)}")
    tensors = encode_as(format, x.T, backend, check_finite=False).tensors
    if not tensors["scale"].isfinite().all():
        require_finite(algo, x)  # which names the place in Paddle's order of axes
    return tensors["weight"], tensors["scale"]


def weight_dequantize(
    x: torch.Tensor,
    scale: torch.Tensor,
    algo: str = "weight_only_int8",
    out_dtype: object = "float16",
    group_size: int = -1,
    *,
    arch: int = 80,
    backend: Backend = "auto",
) -> torch.Tensor:
    """The weight [K, N] that the results of `weight_quantize` stand for.

    As in Paddle, it has the dtype of `scale`, and `out_dtype` is ignored.
    """
    packed = _stored(x, scale, algo, arch, group_size)
    out = scale.new_empty(packed.shape[::-1])
    decode(packed, out=out.T, backend=backend)
    return out


def weight_only_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    weight_scale: torch.Tensor | None = None,
    weight_dtype: str = "int8",
    arch: int | None = None,
    group_size: int = -1,
    *,
    backend: Backend = "auto",
) -> torch.Tensor:
    """`x @ weight_dequantize(weight, weight_scale) + bias`, with no dense weight.

    It repacks the weight on every call. `wp.Linear` does that once.
    """
    if weight_dtype not in ("int8", "int4"):
        raise InputError(f"weight_dtype must be 'int8' or 'int4', got {weight_dtype!r}")
    algo = f"weight_only_{weight_dtype}"
    packed = _stored(weight, weight_scale, algo, 80 if arch is None else arch, group_size)
    return linear(x, packed, bias, backend=backend)


def _stored(codes: object, scale: object, algo: str, arch: int, group_size: int) -> Packed:
    codes, scale = require_tensor(codes, "the quantized weight"), require_tensor(scale, "the scale")
    format = _format(_WEIGHT_ONLY, algo, arch, group_size, "cpu")
    if codes.ndim != 2 or codes.dtype != torch.int8:
        raise InputError(f"{algo} needs 2-D int8 from weight_quantize, got {Spec.of(codes)}")
    if scale.dtype not in HALVES:
        raise InputError(f"{algo} needs scale in bfloat16 or float16, got {Spec.of(scale)}")
    shape = len(codes) * 8 // format.bits, codes.shape[1]
    return wrap(format, {"weight": codes, "scale": scale}, Spec(shape, scale.dtype))


def _format(
    known: Mapping[str, type[PaddleFormat]], algo: str, arch: int, group_size: int, rounding: str
) -> PaddleFormat:
    if not isinstance(algo, str) or algo not in known:
        raise InputError(f"algo must be {' or '.join(map(repr, known))}, got {algo!r}")
    if type(group_size) is not int or group_size not in (-1, 64, 128):
        raise InputError(f"group_size must be -1, 64 or 128, got {group_size!r}")
    group = None if group_size == -1 else group_size
    return known[algo](arch=arch, group_size=group, rounding=rounding)


def _rearrange(format: PaddleFormat, pairs: torch.Tensor, backend: str) -> torch.Tensor:
    """The stored form of int8 [N, K/2], which has each even column in a low nibble."""
    N, K = len(pairs), 2 * pairs.shape[1]
    format.check(weight := Spec((N, K), torch.float16))

    def reference() -> torch.Tensor:
        out, packer = pairs.new_empty(K // 2, N), format.packer(weight)
        for rows, cols in packer.tiles(pairs):
            tile = pairs[rows, cols.start // 2 : cols.stop // 2]
            codes = torch.stack([tile << 4, tile], 2).flatten(1) >> 4
            packer.write_codes({"weight": out}, rows, cols, codes)
        return out

    if resolve_backend(backend, pairs.device) == "torch" or not pairs.numel():
        return reference()
    from weightpress.kernels.codecs.paddle.repack import repacker

    return run_exact(repacker(format.kernel_params(), pairs), reference)
