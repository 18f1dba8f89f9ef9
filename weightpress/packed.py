"""A weight in a storage format."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.formats.registry import make_format
from weightpress.specs import Spec, Tensors, dtype_name


class Packed:
    """A weight in a storage format. Get one from `encode` or `from_tensors`.

    Kernels trust its tensors to agree with each other, so do not write to them.
    """

    def __init__(self, format: Format, tensors: Tensors, weight: Spec) -> None:
        self._format, self._tensors, self._weight = format.as_stored(), tensors, weight

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The stored tensors under the format's own names, ready for safetensors."""
        return dict(self._tensors)

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def options(self) -> dict[str, Any]:
        """Every option of the format, defaults included."""
        return self._format.options

    @property
    def shape(self) -> torch.Size:
        """The shape of the dense weight."""
        return torch.Size(self._weight.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that was encoded, and that `decode` gives by default."""
        return self._weight.dtype

    @property
    def device(self) -> torch.device:
        return next(iter(self._tensors.values())).device

    @property
    def nbytes(self) -> int:
        """The size of all stored tensors."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def to(self, device: torch.device | str | int) -> "Packed":
        """The same weight on another device."""
        if not isinstance(device, torch.device | str | int):
            raise InputError(f"Packed.to needs a device, got {device!r}; decode takes a dtype")
        tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
        return Packed(self._format, tensors, self._weight)

    def __reduce__(self) -> tuple[Any, ...]:
        stored = {}
        for name, tensor in self._tensors.items():
            # Outside `torch.save`, torch cannot unpickle float8.
            float8 = tensor.is_floating_point() and tensor.element_size() == 1
            stored[name] = (tensor.view(torch.uint8) if float8 else tensor, tensor.dtype)
        return _unpickle, (self.format, stored, tuple(self.shape), self.dtype, self.options)

    def __repr__(self) -> str:
        return f"Packed({self._format}, {self._weight}, {self.nbytes} bytes on {self.device})"


def _unpickle(
    format: str, stored: dict[str, Any], shape: tuple[int, ...], dtype: torch.dtype, options: Any
) -> Packed:
    """Saved pickles call this function by name, so it must stay here and keep these arguments."""
    tensors = {name: tensor.view(kind) for name, (tensor, kind) in stored.items()}
    return Packed(make_format(format, options), tensors, Spec(shape, dtype))


def from_tensors(
    format: str,
    tensors: Mapping[str, torch.Tensor],
    *,
    shape: Sequence[int],
    dtype: torch.dtype,
    **options: Any,
) -> Packed:
    """Wrap stored tensors, after checking them against each other, the shape and the options."""
    return wrap(make_format(format, options), tensors, Spec(_sizes(shape), require_dtype(dtype)))


def wrap(format: Format, tensors: Mapping[str, torch.Tensor], weight: Spec) -> Packed:
    """`from_tensors` for a format that is already made."""
    format.check(weight)
    if not isinstance(tensors, Mapping):
        raise InputError(f"tensors must map names to tensors, got {type(tensors).__name__}")
    plain = {str(name): require_tensor(value, f"tensor {name}") for name, value in tensors.items()}
    if len({tensor.device for tensor in plain.values()}) > 1:
        found = ", ".join(f"{name} on {tensor.device}" for name, tensor in plain.items())
        raise InputError(f"{format.name} needs its tensors on one device, got {found}")
    compact = {name: _compact(tensor) for name, tensor in plain.items()}
    return Packed(format, format.validate(compact, weight), weight)


def require_tensor(value: object, role: str) -> torch.Tensor:
    """`value` as plain strided data, outside autograd."""
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{role} must be a torch.Tensor, got {type(value).__name__}")
    if value.is_meta:
        raise InputError(f"{role} must hold data, got a tensor on the meta device")
    if value.layout != torch.strided or value.is_quantized or value.is_nested:
        kind = f"layout {value.layout} and dtype {dtype_name(value.dtype)}"
        raise InputError(f"{role} must be an ordinary dense tensor, got {kind}")
    return value.detach().resolve_conj().resolve_neg()


def require_dtype(dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"dtype must be a torch.dtype, got {dtype!r}")
    return dtype


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        sizes = (-1,)
    if any(size < 0 for size in sizes):
        raise InputError(f"shape must be a sequence of non-negative integers, got {shape!r}")
    return sizes


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A copy only if kernels could not read the tensor as aligned, consecutive words."""
    if tensor.is_contiguous() and tensor.stride()[-1:] in ((), (1,)) and tensor.data_ptr() % 8 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
