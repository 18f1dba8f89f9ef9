"""Files of `torch.save`, such as pytorch_model.bin. They are opened with `weights_only=True`."""

import pickle
import struct
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from weightpress.checkpoint.io.safetensors_file import (
    DTYPES,
    METADATA,
    TensorLocation,
    check_tensor_count,
)
from weightpress.errors import InputError
from weightpress.specs import Spec

SUFFIXES = (".bin", ".pt", ".pth")
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of a zip member's name and extra field


@dataclass(frozen=True)
class SavedTensor:
    """A view of a storage. Two that are equal are one tensor under two names."""

    spec: Spec
    strides: tuple[int, ...]
    path: Path
    offset: int  # of its first element: in the file, or in memory if it is `held`
    held: torch.Tensor | None = field(default=None, compare=False)

    def read(self) -> torch.Tensor:
        if self.held is not None:
            return self.held.clone(memory_format=torch.contiguous_format)
        shape, dtype = self.spec
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        span = Spec((last + 1 if self.spec.numel else 0,), dtype)
        data = TensorLocation(span, self.path, self.offset).read()
        return data.as_strided(shape, self.strides).contiguous()


def read_header(path: Path) -> dict[str, SavedTensor]:
    """Each tensor of a file. Unless the file is a zip as torch writes it, it is read whole."""
    if (members := _stored_members(path)) and (tensors := _locate(path, members)) is not None:
        return tensors
    return {
        name: SavedTensor(Spec.of(tensor), tensor.stride(), path, tensor.data_ptr(), tensor)
        for name, tensor in _load(path, "cpu").items()
    }


def _locate(path: Path, members: dict[int, int]) -> dict[str, SavedTensor] | None:
    """Where each tensor lies, without reading one. None if a storage is not among `members`.

    torch computes a storage's offset from its own layout, which is wrong for a file zipped again.
    """
    tensors = {}
    for name, tensor in _load(path, "meta").items():
        storage = tensor.untyped_storage()
        start = getattr(storage, "_checkpoint_offset", None)
        if start is None or members.get(start) != storage.nbytes():
            return None
        offset = start + int(tensor.storage_offset()) * tensor.element_size()
        tensors[name] = SavedTensor(Spec.of(tensor), tensor.stride(), path, offset)
    return tensors


def _stored_members(path: Path) -> dict[int, int]:
    """The size of each member of a zip, by the offset of its data. Empty unless all are raw."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return {}
        try:
            archive, sizes = zipfile.ZipFile(file), {}
            for member in archive.infolist():
                swapped = member.filename.endswith("/byteorder") and archive.read(member) == b"big"
                if swapped or member.compress_type != zipfile.ZIP_STORED:
                    return {}
                file.seek(member.header_offset)
                lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                sizes[file.tell() + sum(lengths)] = member.file_size
        except Exception:  # zipfile raises many kinds of error at a damaged file
            raise InputError(f"{path} is truncated, or a damaged zip") from None
    return sizes


def _load(path: Path, device: str) -> dict[str, torch.Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            state: Any = torch.load(path, map_location=device, weights_only=True, mmap=False)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # an unpickler raises almost anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading them could run code; "
                "save its tensors alone, or as safetensors"
            ) from None
        raise InputError(
            f"{path} is truncated, or not from torch.save with its default pickle protocol"
        ) from None

    if not isinstance(state, dict):
        raise InputError(f"{path} must hold tensors by name, got {type(state).__name__}")
    check_tensor_count(path, len(state))
    for name, tensor in state.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            raise InputError(f"{path}: {name} must be a tensor, got {type(tensor).__name__}")
        if name == METADATA or not name.isprintable():
            raise InputError(f"{path}: a tensor cannot be named {name!a}")
        plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
        plain &= tensor.device.type == device and tensor.ndim <= 16
        if not plain or tensor.dtype not in DTYPES.values():
            raise InputError(f"{path}: tensor {name} is of a kind that weightpress cannot read")
        if Spec.of(tensor).nbytes > max(16 * path.stat().st_size, 1 << 26):
            raise InputError(f"{path}: tensor {name} is {Spec.of(tensor)}, far more than the file")
    return {name: tensor.detach() for name, tensor in state.items()}
