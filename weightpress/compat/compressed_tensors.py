"""compressed-tensors' sparse compressors, as they were in 0.14, over `bitmask` and `sparse24`."""

import dataclasses
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from weightpress.bits import cdiv, pack, popcount, unpack
from weightpress.checkpoint.ct_sparse import has_old_names
from weightpress.checkpoint.source import open_source
from weightpress.errors import InputError
from weightpress.formats.base import Spec, Tensors
from weightpress.ops import decode, encode
from weightpress.packed import from_tensors, require_tensor

__all__ = [
    "BitmaskCompressor",
    "BitmaskConfig",
    "BitmaskTensor",
    "Sparse24BitMaskCompressor",
    "Sparse24BitMaskConfig",
    "Sparse24BitMaskTensor",
    "bitmask_compress",
    "bitmask_decompress",
    "get_24_bytemasks",
    "pack_bitmasks",
    "sparse24_bitmask_compress",
    "sparse24_bitmask_decompress",
    "unpack_bitmasks",
]

_Device = torch.device | str | int
_Shape = Sequence[int] | torch.Tensor
_Weights = Iterator[tuple[str, torch.Tensor]]


@dataclasses.dataclass(kw_only=True)
class _Config:
    registry_requires_subclass: bool = False  # means nothing, but stands in every config.json
    format: str
    targets: list[str] | None = None
    ignore: list[str] | None = None
    global_sparsity: float | None = 0.0
    sparsity_structure: str | None = "unstructured"

    @classmethod
    def model_validate(cls, obj: Mapping[str, Any]) -> Self:
        """From a `sparsity_config` object. Unknown keys are ignored."""
        return cls(**{f.name: obj[f.name] for f in dataclasses.fields(cls) if f.name in obj})

    def model_dump(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(kw_only=True)
class BitmaskConfig(_Config):
    """The `sparsity_config` of a `sparse-bitmask` checkpoint."""

    format: str = "sparse-bitmask"


@dataclasses.dataclass(kw_only=True)
class Sparse24BitMaskConfig(_Config):
    """The `sparsity_config` of a `sparse-24-bitmask` checkpoint."""

    format: str = "sparse-24-bitmask"
    sparsity_structure: str | None = "2:4"


@dataclasses.dataclass(eq=False)
class BitmaskTensor:
    """One weight as `sparse-bitmask`."""

    shape: _Shape
    compressed: torch.Tensor = dataclasses.field(repr=False)
    bitmask: torch.Tensor = dataclasses.field(repr=False)
    row_offsets: torch.Tensor = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        self.shape = _sizes(self.shape)

    @classmethod
    def from_dense(cls, tensor: torch.Tensor) -> Self:
        """Encode where `tensor` is, and keep the result on the CPU."""
        parts = [part.cpu() for part in bitmask_compress(tensor)]
        return cls(tensor.shape, *parts)

    def decompress(self) -> torch.Tensor:
        parts = {"bitmask": self.bitmask, "row_offsets": self.row_offsets}
        return _decode("bitmask", _sizes(self.shape), self.compressed, parts)

    def curr_memory_size_bytes(self) -> int:
        return self.compressed.nbytes + self.bitmask.nbytes + self.row_offsets.nbytes

    def dict(self, name_prefix: str, device: _Device = "cpu") -> Tensors:
        return {
            f"{name_prefix}.shape": torch.tensor(self.shape, device=device),
            f"{name_prefix}.compressed": self.compressed.to(device),
            f"{name_prefix}.bitmask": self.bitmask.to(device),
            f"{name_prefix}.row_offsets": self.row_offsets.to(device),
        }


@dataclasses.dataclass(eq=False)
class Sparse24BitMaskTensor:
    """One weight as `sparse-24-bitmask`."""

    shape: _Shape
    compressed: torch.Tensor = dataclasses.field(repr=False)
    bitmask: torch.Tensor = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        self.shape = _sizes(self.shape)

    @classmethod
    def from_dense(cls, tensor: torch.Tensor, sparsity_structure: object = "2:4") -> Self:
        """Prune and encode where `tensor` is, and keep the result on the CPU."""
        parts = sparse24_bitmask_compress(tensor, sparsity_structure)
        return cls(tensor.shape, *(part if part.is_meta else part.cpu() for part in parts))

    @classmethod
    def from_compressed_data(
        cls, shape: _Shape, compressed: torch.Tensor, bitmask: torch.Tensor
    ) -> Self:
        return cls(shape, compressed, bitmask)

    def decompress(self) -> torch.Tensor:
        return sparse24_bitmask_decompress(self.compressed, self.bitmask, self.shape)

    def curr_memory_size_bytes(self) -> int:
        return self.compressed.nbytes + self.bitmask.nbytes

    def dict(self, name_prefix: str, device: _Device = "cpu") -> Tensors:
        module = name_prefix.removesuffix(".weight")
        return {
            f"{module}.shape": torch.tensor(self.shape, device=device)[:, None],
            f"{module}.compressed": self.compressed.to(device),
            f"{module}.bitmask": self.bitmask.to(device),
        }


class _Compressor(ABC):
    compression_param_names: ClassVar[tuple[str, ...]]

    def __init__(self, config: _Config | None = None) -> None:
        self.config = config

    @abstractmethod
    def compress_weight(self, name: str, value: torch.Tensor) -> Tensors:
        """The stored tensors of module `name`'s weight, under their full names."""

    @abstractmethod
    def decompress_weight(self, weight_data: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The weight, from its stored tensors under `compression_param_names`."""

    @staticmethod
    def should_compress(name: str, expanded_targets: Collection[str] | None = None) -> bool:
        module = name.removesuffix(".weight")
        return module != name and (expanded_targets is None or module in expanded_targets)

    def compress(
        self,
        model_state: Mapping[str, torch.Tensor],
        compression_targets: Collection[str] | None = None,
        show_progress: bool = False,
    ) -> Tensors:
        """Encode the `.weight` of these modules, by default of all. The rest passes through."""
        result: Tensors = {}
        for name in _with_progress(model_state) if show_progress else model_state:
            parts = {name: model_state[name]}
            if self.should_compress(name, compression_targets):
                try:
                    parts = self.compress_weight(name.removesuffix(".weight"), parts[name])
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None
            if taken := [key for key in parts if key in result]:
                raise InputError(f"compressing would store two tensors as {taken[0]}")
            result |= parts
        return result

    def decompress(
        self,
        path_to_model_or_tensors: str | os.PathLike[str],
        device: _Device = "cpu",
        params_to_skip_load: Collection[str] | None = None,
        **kwargs: object,
    ) -> _Weights:
        """As `decompress_from_state_dict`, from a safetensors file or a model folder.

        An uncompressed tensor is left out if its name contains one of `params_to_skip_load`.
        """
        slots = open_source(Path(path_to_model_or_tensors)).slots
        yield from self._restore(
            slots, lambda name: slots[name].read().to(device), params_to_skip_load or ()
        )

    def decompress_from_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> _Weights:
        """Each decoded weight with its name, then every other tensor unchanged."""
        return self._restore(state_dict, state_dict.__getitem__, ())

    def _restore(
        self, keys: Collection[str], read: Callable[[str], torch.Tensor], skipped: Collection[str]
    ) -> _Weights:
        split = (key.rpartition(".") for key in keys)
        groups = {
            prefix: {part: f"{prefix}.{part}" for part in self.compression_param_names}
            for prefix, dot, last in split
            if dot and last in ("compressed", "bitmask")
        }
        used = {key for group in groups.values() for key in group.values()}
        if missing := sorted(used.difference(keys)):
            raise InputError(f"{type(self).__name__} needs tensor {missing[0]}, which is missing")
        others = [key for key in keys if key not in used]

        old_names = has_old_names(groups, keys)
        for prefix, group in groups.items():
            try:
                weight = self.decompress_weight({part: read(key) for part, key in group.items()})
            except InputError as error:
                raise InputError(f"{prefix}: {error}") from None
            yield prefix if old_names else f"{prefix}.weight", weight
        for key in others:
            if not any(word in key for word in skipped):
                yield key, read(key)


class BitmaskCompressor(_Compressor):
    """Converts state dicts to and from `sparse-bitmask`."""

    compression_param_names = ("shape", "compressed", "bitmask", "row_offsets")

    def compress_weight(self, name: str, value: torch.Tensor) -> Tensors:
        return BitmaskTensor.from_dense(value).dict(name)

    def decompress_weight(self, weight_data: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return BitmaskTensor(**weight_data).decompress()


class Sparse24BitMaskCompressor(_Compressor):
    """Converts state dicts to and from `sparse-24-bitmask`. Compressing prunes to 2:4."""

    compression_param_names = ("shape", "compressed", "bitmask")

    def compress_weight(self, name: str, value: torch.Tensor) -> Tensors:
        structure = "2:4" if self.config is None else self.config.sparsity_structure
        stored = Sparse24BitMaskTensor.from_dense(value, structure)
        return stored.dict(name, stored.compressed.device)

    def decompress_weight(self, weight_data: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return Sparse24BitMaskTensor(**weight_data).decompress()


def bitmask_compress(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The nonzeros, the bitmask and the row offsets."""
    parts = encode(tensor, "bitmask").tensors
    return parts["compressed"], parts["bitmask"], parts["row_offsets"]


def bitmask_decompress(
    values: torch.Tensor, bitmasks: torch.Tensor, original_shape: _Shape
) -> torch.Tensor:
    shape = _sizes(original_shape)
    counts = popcount(_require_mask(bitmasks, shape)).sum(-1)
    parts = {"bitmask": bitmasks, "row_offsets": counts.cumsum(0) - counts}
    return _decode("bitmask", shape, values, parts)


def sparse24_bitmask_compress(
    tensor: torch.Tensor, sparsity_structure: object = "2:4"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The two largest magnitudes of every four, and their bitmask."""
    if getattr(sparsity_structure, "value", sparsity_structure) != "2:4":
        raise InputError(f"sparsity_structure must be '2:4', got {sparsity_structure!r}")
    if not (isinstance(tensor, torch.Tensor) and tensor.is_meta):
        tensor = require_tensor(tensor, "weight")
    N, K = _require_24_shape(tensor.shape)
    if tensor.is_meta:
        return tensor.new_empty(N, K // 2), tensor.new_empty(N, cdiv(K, 8), dtype=torch.uint8)
    # If K % 4 == 2, groups straddle rows: they are those of the weight as a single row.
    parts = encode(tensor.reshape(1, N * K) if K % 4 else tensor, "sparse24", prune=True).tensors
    mask = _recut(parts["bitmask"], (1, N * K), (N, K)) if K % 4 else parts["bitmask"]
    return parts["compressed"].view(N, K // 2), mask


def sparse24_bitmask_decompress(
    values: torch.Tensor, bitmasks: torch.Tensor, original_shape: _Shape
) -> torch.Tensor:
    N, K = shape = _require_24_shape(_sizes(original_shape))
    if require_tensor(values, "values").numel() != N * K // 2:
        raise InputError(f"shape {[N, K]} needs {N * K // 2} values, got {Spec.of(values)}")
    if K % 4:
        bitmasks, N, K = _recut(bitmasks, shape, (1, N * K)), 1, N * K
    return _decode("sparse24", [N, K], values.reshape(N, K // 2), {"bitmask": bitmasks}).view(shape)


def get_24_bytemasks(tensor: torch.Tensor) -> torch.Tensor:
    """True at the two largest magnitudes of every four elements, in row-major order."""
    if (count := require_tensor(tensor, "tensor").numel()) % 4:
        raise InputError(f"2:4 needs a multiple of 4 elements, got {Spec.of(tensor)}")
    _, mask = sparse24_bitmask_compress(tensor.reshape(1, count))
    return unpack_bitmasks(mask, (1, count)).view(tensor.shape)


def pack_bitmasks(bytemasks: torch.Tensor) -> torch.Tensor:
    """[..., K] as uint8 [..., ceil(K / 8)], lowest bit first."""
    if not require_tensor(bytemasks, "bytemasks").ndim:
        raise InputError(f"bytemasks must have rank 1 or more, got {Spec.of(bytemasks)}")
    leading, K = bytemasks.shape[:-1], bytemasks.shape[-1]
    packed = pack(bytemasks.bool().view(torch.uint8).reshape(leading.numel(), K), 1)
    return packed.contiguous().view(*leading, cdiv(K, 8))


def unpack_bitmasks(packed_bitmasks: torch.Tensor, original_shape: _Shape) -> torch.Tensor:
    """The inverse of `pack_bitmasks`, as bool."""
    shape = _sizes(original_shape)
    mask = _require_mask(packed_bitmasks, shape)
    rows = mask.reshape(mask.shape[:-1].numel(), mask.shape[-1])
    return unpack(rows, 1, slice(0, shape[-1])).bool().reshape(shape)


def _recut(mask: torch.Tensor, old: tuple[int, int], new: tuple[int, int]) -> torch.Tensor:
    return pack_bitmasks(unpack_bitmasks(mask, old).reshape(new))


def _decode(format: str, shape: list[int], values: torch.Tensor, parts: Tensors) -> torch.Tensor:
    sizes = torch.tensor(shape, device=require_tensor(values, "compressed").device)
    stored = {"shape": sizes if format == "bitmask" else sizes[:, None], "compressed": values}
    return decode(from_tensors(format, stored | parts, shape=shape, dtype=values.dtype))


def _sizes(shape: _Shape) -> list[int]:
    listed = shape.flatten().tolist() if isinstance(shape, torch.Tensor) else shape
    try:
        sizes = [operator.index(size) for size in listed]
    except TypeError:
        sizes = []
    if not sizes or min(sizes) < 0:
        raise InputError(f"shape must be one or more non-negative integers, got {listed!r}")
    return sizes


def _require_mask(mask: torch.Tensor, shape: list[int]) -> torch.Tensor:
    needed = Spec((*shape[:-1], cdiv(shape[-1], 8)), torch.uint8)
    if Spec.of(require_tensor(mask, "bitmask")) != needed:
        raise InputError(f"shape {shape} needs the bitmask to be {needed}, got {Spec.of(mask)}")
    return mask


def _require_24_shape(shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) != 2 or shape[1] % 2 or shape[0] * shape[1] % 4:
        raise InputError(
            f"2:4 needs a weight [N, K] with K even and N * K % 4 == 0, got {list(shape)}"
        )
    return shape[0], shape[1]


def _with_progress(names: Collection[str]) -> Iterable[str]:
    from rich.console import Console
    from rich.progress import track

    return track(names, "Compressing", console=Console(stderr=True))
