"""Reads single tensors from a checkpoint's files, in memory that does not grow with the files."""

from pathlib import Path

import torch

from weightpress.checkpoint.io import safetensors_file, torch_file
from weightpress.checkpoint.io.safetensors_file import TensorLocation
from weightpress.checkpoint.io.torch_file import SavedTensor
from weightpress.errors import InputError, WeightpressError
from weightpress.specs import Spec


def _version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


class TensorReader:
    """Remembers where each tensor lies, and keeps no file open. Any thread may call `read`."""

    def __init__(self) -> None:
        self._tensors: dict[Path, dict[str, TensorLocation | SavedTensor]] = {}
        self._versions: dict[Path, tuple[int, int]] = {}

    def specs(self, path: Path) -> dict[str, Spec]:
        """Each tensor of a file, in the order of its data."""
        module = torch_file if path.suffix in torch_file.SUFFIXES else safetensors_file
        self._versions[path] = _version(path)
        self._tensors[path] = dict(module.read_header(path))
        return {name: tensor.spec for name, tensor in self._tensors[path].items()}

    def add(self, name: str, location: TensorLocation) -> None:
        """A tensor of a file whose header the caller has read."""
        if location.path not in self._versions:
            self._versions[location.path] = _version(location.path)
        self._tensors.setdefault(location.path, {})[name] = location

    def is_alias(self, path: Path, name: str) -> bool:
        """Whether the file lists the same tensor under another name too, as `torch.save` can."""
        tensors = self._tensors[path]
        return sum(tensor == tensors[name] for tensor in tensors.values()) > 1

    def read(self, path: Path, name: str) -> torch.Tensor:
        try:
            tensor = self._tensors[path][name].read()
            if _version(path) == self._versions[path]:
                return tensor
        except EOFError:
            pass
        except OSError as error:
            raise WeightpressError(f"cannot read {path}: {error}") from error
        raise InputError(f"{path} changed while it was being read")
