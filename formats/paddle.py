"""PaddlePaddle's weight-only formats, as `paddle.nn.quant.weight_quantize` gives them.

weight  int8 [N, K] for 8 bits, [N/2, K] for `paddle-int4`, [K/2, N] for the two `w4` formats
scale   the weight's dtype, [N] or [ceil(K / group_size), N]
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch

from weightpress.autotune.space import Job
from weightpress.bits import cdiv
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.paddle_packer import HALVES, ROWS, PaddlePacker, k_multiple
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.common.validation import require_matrix, require_options
from weightpress.formats.int_packed import WIDTHS
from weightpress.quant.elements import INT
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.subnormal_scales import raise_if_clipped
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec, Tensors

if TYPE_CHECKING:
    from weightpress.kernels.codecs.paddle.layout import PaddleParams


@dataclass(frozen=True)
class PaddleScheme(Scheme):
    """Symmetric codes, with ties away from zero. The hint is each group's largest magnitude."""

    # How Paddle's kernel scales a weight: "cpu" is w / scale, "reciprocal" is w * (1 / scale),
    # and "cuda" is w / largest magnitude * largest code.
    rounding: str = "cpu"
    scale_dtype: torch.dtype | None = None  # None for the weight's

    def choose_qparams(self, weight: torch.Tensor) -> QParams:
        most, largest = self.element.max, self.granularity.abs_max(weight).float()
        nearest = self._scales(largest, self.scale_dtype or weight.dtype)
        scales = raise_if_clipped(nearest, largest, most)
        if scales.dtype == torch.float16:  # "cuda" divides by `largest`, which must fit the scale
            apart = (largest - nearest.float() * most).abs()
            coarse = apart > nearest.float() * (most / 16)
            largest = torch.where(coarse, scales.float() * most, largest)
        if weight.shape[1] and self.rounding == "cpu" and not self.granularity.columns:
            # Paddle starts its search for the largest from the first weight, sign of zero included.
            scales = torch.where(largest == 0, weight[:, :1], scales)
        return QParams(Spec.of(weight), scales, hint=largest if self.rounding == "cuda" else None)

    def _scales(self, largest: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return (largest / largest.new_full((1,), self.element.max)).to(dtype)

    def _quantize(self, w: torch.Tensor, qparams: QParams) -> torch.Tensor:
        most, scales, largest = self.element.max, qparams.scales.float(), qparams.hint
        if self.rounding == "cuda":
            if largest is not None:  # a solver may have replaced scales since
                current = self._scales(largest, qparams.scales.dtype) == scales
                largest = torch.where(current, largest, scales * most)
            ratio = w.float() / (scales * most if largest is None else largest) * most
        elif self.rounding == "reciprocal":
            ratio = w.float() * (torch.ones_like(scales) / scales)
        else:
            ratio = w.float() / scales
            if self.element.bits == 4:
                ratio = ratio.nan_to_num(-most, -most, -most)
        ratio = ratio.nan_to_num(most if self.element.bits == 8 else 0).clamp(-most, most)
        whole = ratio.trunc()
        return (whole + (2 * (ratio - whole)).trunc()).to(torch.int8)


class PaddleFormat(QuantizedFormat):
    arch: int = 80
    group_size: int | None = None
    rounding: str = "cpu"

    bits: ClassVar[int]
    bias: ClassVar[int]  # is added to a code before it is stored
    _arches: ClassVar[tuple[int, ...]] = (70, 75, 80, 86, 89, 90, 100)

    def __post_init__(self) -> None:
        require_options(
            self, arch=self._arches, group_size=(None, 64, 128), rounding=("cpu", "cuda")
        )

    @property
    def layout(self) -> str:
        """The order of the codes, as `PaddlePacker` and the kernels name it."""
        return "sm70" if self.arch == 70 else "sm75"

    @property
    def scheme(self) -> PaddleScheme:
        reciprocal = (self.rounding, self.bits, self.arch) == ("cuda", 4, 70)
        rounding = "reciprocal" if reciprocal else self.rounding
        return PaddleScheme(INT[self.bits], Granularity(1, self.group_size), rounding=rounding)

    def packer(self, weight: Spec) -> PaddlePacker:
        return PaddlePacker(self.scheme, weight, self.layout, self.bias)

    def check(self, weight: Spec) -> None:
        require_matrix(self, weight, HALVES)
        N, K = weight.shape
        for axis, size, step in ("N", N, ROWS), ("K", K, k_multiple(self.layout)):
            if size % step:
                raise InputError(
                    f"{self.name} with arch {self.arch} needs {axis} to be a multiple of {step}, "
                    f"got {axis} = {size}"
                )

    def fit(self, weight: Spec) -> Spec:
        (N, K), block = weight.shape, k_multiple(self.layout)
        dtype = weight.dtype if weight.dtype in HALVES else torch.float16
        return Spec((cdiv(N, ROWS) * ROWS, cdiv(K, block) * block), dtype)

    def _qparams(self, weight: QuantizedWeight) -> QParams | None:
        assert weight.scales is not None
        stored = Spec(weight.spec.shape, weight.scales.dtype)
        return super()._qparams(weight) if self.fit(stored) == stored else None

    def _fall_back(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        return WIDTHS[self.bits](group_size=self.group_size).from_quantized(weight)

    def kernel_params(self) -> "PaddleParams":
        """The format as its kernels see it."""
        from weightpress.kernels.codecs.paddle.layout import PaddleParams

        return PaddleParams(self.name, self.layout, self.bits, self.bias, self.group_size)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs.paddle.encode import encoder

        return encoder(self.kernel_params(), self.rounding, weight, lambda: self._allocate(weight))

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs.paddle.decode import decoder

        return decoder(self.kernel_params(), tensors, out)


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


class _W4(PaddleFormat):
    """The codes of `paddle-int4`, arranged for a matmul with 8-bit activations."""

    bits = 4
    _arches = PaddleFormat._arches[1:]


class PaddleW4A8(_W4):
    name = "paddle-w4a8"
    layout = "w4a8"
    bias = 0


class PaddleW4AFp8(_W4):
    name = "paddle-w4afp8"
    layout = "w4afp8"
    bias = 7
    variants = ({}, {"group_size": 128, "rounding": "cuda"})


class LlmInt8(PaddleFormat):
    """Plain int8 rows with fp32 scales. It is not registered: only `compat.paddle` offers it."""

    name = "llm.int8"
    layout = "plain"
    bits = 8
    bias = 0

    @property
    def scheme(self) -> PaddleScheme:
        return replace(super().scheme, scale_dtype=torch.float32)
