"""Files of `torch.save`, such as pytorch_model.bin. They are opened with `weights_only=True`."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from weightpress.checkpoint.io.safetensors_file import DTYPES, check_tensor_count
from weightpress.errors import InputError
from weightpress.specs import Spec

SUFFIXES = (".bin", ".pt", ".pth")


def load(path: Path) -> tuple[dict[str, torch.Tensor], bool]:
    """The tensors, and whether they are mapped. A file from before torch 1.6 is read whole."""
    try:
        mapped = _can_map(path)
        with warnings.catch_warnings(action="ignore"):
            state: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except PermissionError:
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
        plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
        if not plain or tensor.dtype not in DTYPES.values() or not tensor.is_cpu:
            raise InputError(f"{path}: tensor {name} is of a kind that weightpress cannot read")
        if Spec.of(tensor).nbytes > max(16 * path.stat().st_size, 1 << 26):
            raise InputError(f"{path}: tensor {name} is {Spec.of(tensor)}, far more than the file")
    return {name: tensor.detach() for name, tensor in state.items()}, mapped


def _can_map(path: Path) -> bool:
    """Whether the file is an uncompressed zip. torch would map a compressed one too, as junk."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return False
        return all(m.compress_type == zipfile.ZIP_STORED for m in zipfile.ZipFile(file).infolist())
