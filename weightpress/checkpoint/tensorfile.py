"""Reads and writes safetensors files one tensor at a time.

The safetensors package checks headers for us. It cannot do the rest in bounded memory: it writes
only whole files, and every page that it has mapped for reading stays resident.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from weightpress.errors import InputError
from weightpress.formats.base import Spec

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Slot(NamedTuple):
    """Where a tensor's bytes lie."""

    spec: Spec
    path: Path
    offset: int

    def read(self) -> torch.Tensor:
        data = torch.empty(self.spec.nbytes, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != len(data):
                raise InputError(f"{self.path} became shorter while it was being read")
        if not len(data):
            return torch.empty(self.spec.shape, dtype=self.spec.dtype, device="cpu")
        return data.view(self.spec.dtype).view(self.spec.shape)

    def write(self, tensor: torch.Tensor) -> None:
        if Spec.of(tensor) != self.spec:
            raise InputError(
                f"planned {self.spec} but got {Spec.of(tensor)}; did the source change?"
            )
        if tensor.numel():
            data = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            with self.path.open("r+b") as file:
                file.seek(self.offset)
                file.write(data.numpy().data)


def parse_spec(name: str, dtype: str, shape: Sequence[int]) -> Spec:
    if dtype not in _DTYPES:
        raise InputError(f"tensor {name} has dtype {dtype}, which weightpress cannot read")
    return Spec(tuple(shape), _DTYPES[dtype])


def read_header(path: Path) -> dict[str, Slot]:
    """Each tensor of a file, in the order of its data."""
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise InputError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError as error:
            raise InputError(f"{path} is truncated or not a safetensors file ({error})") from None
        length = int.from_bytes(start, "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    entries = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    return {
        name: Slot(
            parse_spec(name, e["dtype"], e["shape"]), path, 8 + length + e["data_offsets"][0]
        )
        for name, e in entries
    }


def create(path: Path, specs: Mapping[str, Spec]) -> dict[str, Slot]:
    """Start a file with its header. The tensors may then be written in any order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):  # keeps each aligned
        offsets[name], end = end, end + specs[name].nbytes
        shape, dtype = specs[name]
        header[name] = {
            "dtype": _CODES[dtype],
            "shape": shape,
            "data_offsets": [offsets[name], end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    return {name: Slot(specs[name], path, 8 + len(text) + offsets[name]) for name in specs}
