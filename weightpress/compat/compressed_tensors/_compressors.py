"""The compressors, which convert whole state dicts to and from the sparse formats."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import torch
from torch.types import Device

from weightpress.checkpoint.dialects.compressed_tensors.sparse import has_old_names
from weightpress.checkpoint.io.source import open_source
from weightpress.compat.compressed_tensors._configs import SparsityConfig
from weightpress.compat.compressed_tensors._tensors import BitmaskTensor, Sparse24BitMaskTensor
from weightpress.errors import InputError, error_context
from weightpress.specs import Tensors

_Weights = Iterator[tuple[str, torch.Tensor]]


class _Compressor(ABC):
    compression_param_names: ClassVar[tuple[str, ...]]

    def __init__(self, config: SparsityConfig | None = None) -> None:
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
        """Encode the `.weight` of each target module, by default of all. Keep other tensors."""
        result: Tensors = {}
        for name in _with_progress(model_state) if show_progress else model_state:
            parts = {name: model_state[name]}
            if self.should_compress(name, compression_targets):
                with error_context(name):
                    parts = self.compress_weight(name.removesuffix(".weight"), parts[name])
            if taken := [key for key in parts if key in result]:
                raise InputError(f"compressing would store two tensors as {taken[0]}")
            result |= parts
        return result

    def decompress(
        self,
        path_to_model_or_tensors: str | os.PathLike[str],
        device: Device = "cpu",
        params_to_skip_load: Collection[str] | None = None,
        **kwargs: object,
    ) -> _Weights:
        """As `decompress_from_state_dict`, from a safetensors file or a model folder.

        An uncompressed tensor is left out if its name contains one of `params_to_skip_load`.
        """
        source = open_source(Path(path_to_model_or_tensors))
        yield from self._restore(
            source.specs, lambda name: source.read(name).to(device), params_to_skip_load or ()
        )

    def decompress_from_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> _Weights:
        """Each decoded weight with its name, then every other tensor unchanged."""
        return self._restore(state_dict, state_dict.__getitem__, ())

    def _restore(
        self, keys: Collection[str], read: Callable[[str], torch.Tensor], skipped: Collection[str]
    ) -> _Weights:
        """Decode the weights among `keys`, then yield the other tensors, except the `skipped`."""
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
            with error_context(prefix):
                weight = self.decompress_weight({part: read(key) for part, key in group.items()})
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


def _with_progress(names: Collection[str]) -> Iterable[str]:
    from rich.console import Console
    from rich.progress import track

    return track(names, "Compressing", console=Console(stderr=True))
