"""Reads the headers of safetensors files, and writes such files one tensor at a time.

The safetensors package does the reading. It writes only whole files, which would have to fit in
memory and could not be shared among threads or ranks, so the writing is ours.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from weightpress.errors import InputError, error_context
from weightpress.specs import Spec

# The largest models have some 300,000 tensors, and under 1 MB of header to a file.
MAX_TENSORS, MAX_HEADER_BYTES = 2_000_000, 100_000_000
DTYPES = {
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
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def as_bytes(tensor: torch.Tensor, planned: Spec) -> torch.Tensor:
    """A tensor's bytes. Raises unless it has the shape and dtype that the header was given."""
    if Spec.of(tensor) != planned:
        raise InputError(f"planned {planned} but got {Spec.of(tensor)}; did the source change?")
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class TensorLocation(NamedTuple):
    """Where a tensor's bytes belong in a file that `create` has begun."""

    spec: Spec
    path: Path
    offset: int

    def write(self, tensor: torch.Tensor) -> None:
        self.write_bytes(0, as_bytes(tensor, self.spec).cpu())

    def write_bytes(self, start: int, data: torch.Tensor) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset + start)
            file.write(data.numpy().data)
            if len(data) >= 1 << 20 and hasattr(os, "posix_fadvise"):
                # This starts the write to disk now, and not when the shard is synced.
                advice = os.POSIX_FADV_DONTNEED
                os.posix_fadvise(file.fileno(), self.offset + start, len(data), advice)


def parse_spec(name: str, dtype: str, shape: Sequence[int]) -> Spec:
    if dtype not in DTYPES:
        raise InputError(f"tensor {name} has dtype {dtype}, which weightpress cannot read")
    if len(shape) > 16 or math.prod(max(size, 1) for size in shape) >= 1 << 48:
        raise InputError(f"tensor {name} has an impossible shape, {list(shape[:17])}")
    return Spec(tuple(shape), DTYPES[dtype])


def check_tensor_count(path: Path, count: int) -> None:
    if count > MAX_TENSORS:
        raise InputError(f"{path} lists {count:,} tensors, and the limit is {MAX_TENSORS:,}")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(16).removeprefix(b"\xef\xbb\xbf").startswith(b"version http"):
            raise InputError(f"{path} is a Git LFS pointer, not its contents; run `git lfs pull`")


def open_file(path: Path) -> Any:
    """Open a file with pread. With mmap, every page that was read would stay resident."""
    return safe_open(path, "pt", backend="pread")


def read_header(path: Path) -> dict[str, Spec]:
    """Each tensor of a file, in the order of its data."""
    with path.open("rb") as file, error_context(str(path)):
        if (length := int.from_bytes(file.read(8), "little")) > MAX_HEADER_BYTES:
            raise InputError(
                f"it is not a safetensors file, or its header of {length:,} bytes is above the "
                f"limit of {MAX_HEADER_BYTES:,}"
            )
        try:
            header = open_file(path)
        except SafetensorError as error:
            raise InputError(
                f"it is truncated, or its header does not describe its contents ({error})"
            ) from None
        entries = ((name, header.get_slice(name)) for name in header.offset_keys())
        specs = {name: parse_spec(name, e.get_dtype(), e.get_shape()) for name, e in entries}
    check_tensor_count(path, len(specs))
    return specs


def create(path: Path, specs: Mapping[str, Spec]) -> dict[str, TensorLocation]:
    """Write a file's header, and return where each tensor belongs.

    Data that already follows the header is kept: another rank or an earlier run wrote it.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):  # keeps each aligned
        shape, dtype = specs[name]
        offsets[name] = start = end
        end += specs[name].nbytes
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InputError("a shard would hold more tensors than its header can; use smaller shards")
    path.touch()
    with path.open("r+b") as file:
        file.write(len(text).to_bytes(8, "little") + text)
    data_start = 8 + len(text)
    return {name: TensorLocation(specs[name], path, data_start + offsets[name]) for name in specs}
