"""`BitmaskTensor` and `Sparse24BitMaskTensor`: the stored tensors of one compressed weight."""

import dataclasses
from typing import Self

import torch
from torch.types import Device

from weightpress.compat.compressed_tensors._functions import (
    Sizes,
    bitmask_compress,
    decode_parts,
    sizes_of,
    sparse24_bitmask_compress,
    sparse24_bitmask_decompress,
)
from weightpress.specs import Tensors


@dataclasses.dataclass(eq=False)
class _MaskedValues:
    """What both formats store: the dense shape, the kept values, and one bit per element."""

    shape: Sizes
    compressed: torch.Tensor = dataclasses.field(repr=False)
    bitmask: torch.Tensor = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        self.shape = sizes_of(self.shape)


@dataclasses.dataclass(eq=False)
class BitmaskTensor(_MaskedValues):
    """One weight as `sparse-bitmask`."""

    row_offsets: torch.Tensor = dataclasses.field(repr=False)

    @classmethod
    def from_dense(cls, tensor: torch.Tensor) -> Self:
        """Encode where `tensor` is, and keep the result on the CPU."""
        parts = [part.cpu() for part in bitmask_compress(tensor)]
        return cls(tensor.shape, *parts)

    def decompress(self) -> torch.Tensor:
        parts = {"bitmask": self.bitmask, "row_offsets": self.row_offsets}
        return decode_parts("bitmask", sizes_of(self.shape), self.compressed, parts)

    def curr_memory_size_bytes(self) -> int:
        return self.compressed.nbytes + self.bitmask.nbytes + self.row_offsets.nbytes

    def dict(self, name_prefix: str, device: Device = "cpu") -> Tensors:
        return {
            f"{name_prefix}.shape": torch.tensor(self.shape, device=device),
            f"{name_prefix}.compressed": self.compressed.to(device),
            f"{name_prefix}.bitmask": self.bitmask.to(device),
            f"{name_prefix}.row_offsets": self.row_offsets.to(device),
        }


class Sparse24BitMaskTensor(_MaskedValues):
    """One weight as `sparse-24-bitmask`."""

    @classmethod
    def from_dense(cls, tensor: torch.Tensor, sparsity_structure: object = "2:4") -> Self:
        """Prune and encode where `tensor` is, and keep the result on the CPU."""
        parts = sparse24_bitmask_compress(tensor, sparsity_structure)
        return cls(tensor.shape, *(part if part.is_meta else part.cpu() for part in parts))

    @classmethod
    def from_compressed_data(
        cls, shape: Sizes, compressed: torch.Tensor, bitmask: torch.Tensor
    ) -> Self:
        return cls(shape, compressed, bitmask)

    def decompress(self) -> torch.Tensor:
        return sparse24_bitmask_decompress(self.compressed, self.bitmask, self.shape)

    def curr_memory_size_bytes(self) -> int:
        return self.compressed.nbytes + self.bitmask.nbytes

    def dict(self, name_prefix: str, device: Device = "cpu") -> Tensors:
        module = name_prefix.removesuffix(".weight")
        return {
            f"{module}.shape": torch.tensor(self.shape, device=device)[:, None],
            f"{module}.compressed": self.compressed.to(device),
            f"{module}.bitmask": self.bitmask.to(device),
        }
