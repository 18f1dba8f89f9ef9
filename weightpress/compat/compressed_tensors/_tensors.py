"""`BitmaskTensor` and `Sparse24BitMaskTensor`: the stored tensors of one compressed weight."""

import dataclasses
from typing import Self

import torch
from torch.types import Device

from weightpress.compat.compressed_tensors import _functions
from weightpress.compat.compressed_tensors._functions import Sizes, decode_parts, sizes_of
from weightpress.specs import Tensors


@dataclasses.dataclass(eq=False)
class _MaskedValues:
    """What both formats store: the dense shape, the kept values, and one bit per element."""

    shape: Sizes
    compressed: torch.Tensor = dataclasses.field(repr=False)
    bitmask: torch.Tensor = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        self.shape = sizes_of(self.shape)

    def _stored(self) -> Tensors:
        """Every field but the shape."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}

    def curr_memory_size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._stored().values())

    def _named(self, module: str, shape: torch.Tensor, device: Device) -> Tensors:
        parts = {"shape": shape, **self._stored()}
        return {f"{module}.{name}": tensor.to(device) for name, tensor in parts.items()}


@dataclasses.dataclass(eq=False)
class BitmaskTensor(_MaskedValues):
    """One weight as `sparse-bitmask`."""

    row_offsets: torch.Tensor = dataclasses.field(repr=False)

    @classmethod
    def from_dense(cls, tensor: torch.Tensor) -> Self:
        """Encode where `tensor` is, and keep the result on the CPU."""
        parts = [part.cpu() for part in _functions.bitmask_compress(tensor)]
        return cls(tensor.shape, *parts)

    def decompress(self) -> torch.Tensor:
        parts = {"bitmask": self.bitmask, "row_offsets": self.row_offsets}
        return decode_parts("bitmask", self.shape, self.compressed, parts)

    def dict(self, name_prefix: str, device: Device = "cpu") -> Tensors:
        return self._named(name_prefix, torch.tensor(self.shape, device=device), device)


class Sparse24BitMaskTensor(_MaskedValues):
    """One weight as `sparse-24-bitmask`."""

    @classmethod
    def from_dense(cls, tensor: torch.Tensor, sparsity_structure: object = "2:4") -> Self:
        """Prune and encode where `tensor` is, and keep the result on the CPU."""
        parts = _functions.sparse24_bitmask_compress(tensor, sparsity_structure)
        return cls(tensor.shape, *(part if part.is_meta else part.cpu() for part in parts))

    @classmethod
    def from_compressed_data(
        cls, shape: Sizes, compressed: torch.Tensor, bitmask: torch.Tensor
    ) -> Self:
        return cls(shape, compressed, bitmask)

    def decompress(self) -> torch.Tensor:
        return _functions.sparse24_bitmask_decompress(self.compressed, self.bitmask, self.shape)

    def dict(self, name_prefix: str, device: Device = "cpu") -> Tensors:
        shape = torch.tensor(self.shape, device=device)[:, None]
        return self._named(name_prefix.removesuffix(".weight"), shape, device)
