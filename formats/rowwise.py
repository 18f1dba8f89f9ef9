"""`rowwise`: what `torch._rowwise_prune` returns.

weight   the weight's dtype [kept, K]  the kept rows in order, bits unchanged
mapping  int32 or int64 [N]            each row's place in `weight`, or -1 for a row of zeros
"""

import dataclasses
from typing import Any

import torch

from weightpress.autotune.space import Job
from weightpress.bits import as_integers, magnitude_bits, tiles
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.common.sparse_rows import element_of
from weightpress.formats.common.validation import require_options, require_specs
from weightpress.quant.weight import QuantizedWeight, stored_qdata
from weightpress.specs import Spec, Tensors, dtype_name

DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
)


def _mapping(keep: torch.Tensor) -> torch.Tensor:
    """Each kept row's index among the kept rows, and -1 for the others."""
    return torch.where(keep, keep.cumsum(0) - 1, -1)


def look_up(tensors: Tensors, out: torch.Tensor, indices: torch.Tensor | None = None) -> None:
    """Decode into `out` the rows that `indices` lists, or all rows."""
    table, mapping = tensors["weight"], tensors["mapping"]
    for rows, cols in tiles(out):
        slots = mapping[rows] if indices is None else mapping[indices[rows]]
        found = table[:, cols][slots[slots >= 0]].to(out.dtype)
        as_integers(out)[rows, cols].zero_()[slots >= 0] = as_integers(found)


class Rowwise(Format):
    mask: torch.Tensor | None = None  # True keeps a row. None keeps rows with a nonzero
    index_dtype: Any = torch.int32  # or its name, as a file or a command line gives it

    name = "rowwise"
    sparse = True
    variable_size = True
    variants = ({}, {"index_dtype": torch.int64})

    def __post_init__(self) -> None:
        for dtype in (torch.int32, torch.int64):
            if self.index_dtype in (dtype_name(dtype), str(dtype)):
                object.__setattr__(self, "index_dtype", dtype)
        require_options(self, index_dtype=(torch.int32, torch.int64))
        mask = self.mask
        if mask is not None and not (isinstance(mask, torch.Tensor) and mask.dtype == torch.bool):
            got = Spec.of(mask) if isinstance(mask, torch.Tensor) else type(mask).__name__
            raise InputError(f"{self.name}: option mask must be a bool tensor or None, got {got}")

    def as_stored(self) -> "Rowwise":
        return dataclasses.replace(self, mask=None)  # the mapping records the mask

    def check(self, weight: Spec) -> None:
        if len(weight.shape) != 2:
            raise InputError(f"{self.name} needs a 2-D weight [N, K], got {weight}")
        self.check_output(weight.dtype)
        N = weight.shape[0]
        if self.mask is not None and self.mask.numel() != N:
            raise InputError(
                f"{self.name} needs a mask with one element for each of {N} rows, "
                f"got {self.mask.numel()}"
            )
        if N - 1 > torch.iinfo(self.index_dtype).max:
            raise InputError(f"{self.name} needs index_dtype=torch.int64 for {N} rows")

    def check_output(self, dtype: torch.dtype) -> None:
        if dtype not in DTYPES:
            known = ", ".join(map(dtype_name, DTYPES))
            raise InputError(f"{self.name} needs one of {known}, got {dtype_name(dtype)}")

    def specs(self, weight: Spec, kept: int | None = None) -> dict[str, Spec]:
        N, K = weight.shape
        return {
            "weight": Spec((N if kept is None else kept, K), weight.dtype),
            "mapping": Spec((N,), self.index_dtype),
        }

    def measure(self, weight: torch.Tensor) -> dict[str, Spec]:
        return self.specs(Spec.of(weight), int(self._keep(weight).count_nonzero()))

    def validate(self, tensors: Tensors, weight: Spec) -> Tensors:
        kept = len(tensors["weight"]) if "weight" in tensors and tensors["weight"].ndim else 0
        require_specs(self, tensors, self.specs(weight, kept), weight)
        mapping = tensors["mapping"]
        keep = mapping >= 0
        if int(keep.count_nonzero()) != kept or (mapping != _mapping(keep)).any():
            raise InputError(
                f"{self.name}: mapping must number the {kept} rows of weight in order from 0, "
                "and hold -1 elsewhere"
            )
        if self.mask is not None and not torch.equal(keep, self.mask.to(keep.device).flatten()):
            raise InputError(f"{self.name}: mapping keeps other rows than the mask")
        return tensors

    def _keep(self, weight: torch.Tensor) -> torch.Tensor:
        if self.mask is not None:
            return self.mask.to(weight.device).flatten()
        keep = weight.new_zeros(len(weight), dtype=torch.bool)
        for rows, cols in tiles(weight):
            keep[rows] |= (weight[rows, cols] != 0).any(1)
        return keep

    def encode(self, weight: torch.Tensor) -> Tensors:
        keep = self._keep(weight)
        kept = weight.index_select(0, keep.nonzero()[:, 0]).contiguous()
        return {"weight": kept, "mapping": _mapping(keep).to(self.index_dtype)}

    def decode(self, tensors: Tensors, out: torch.Tensor) -> None:
        look_up(tensors, out)

    def encoder(self, weight: torch.Tensor) -> Job[Tensors]:
        from weightpress.kernels.codecs import rowwise

        mask = None if self.mask is None else self._keep(weight)
        return rowwise.encoder(weight, mask, magnitude_bits(weight.dtype), self.index_dtype)

    def decoder(self, tensors: Tensors, out: torch.Tensor) -> Job[torch.Tensor]:
        from weightpress.kernels.codecs import rowwise

        return rowwise.decoder({**tensors, "weight": tensors["weight"].to(out.dtype)}, out)

    def to_quantized(self, tensors: Tensors, weight: Spec, use_kernels: bool) -> QuantizedWeight:
        (N, K), table = weight.shape, tensors["weight"]
        qdata = (stored_qdata(table, 8, K * table.element_size()),)
        element, kept = element_of(table.dtype), (tensors["mapping"] >= 0).nonzero()[:, 0]
        return QuantizedWeight("plain", element, N, K, table.device, qdata, kept=kept)

    def from_quantized(self, weight: QuantizedWeight) -> tuple[Format, Tensors]:
        self._require_unscaled(weight)
        keep = torch.zeros(weight.N, dtype=torch.bool, device=weight.device)
        keep[slice(None) if weight.kept is None else weight.kept] = True
        return self, {"weight": weight.whole(), "mapping": _mapping(keep).to(self.index_dtype)}

    def example(self, weight: Spec, generator: torch.Generator) -> torch.Tensor:
        dropped = torch.rand(weight.shape[0], generator=generator, device=generator.device) < 0.5
        dropped[:1] = False
        return super().example(weight, generator).masked_fill_(dropped[:, None], 0)
