"""Quantization schemes: how weights become codes and scales, and codes become weights again.

A solver needs only a scheme, and any quantized format then stores the result:

    qparams = scheme.choose_qparams(weight)
    for k in range(K):
        codes[:, k : k + 1] = scheme.quantize(weight[:, k : k + 1], qparams, left=k)
        rounded = scheme.dequantize(codes[:, k : k + 1], qparams, left=k)
        ...  # spread the error over the later columns
    format, tensors = format.from_quantized(QuantizedWeight.from_codes(scheme, codes, qparams))

Divisors are tensors, because on a GPU torch turns division by a Python number into a
multiplication, which rounds differently.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from weightpress.errors import InputError
from weightpress.quant.elements import ElementType, scale_values
from weightpress.quant.granularity import Granularity
from weightpress.quant.subnormal_scales import raise_if_clipped
from weightpress.specs import Spec


class QParams(NamedTuple):
    """The quantization parameters of one weight, which is `(code - zero) * scale / global_scale`.

    `scales`, `zeros` and `hint` are tables of the scheme's `granularity.table_shape`.
    """

    weight: Spec  # of the dense weight
    scales: torch.Tensor  # as stored: floats, or uint8 if the scheme has `byte_scales`
    zeros: torch.Tensor | None = None  # int8, signed as the codes are. None stands for 0
    global_scale: torch.Tensor | None = None  # float32 [1]
    groups: torch.Tensor | None = None  # int64 [K]: each column's group, if not in order
    hint: torch.Tensor | None = None  # what some peers' rounding reads besides; never stored


@dataclass(frozen=True)
class Scheme:
    """An element type and a granularity, with scales from each group's least and greatest weight.

    This class rounds as compressed-tensors' eager encoder does: each step is computed in fp32 and
    rounded to the weight's dtype, and every one of those roundings changes bytes. A peer that
    rounds otherwise has a subclass beside its format, with `choose_qparams` and `_quantize`.
    """

    element: ElementType
    granularity: Granularity
    symmetric: bool = True

    byte_scales: ClassVar[str] = ""  # "e8m0" or "e4m3", if the scales are uint8

    def choose_qparams(self, weight: torch.Tensor) -> QParams:
        """The parameters with which a weight [N, K] is rounded to nearest."""
        low, high, zeros = self.element.min, self.element.max, None
        if self.symmetric:
            scales = _scales(self.granularity.abs_max(weight), (high - low) / 2)
        else:
            lo, hi = self.granularity.min_max(weight)
            lo, hi = lo.clamp(max=0), hi.clamp(min=0)
            scales = _scales(hi - lo, high - low)
            zeros = self.element.to_codes((low - lo / scales).nan_to_num(0))
        scales = scales.masked_fill(scales == 0, torch.finfo(scales.dtype).eps)
        return QParams(Spec.of(weight), scales, zeros)

    def quantize(
        self, tile: torch.Tensor, qparams: QParams, top: int = 0, left: int = 0
    ) -> torch.Tensor:
        """The codes of a 2-D tile of weights, which starts at row `top` and column `left`."""
        return self._quantize(*self._align(tile, qparams, top, left)).flatten(1)

    def dequantize(
        self, codes: torch.Tensor, qparams: QParams, top: int = 0, left: int = 0
    ) -> torch.Tensor:
        """The fp32 weights that a tile of codes stands for, placed as in `quantize`."""
        values, qparams = self._align(self.element.to_values(codes), qparams, top, left)
        if qparams.zeros is not None:
            values -= qparams.zeros.float()
        return values.mul_(self._scale_values(qparams)).flatten(1)

    def check_groups(self, groups: torch.Tensor | None) -> None:
        """Raise if columns are listed by group, but the granularity has no groups within rows."""
        if groups is not None and self.granularity != Granularity(1, self.granularity.columns):
            raise InputError("groups need a scheme with scales of its own for each row")

    def _quantize(self, w: torch.Tensor, qparams: QParams) -> torch.Tensor:
        """Codes, from weights and parameters that broadcast against each other."""
        scaled = w / qparams.scales
        if qparams.zeros is not None:
            scaled += qparams.zeros.to(scaled.dtype)
        return self.element.to_codes(scaled)

    def _scale_values(self, qparams: QParams) -> torch.Tensor:
        scales = scale_values(qparams.scales, self.byte_scales)
        return scales if qparams.global_scale is None else scales / qparams.global_scale

    def _align(
        self, tile: torch.Tensor, qparams: QParams, top: int, left: int
    ) -> tuple[torch.Tensor, QParams]:
        """A view of the tile as [rows, runs, weights that share], and tables [rows, runs, 1]."""
        weight, scales, zeros, global_scale, groups, hint = qparams
        self.check_groups(groups)
        K, rows, right = weight.shape[1], slice(top, top + len(tile)), left + tile.shape[1]
        run = math.gcd(self.granularity.group_size(K) or 0, left, right) or 1
        run = run if groups is None else 1

        def spread(table: torch.Tensor) -> torch.Tensor:
            if groups is None:
                return self.granularity.look_up(table, rows, slice(left, right, run), K)[:, :, None]
            index = groups[left:right].long().expand(len(tile), -1)
            return table[rows].gather(1, index)[:, :, None]

        zeros, hint = (None if table is None else spread(table) for table in (zeros, hint))
        aligned = QParams(weight, spread(scales), zeros, global_scale, None, hint)
        return tile.view(len(tile), tile.shape[1] // run, run), aligned


def _scales(extents: torch.Tensor, steps: float) -> torch.Tensor:
    return raise_if_clipped(extents / extents.new_full((1,), steps), extents, steps)
