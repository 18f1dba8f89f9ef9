"""Refuses an encoding whose error is far beyond the one that its format usually has."""

import functools
import math

import torch

from weightpress.bits import tiles
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.quantized import QuantizedFormat
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.stacked import Stacked
from weightpress.quant.scheme import Scheme

_TIMES_USUAL = 4
# Outliers take sound layers this far even in 8 bits, and further with one scale for the tensor.
_ALWAYS_ACCEPTED = 0.1
_ALWAYS_ACCEPTED_PER_TENSOR = 0.25
_NEGLIGIBLE = 1e-30  # the norm of a dead layer, which no format needs to hold
_REMEDY = "ignore this tensor, or give it a format with more bits or smaller groups"


def require_usual_error(format: Format, decoded: torch.Tensor, source: torch.Tensor) -> None:
    """Raise if `decoded` is too far from `source`. This reads from the device once."""
    if not isinstance(format, QuantizedFormat | Stacked | GgufFormat) or not source.numel():
        return
    usual = _usual_error(format.scheme, source.shape[1])
    lost = (1 + usual) / 2  # halfway to all zeros
    accepted = _ALWAYS_ACCEPTED if format.scheme.granularity.rows else _ALWAYS_ACCEPTED_PER_TENSOR
    limit = min(max(_TIMES_USUAL * usual, accepted), lost)

    difference, size, lost_rows, rows = _compare(decoded, source, lost, torch.float32)
    if not (difference < 1e15 and 1e-15 < size < 1e15):  # their squares are beyond fp32
        difference, size, lost_rows, rows = _compare(decoded, source, lost, torch.float64)
    if not math.isfinite(difference):
        raise InputError(
            f"its largest weights lie so near the limit of their dtype that {format.name} "
            "would decode them as infinity; ignore this tensor, or use a wider dtype"
        )
    if size < _NEGLIGIBLE:
        return
    if difference > limit * size:
        raise InputError(
            f"{format} would change it by {difference / size:.0%}, where {usual:.1%} is usual and "
            f"{limit:.0%} is the most that is accepted; {_REMEDY}"
        )
    if 4 * lost_rows > 3 * rows:  # a few loud rows can hide that in the norm of the whole
        raise InputError(
            f"{format} would lose {lost_rows:.0f} of its {rows:.0f} nonzero rows, which are too "
            f"small beside its largest weights; {_REMEDY}"
        )


@functools.cache
def _usual_error(scheme: Scheme, K: int) -> float:
    """The relative error for normally distributed rows of K weights."""
    generator, shape = torch.Generator("cpu").manual_seed(0), (4 + 4096 // K, K)
    sample = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    qparams = scheme.choose_qparams(sample)
    rounded = scheme.dequantize(scheme.quantize(sample, qparams), qparams)
    return float((rounded - sample).norm() / sample.norm())


def _compare(
    decoded: torch.Tensor, source: torch.Tensor, lost: float, dtype: torch.dtype
) -> list[float]:
    """The norms of the error and of `source`, the rows off by over `lost`, and the nonzero rows."""
    norms = source.new_zeros((2, len(source)), dtype=dtype)
    for rows, cols in tiles(source):
        tile = source[rows, cols]
        for total, part in zip(norms, (decoded[rows, cols] - tile, tile), strict=True):
            total[rows] = total[rows].hypot(torch.linalg.vector_norm(part, dim=1, dtype=dtype))
    errors, sizes = norms
    counts = torch.stack([errors > lost * sizes, sizes > 0]).sum(1, dtype=dtype)
    return torch.cat([torch.linalg.vector_norm(norms, dim=1), counts]).tolist()
