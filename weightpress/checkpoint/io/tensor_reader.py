"""Reads single tensors from a checkpoint's files, in memory that does not grow with the files."""

from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError

from weightpress.checkpoint.io import safetensors_file, torch_file
from weightpress.errors import InputError, WeightpressError
from weightpress.specs import Spec

# A `torch.save` file is mapped anew after so many bytes, to release the pages that were read.
_MAPPED_BYTES = 64 << 20


class TensorReader:
    """Holds the most recently used files open. Any thread may call `read`."""

    def __init__(self) -> None:
        self._open = lru_cache(16)(safetensors_file.open_file)
        self._map = lru_cache(2)(lambda path: torch_file.load(path)[0])
        self._bytes_read = 0  # since the files were mapped
        self._held: dict[Path, dict[str, torch.Tensor]] = {}  # whole files that cannot be mapped

    def _tensors(self, path: Path) -> dict[str, torch.Tensor]:
        return self._held.get(path) or self._map(path)

    def specs(self, path: Path) -> dict[str, Spec]:
        """Each tensor of a file, in the order of its data."""
        if path.suffix not in torch_file.SUFFIXES:
            return safetensors_file.read_header(path)
        tensors, mapped = torch_file.load(path)
        if not mapped:
            self._held[path] = tensors
        return {name: Spec.of(tensor) for name, tensor in tensors.items()}

    def is_alias(self, path: Path, name: str) -> bool:
        """Whether the file lists the same tensor under another name too, as `torch.save` can."""
        tensors = self._tensors(path) if path.suffix in torch_file.SUFFIXES else {}
        alike = (tensor for tensor in tensors.values() if tensor.dtype == tensors[name].dtype)
        return sum(tensor.is_set_to(tensors[name]) for tensor in alike) > 1

    def read(self, path: Path, name: str) -> torch.Tensor:
        try:
            if path.suffix not in torch_file.SUFFIXES:
                tensor: torch.Tensor = self._open(path).get_tensor(name)
                return tensor
            tensor = self._tensors(path)[name].clone(memory_format=torch.contiguous_format)
        except (KeyError, SafetensorError) as error:
            raise InputError(f"{path} changed while it was being read ({error})") from None
        except OSError as error:
            raise WeightpressError(f"cannot read {path}: {error}") from error
        self._bytes_read += tensor.nbytes
        if self._bytes_read >= _MAPPED_BYTES:
            self._map.cache_clear()
            self._bytes_read = 0
        return tensor
