"""`Prepared`: a weight in a compute layout, with its cuts, joins and pickles."""

import copy
import importlib.util
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch

from weightpress.backends import Backend, launching_on, resolve_backend, without_autocast
from weightpress.errors import InputError
from weightpress.formats.base import Format
from weightpress.kernels.gemm import workspace
from weightpress.layouts import to_layout, to_quantized
from weightpress.layouts.cpu.repacking import plan_layout
from weightpress.packed import Packed, from_tensors
from weightpress.quant import slicing
from weightpress.quant.weight import QuantizedWeight
from weightpress.specs import Spec, Tensors, dtype_name

_BLOCK = 1024  # bytes in each integer of a pickle, within the limit on digits of protocols 0 and 1


class Prepared:
    """A weight as `linear` wants it. Get one from `prepare`.

    Its layout may change with any version, so store `to_packed()` instead. Pickling does that.
    """

    def __init__(
        self,
        quantized: QuantizedWeight,
        format: Format,
        dtype: torch.dtype,
        backend: str,
        use_kernels: bool = False,
    ) -> None:
        self._format, self._dtype, self._groups = format, dtype, quantized.groups
        with launching_on(quantized.device):
            self._layout, parts = to_layout(quantized, backend, use_kernels)
        self._key, self._edited = self._layout.key, False
        self._made_for = backend, quantized.device.type
        self._set_tensors(parts)

    def _set_tensors(self, parts: Tensors) -> None:
        self._parts, self._tensors = parts, list(parts.values())
        if self.device.type == "cuda":
            workspace.reserve(self.device)

    def _with_tensors(self, parts: Tensors) -> "Prepared":
        """The same weight in these copies of its tensors."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._set_tensors(parts)
        return other

    def _from_edit(self, quantized: QuantizedWeight) -> "Prepared":
        """Prepare the result of a cut or a join. Only torch can repack its lazily read codes."""
        result = Prepared(quantized, self._format, self._dtype, self._made_for[0])
        result._edited = True
        return result

    @without_autocast
    def _placed(self, backend: str | None = None) -> "Prepared":
        """The weight in the layout that suits its device now, and the backend. Often itself."""
        wanted = backend or self._made_for[0], self.device.type
        if wanted == self._made_for or wanted[1] == "meta":
            return self
        if self._layout.cpu_rows or (wanted == ("auto", "cpu") and plan_layout(self._quantized())):
            other = Prepared(self._quantized(), self._format, self._dtype, wanted[0])
        else:
            other = self._with_tensors(self._parts)
        other._made_for, other._edited = wanted, self._edited
        return other

    def _quantized(self) -> QuantizedWeight:
        if self.device.type == "meta":
            raise InputError("the weight is on the meta device, and holds no data")
        return to_quantized(self._layout, self._parts, self._groups)

    @property
    def format(self) -> str:
        """The format that it was prepared from."""
        return self._format.name

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._layout.N, self._layout.K))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that was encoded."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def to(self, device: torch.device | str | int) -> "Prepared":
        """The same weight on another device, in the layout that suits it."""
        if not isinstance(device, torch.device | str | int):
            raise InputError(f"Prepared.to needs a device, got {device!r}")
        moved = {name: tensor.to(device) for name, tensor in self._parts.items()}
        return self._with_tensors(moved)._placed()

    @without_autocast
    def to_packed(self) -> Packed:
        """The weight in a storage format: its own, unless a cut or a join has outgrown that."""
        format, tensors = self._format.from_quantized(replace(self._quantized(), dtype=self._dtype))
        return Packed(format, tensors, Spec(tuple(self.shape), self._dtype))

    @without_autocast
    def narrow(self, dim: int, start: int, length: int) -> "Prepared":
        """A copy of some rows (`dim` 0) or columns (1), with the same codes and scales."""
        dim, size = _axis(dim), self.shape[_axis(dim)]
        try:
            first, length = operator.index(start), operator.index(length)
        except TypeError:
            raise InputError(f"narrow needs integers, got {start!r} and {length!r}") from None
        first += size if first < 0 else 0
        if not 0 <= first <= first + length <= size:
            raise InputError(f"narrow: start {start} and length {length} do not fit in {size}")
        cut = slicing.cut_columns if dim else slicing.cut_rows
        return self._from_edit(cut(self._quantized(), first, first + length))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Prepared":
        return self._with_tensors(copy.deepcopy(self._parts, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling prepares the weight at once, but torch's legacy format fills tensors only after
        # unpickling. So the data goes into the pickle itself: as integers, because `torch.save`'s
        # protocol 2 makes `bytes` half as large again. One tensor remains, for `map_location`.
        packed = self.to_packed()
        data = safetensors.torch.save({k: t.contiguous() for k, t in packed.tensors.items()})
        starts = range(0, len(data), _BLOCK)
        blocks = [int.from_bytes(data[i : i + _BLOCK], "little") for i in starts]
        weight = packed.format, packed.options, tuple(self.shape), self._dtype
        return _unpickle_blocks, (weight, blocks, len(data), torch.zeros(1, device=self.device))

    def __repr__(self) -> str:
        weight = Spec(tuple(self.shape), self._dtype)
        return f"Prepared({self.format}, {weight}, {self.nbytes} bytes on {self.device})"


@without_autocast
def prepare(packed: Packed, *, backend: Backend = "auto") -> Prepared:
    """Repack a weight [N, K] for `linear`, losslessly."""
    if not isinstance(packed, Packed):
        raise InputError(f"prepare needs a Packed, got {type(packed).__name__}")
    if len(packed.shape) != 2 or not packed.dtype.is_floating_point or packed.device.type == "meta":
        raise InputError(f"prepare needs a float weight [N, K] that holds data, got {packed}")
    use_kernels = resolve_backend(backend, packed.device) == "triton"
    quantized = packed._format.to_quantized(packed._tensors, packed._weight, use_kernels)
    return Prepared(quantized, packed._format, packed.dtype, backend, use_kernels)


def _unpickle(packed: Packed) -> Prepared:
    """Stored pickles call this by name, so it must stay here."""
    return prepare(packed, backend="auto" if importlib.util.find_spec("triton") else "torch")


def _unpickle_blocks(
    weight: tuple[Any, ...], blocks: list[int], size: int, like: torch.Tensor
) -> Prepared:
    """Stored pickles call this by name, so it must stay here, and `_BLOCK` must not change."""
    data = b"".join(block.to_bytes(_BLOCK, "little") for block in blocks)
    blocks.clear()  # the unpickler would keep them until a whole model is loaded
    format, options, shape, dtype = weight
    tensors = safetensors.torch.load(data[:size])
    packed = from_tensors(format, tensors, shape=shape, dtype=dtype, **options)
    return _unpickle(packed.to(like.device))


@without_autocast
def cat(parts: Iterable[Prepared], dim: int = 0) -> Prepared:
    """Join weights along N (`dim` 0) or K (1). Each keeps its codes and scales."""
    parts = require_alike(parts, dim := _axis(dim), "cat")
    join = slicing.join_columns if dim else slicing.join_rows
    return parts[0]._from_edit(join([part._quantized() for part in parts]))


def require_alike(parts: Iterable[Prepared], dim: int, caller: str) -> list[Prepared]:
    """The parts as a list. Raises unless they can be joined along `dim`."""
    if not isinstance(parts, Iterable):
        raise InputError(f"{caller} needs a sequence of Prepared, got {type(parts).__name__}")
    parts = list(parts)
    if not parts or not all(isinstance(part, Prepared) for part in parts):
        found = [type(part).__name__ for part in parts]
        raise InputError(f"{caller} needs one or more Prepared, got {found}")

    def kind(part: Prepared) -> str:
        layout = part._layout
        words = [layout.storage, "asymmetric" * layout.has_zeros, layout.codes_name]
        if layout.block_size:  # its offsets or factors are those of one format
            words[-1] = part.format
        if part.format == "lossless":  # its storage may have fallen back to "plain"
            words[0] = part.format
        # nf4's scales are float32, which a layout narrows if their values allow. Joining widens.
        if layout.scale_type and layout.element != "nf4":
            words += [f"with {layout.scale_type} scales"]
        words += [f"from {dtype_name(part.dtype)} on {part.device}"]
        return " ".join(filter(None, words)) + f", {'KN'[dim]} = {part.shape[1 - dim]}"

    if len(kinds := dict.fromkeys(map(kind, parts))) > 1:
        raise InputError(f"{caller} needs weights of one kind, got {'; '.join(kinds)}")
    return parts


def _axis(dim: int) -> int:
    if type(dim) is not int or not -2 <= dim < 2:
        raise InputError(f"dim must be 0 (N) or 1 (K), got {dim!r}")
    return dim % 2
