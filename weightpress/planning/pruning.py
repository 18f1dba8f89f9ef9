"""The option `prune`: zero the smallest weights of each compressed layer."""

from dataclasses import dataclass
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.rowwise import Rowwise
from weightpress.formats.sparse24 import Sparse24
from weightpress.ops import decode, encode_as
from weightpress.prune._masks import block_norm_mask
from weightpress.quant.elements import IQ4
from weightpress.specs import Spec

TWO_OF_FOUR = "2:4"
WARNING = (
    "Pruning by magnitude alone, with no training afterwards, ruins a language model: at 50%, "
    "SmolLM2-135M went from perplexity 16 to over 400. Add --calibrate, and evaluate the result."
)


@dataclass(frozen=True)
class Pruning:
    amount: float | str  # the share to zero, or TWO_OF_FOUR

    @classmethod
    def parse(cls, amount: Any) -> "Pruning":
        if amount == TWO_OF_FOUR:
            return cls(amount)
        try:
            if 0 < float(amount) < 1:
                return cls(float(amount))
        except (TypeError, ValueError):
            pass
        raise InputError(f"prune must be a share between 0 and 1, or '2:4', got {amount!r}")

    def check_format(self, format: Format) -> None:
        storage = getattr(format, "storage", format)
        if isinstance(format, GgufFormat) and (format.block.m or format.block.element is IQ4):
            raise InputError(f"{format.name} has no code for zero, so it cannot keep a pruning")
        if isinstance(storage, Sparse24) and self.amount != TWO_OF_FOUR:
            raise InputError(f"{format.name} needs prune to be '2:4', got {self.amount}")
        if isinstance(storage, Rowwise) and self.amount == TWO_OF_FOUR:
            raise InputError("rowwise drops whole rows, so prune must be a share such as 0.5")

    def check(self, matrix: Spec) -> None:
        if not matrix.dtype.is_floating_point or matrix.dtype.itemsize < 2:
            raise InputError(f"pruning needs a float weight, got {matrix}")
        if self.amount == TWO_OF_FOUR:
            Sparse24().check(matrix)

    def apply(self, matrix: torch.Tensor, format: Format, backend: Backend) -> torch.Tensor:
        """A pruned copy. For `rowwise`, whole rows go, by their mean magnitude."""
        if not matrix.numel():
            return matrix
        if isinstance(self.amount, str):
            return decode(encode_as(Sparse24(prune=True), matrix, backend), backend=backend)
        width = matrix.shape[1] if isinstance(format, Rowwise) else 1
        mask = block_norm_mask(matrix, self.amount, (1, width), width, "L1", backend)
        return torch.where(mask.view(matrix.shape).view(torch.bool), matrix, 0)
