"""PaddlePaddle's weight-only formats, as `paddle.nn.quant.weight_quantize` gives them.

weight  int8 [N, K] for 8 bits, [N/2, K] for `paddle-int4`, [K/2, N] for the two `w4` formats
scale   the weight's dtype, [N] or [ceil(K / group_size), N]
"""

from dataclasses import dataclass

import torch

from weightpress.formats.base import Shape
from weightpress.formats.common.paddle import PaddleFormat


@dataclass(frozen=True, kw_only=True)
class PaddleInt8(PaddleFormat):
    name = "paddle-int8"
    bits = 8
    bias = 128
    variants = (
        {},
        {"group_size": 128, "rounding": "cuda"},
        {"arch": 70},
        {"arch": 70, "group_size": 64},
    )


@dataclass(frozen=True, kw_only=True)
class PaddleInt4(PaddleFormat):
    name = "paddle-int4"
    bits = 4
    bias = 8
    variants = (
        {},
        {"group_size": 64},
        {"arch": 70, "rounding": "cuda"},
        {"arch": 70, "group_size": 128},
    )


@dataclass(frozen=True, kw_only=True)
class _W4(PaddleFormat):
    """The codes of `paddle-int4`, arranged for a matmul with 8-bit activations."""

    bits = 4
    _arches = PaddleFormat._arches[1:]

    @property
    def layout(self) -> str:
        return self.name.removeprefix("paddle-")

    def _label(self, N: int, K: int) -> Shape:
        return K // 2, N


@dataclass(frozen=True, kw_only=True)
class PaddleW4A8(_W4):
    name = "paddle-w4a8"
    bias = 0


@dataclass(frozen=True, kw_only=True)
class PaddleW4AFp8(_W4):
    name = "paddle-w4afp8"
    bias = 7
    variants = ({}, {"group_size": 128, "rounding": "cuda"})


@dataclass(frozen=True, kw_only=True)
class LlmInt8(PaddleFormat):
    """Plain int8 rows with fp32 scales. It is not registered: only `compat.paddle` offers it."""

    name = "llm.int8"
    bits = 8
    bias = 0

    @property
    def layout(self) -> str:
        return "plain"

    def _scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32
