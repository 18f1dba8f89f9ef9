"""What `compress`, `decompress`, `convert`, `inspect` and `verify` return."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from weightpress.bits import same_bits, tiles
from weightpress.planning.plan import ModelWeight
from weightpress.specs import FLOATS, dtype_name

# Called with the bytes of dense weights done so far, and their total.
Progress = Callable[[int, int], object]


@dataclass(frozen=True)
class TensorReport:
    """One tensor of the dense model."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    format: str | None  # None: stored dense
    options: dict[str, Any]
    nbytes: int  # as stored
    dense_nbytes: int
    reason: str | None = None  # why `compress` left it dense
    error: float | None = None  # norm(decoded - source) / norm(source)
    problem: str | None = None  # why it fails `verify`
    # After calibration: the relative error of the layer's output, and what rounding would give.
    output_error: float | None = None
    rounding_output_error: float | None = None


@dataclass(frozen=True)
class Report:
    tensors: tuple[TensorReport, ...]
    backend: str | None = None  # None: nothing was computed
    device: str | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    kl: float | None = None  # after calibration: from the original, on samples kept out of the fit

    @property
    def ok(self) -> bool:
        """False if `verify` found a problem."""
        return not any(tensor.problem for tensor in self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def dense_nbytes(self) -> int:
        return sum(tensor.dense_nbytes for tensor in self.tensors)

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON, in which an error that is not finite becomes a string."""
        content = dataclasses.asdict(self)
        for tensor in content["tensors"]:
            if tensor["error"] is not None and not math.isfinite(tensor["error"]):
                tensor["error"] = str(tensor["error"])
        return {"ok": self.ok, "nbytes": self.nbytes, "dense_nbytes": self.dense_nbytes, **content}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Report":
        """The inverse of `to_dict`, for errors that are finite."""
        rows = (TensorReport(**row | {"shape": tuple(row["shape"])}) for row in content["tensors"])
        remarks = tuple(content["notes"]), tuple(content["warnings"])
        return cls(tuple(rows), content["backend"], content["device"], *remarks, content["kl"])


def join_reports(components: Mapping[str, Report]) -> Report:
    """The report of a pipeline, in which each tensor and remark is led by its model's name."""
    items = components.items()
    computed = next((report for report in components.values() if report.backend), Report(()))
    return Report(
        tuple(dataclasses.replace(t, name=f"{n}.{t.name}") for n, r in items for t in r.tensors),
        computed.backend,
        computed.device,
        tuple(f"{name}: {note}" for name, report in items for note in report.notes),
        tuple(f"{name}: {warning}" for name, report in items for warning in report.warnings),
    )


def describe(
    weight: ModelWeight, error: float | None = None, problem: str | None = None
) -> TensorReport:
    format, spec = weight.format, weight.spec
    return TensorReport(
        name=weight.name,
        shape=spec.shape,
        dtype=dtype_name(spec.dtype),
        format=format.name if format else None,
        options=format.plain_options if format else {},
        nbytes=weight.nbytes,
        dense_nbytes=spec.nbytes,
        reason=weight.reason,
        error=error,
        problem=problem,
    )


def relative_error(decoded: torch.Tensor, source: torch.Tensor) -> float:
    """The Frobenius norm of the difference over that of the source, computed tile by tile.

    A NaN or an infinity counts for nothing where both have it, and else makes the error infinite.
    """
    if same_bits(decoded, source):
        return 0.0
    if source.ndim != 2:
        decoded, source = decoded.reshape(1, -1), source.reshape(1, -1)
    difference = size = 0.0
    if decoded.dtype in FLOATS and source.dtype in FLOATS:
        difference, size = _squares(decoded, source, torch.float32)
    if not all(1e-20 < total < 1e30 for total in (difference, size)):  # beyond fp32's safe range
        wide = torch.complex128 if source.is_complex() or decoded.is_complex() else torch.float64
        difference, size = _squares(decoded, source, wide)
    error = math.sqrt(difference / size) if size else math.inf if difference else 0.0
    return math.inf if math.isnan(error) else error


def _squares(decoded: torch.Tensor, source: torch.Tensor, dtype: torch.dtype) -> list[float]:
    """The sums of squares of `decoded - source` and of `source`, computed in `dtype`."""
    sums = torch.zeros(2, dtype=torch.float64, device=decoded.device)
    for tile in tiles(source):
        a, b = decoded[tile].to(dtype, copy=True), source[tile].to(decoded.device, dtype)
        if dtype != torch.float32:  # the second pass, which any value that is not finite causes
            kept = ~b.isfinite() & ((a == b) | (a.isnan() & b.isnan()))
            a, b = a.masked_fill_(kept, 0), b.masked_fill(kept, 0)
        rows = torch.stack([torch.linalg.vector_norm(x, dim=1) for x in (a.sub_(b), b)])
        sums += rows.double().square_().sum(1)
    return sums.tolist()
