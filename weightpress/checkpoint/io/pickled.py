"""Files of `torch.save`, such as pytorch_model.bin. They are opened with `weights_only=True`."""

import pickle
import struct
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from weightpress.checkpoint.io.tensorfile import (
    DTYPES,
    TensorLocation,
    refuse_pointer,
    require_count,
)
from weightpress.errors import InputError
from weightpress.formats.base import Spec


def read_locations(path: Path) -> dict[str, TensorLocation]:
    """Where each tensor lies. A file from before torch 1.6 does not say, and is held in memory."""
    refuse_pointer(path)
    try:
        if records := _records(path):
            locations = {n: _locate(t, path, records) for n, t in _load(path, "meta").items()}
            if all(locations.values()):
                return {name: location for name, location in locations.items() if location}
        return {
            n: TensorLocation(Spec.of(t), path, 0, held=t) for n, t in _load(path, "cpu").items()
        }
    except (InputError, PermissionError):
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


def _load(path: Path, device: str) -> dict[str, torch.Tensor]:
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        state: Any = torch.load(file, map_location=device, weights_only=True, mmap=False)
    if not isinstance(state, dict):
        raise InputError(f"{path} must hold tensors by name, got {type(state).__name__}")
    require_count(path, len(state))
    for name, tensor in state.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor)):
            raise InputError(f"{path}: {name} must be a tensor, got {type(tensor).__name__}")
        plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
        if not plain or tensor.dtype not in DTYPES.values() or tensor.device.type != device:
            raise InputError(f"{path}: tensor {name} is of a kind that weightpress cannot read")
        if Spec.of(tensor).nbytes > max(16 * path.stat().st_size, 1 << 26):
            raise InputError(f"{path}: tensor {name} is {Spec.of(tensor)}, far more than the file")
    return {name: tensor.detach() for name, tensor in state.items()}


def _records(path: Path) -> dict[int, int]:
    """The sizes of an archive's members by their offsets, if they can be read where they lie."""
    records = {}
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return {}
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                swapped = member.filename.endswith("/byteorder") and archive.read(member) == b"big"
                if swapped or member.compress_type != zipfile.ZIP_STORED:
                    return {}
                file.seek(member.header_offset + 26)  # the lengths of its name and its extras
                start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                records[start] = member.file_size
    return records


def _locate(tensor: torch.Tensor, path: Path, records: dict[int, int]) -> TensorLocation | None:
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", -1)
    skipped = int(tensor.storage_offset()) * tensor.element_size()
    strides = None if tensor.is_contiguous() else tensor.stride()
    location = TensorLocation(Spec.of(tensor), path, start + skipped, strides)
    return (
        location if not location.span or skipped + location.span <= records.get(start, -1) else None
    )
