"""`gptq`: AutoGPTQ's layout, filled by rounding to nearest. `common/gptq_awq.py` has the rest.

qweight  int32 [ceil(K b / 32), N]  each column is one stream of bits, lowest first
scales   in the weight's dtype
g_idx    int32 [K]                  each column's group, which `desc_act` shuffles

Version 1 takes 1 from each zero point. As in GPTQModel, that is one subtraction for the whole word,
so a zero point of 0 borrows from the next and nothing is lost; with 3 bits, each field wraps alone.
"""

from dataclasses import dataclass

import torch

from weightpress.bits import cdiv
from weightpress.formats.common.gptq_awq import GptqAwqFormat, GptqAwqPacker
from weightpress.formats.common.validation import require_options
from weightpress.quant.elements import INT
from weightpress.quant.granularity import Granularity
from weightpress.quant.scheme import QParams, Scheme
from weightpress.quant.subnormal_scales import FP16_ULP
from weightpress.specs import Spec, Tensors, require_range


class GptqScheme(Scheme):
    """AutoGPTQ's rounding, in fp32. The hint is each scale before it is rounded for storage."""

    def choose_qparams(self, weight: torch.Tensor) -> QParams:
        lo, hi = self.granularity.min_max(weight)
        lo, hi = lo.float().clamp(max=0), hi.float().clamp(min=0)
        if self.symmetric:
            hi = torch.maximum(-lo, hi)
            lo = -hi
        steps = hi.new_full((1,), self.element.max - self.element.min)
        scales, zeros = (hi - lo) / steps, None
        if weight.dtype == torch.float16:
            # The codes follow the exact scale, so a subnormal stored one shifts the whole group.
            # Where the two differ by a step over the range, one fp16 that holds it serves as both.
            stored = scales.half().float()
            excess = hi - lo - stored * steps
            holding = torch.where(excess > 0, stored + FP16_ULP, stored)
            scales = torch.where(excess.abs() >= stored, holding, scales)
        empty = scales.to(weight.dtype) == 0
        lo = lo.masked_fill(empty, -1)
        scales = torch.where(empty, steps.new_full((1,), 2) / steps, scales)
        if not self.symmetric:
            zeros = self.element.to_codes((-lo / scales).round() + self.element.min)
        return QParams(Spec.of(weight), scales.to(weight.dtype), zeros, hint=scales)

    def _quantize(self, w: torch.Tensor, qparams: QParams) -> torch.Tensor:
        """The peer's quantizer rounds the weight, and its packer finds the code once more."""
        stored, exact, low = qparams.scales, qparams.hint, self.element.min
        scale = stored.float()
        if exact is not None:  # a solver may have replaced scales since
            scale = torch.where(exact.to(stored.dtype) == stored, exact, scale)
        zero = -low if qparams.zeros is None else qparams.zeros.float() - low  # unsigned
        code = ((w / scale).round() + zero).clamp(0, self.element.max - low)
        total = (scale * (code - zero)).to(stored.dtype) + zero * scale
        code = torch.where(total.isfinite(), (total / stored).round(), code)
        return self.element.to_codes(code.add_(low))


@dataclass(frozen=True)
class GptqPacker(GptqAwqPacker):
    version: int

    layout = "gptq"

    def specs(self) -> dict[str, Spec]:
        N, K = self.weight.shape
        return {
            "qweight": Spec((cdiv(K * self.bits, 32), N), torch.int32),
            **self._table_specs(self.weight.dtype),
            "g_idx": Spec((K,), torch.int32),
        }

    def _streams(self, tensors: Tensors) -> torch.Tensor:
        return tensors["qweight"].T

    def write_qparams(self, tensors: Tensors, qparams: QParams) -> None:
        super().write_qparams(tensors, qparams)
        K, size = self.weight.shape[1], self.scheme.granularity.columns
        if qparams.groups is None:
            torch.arange(K, out=tensors["g_idx"]).floor_divide_(size or K or 1)
        else:
            tensors["g_idx"].copy_(qparams.groups)

    @property
    def _ones(self) -> int:
        """What a word of zero points lacks: in version 1, a 1 in each field."""
        return 0xFFFFFFFF // ((1 << self.bits) - 1) * (self.version == 1)

    def _pack_zeros(self, zeros: torch.Tensor) -> torch.Tensor:
        if self.bits == 3:
            return self.to_words(self._wrap(zeros - int(self.version == 1)))
        return self.to_words(zeros) - self._ones

    def _unpack_zeros(self, words: torch.Tensor) -> torch.Tensor:
        if self.bits == 3:
            return self._wrap(super()._unpack_zeros(words) + int(self.version == 1))
        return super()._unpack_zeros(words + self._ones)

    def _wrap(self, zeros: torch.Tensor) -> torch.Tensor:
        return (zeros + self.offset) % (2 * self.offset) - self.offset


class Gptq(GptqAwqFormat):
    symmetric: bool = True
    version: int = 1

    name = "gptq"
    _remedy = "Scale the weight down"
    variants = (
        {},
        {"bits": 2, "group_size": 16, "symmetric": False},
        {"bits": 3, "group_size": 32, "symmetric": False},
        {"bits": 8, "group_size": None, "symmetric": False, "version": 2},
    )

    def __post_init__(self) -> None:
        require_options(self, bits=(2, 3, 4, 8), symmetric=(True, False), version=(1, 2))
        super().__post_init__()

    @property
    def scheme(self) -> Scheme:
        return GptqScheme(INT[self.bits], Granularity(1, self.group_size), self.symmetric)

    def packer(self, weight: Spec) -> GptqPacker:
        return GptqPacker(self.scheme, weight, self.version)

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        super().validate(tensors, weight)
        require_range(f"{self}: g_idx", tensors["g_idx"], range(len(tensors["scales"])))
        return tensors
