"""Reads and writes safetensors files one tensor at a time.

The safetensors package checks headers for us. It cannot do the rest in bounded memory: it writes
only whole files, and every page that it has mapped for reading stays resident.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from weightpress.checkpoint.weights import naming
from weightpress.errors import InputError, WeightpressError
from weightpress.formats.base import Spec

# The largest models have some 300,000 tensors, and under 1 MB of header to a file.
MOST_TENSORS, MOST_HEADER_BYTES = 2_000_000, 100_000_000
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
    if Spec.of(tensor) != planned:
        raise InputError(f"planned {planned} but got {Spec.of(tensor)}; did the source change?")
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def from_bytes(data: torch.Tensor, spec: Spec) -> torch.Tensor:
    if not len(data):
        return data.new_empty(spec.shape, dtype=spec.dtype)
    return data.view(spec.dtype).view(spec.shape)


class TensorLocation(NamedTuple):
    """Where a tensor's bytes lie. Only files of `torch.save` need the last two fields."""

    spec: Spec
    path: Path
    offset: int
    strides: tuple[int, ...] | None = None
    held: torch.Tensor | None = None

    @property
    def plain(self) -> bool:
        return self.strides is None and self.held is None

    @property
    def span(self) -> int:
        """The bytes from its first element to its last."""
        if self.strides is None:
            return self.spec.nbytes
        steps = zip(self.spec.shape, self.strides, strict=True)
        return (1 + sum((size - 1) * step for size, step in steps)) * self.spec.dtype.itemsize

    def read(self) -> torch.Tensor:
        if self.held is not None:
            return self.held.contiguous()
        data = torch.empty(self.span, dtype=torch.uint8, device="cpu")
        self.read_bytes(0, data)
        if self.strides is None:
            return from_bytes(data, self.spec)
        return data.view(self.spec.dtype).as_strided(self.spec.shape, self.strides).contiguous()

    def read_bytes(self, start: int, data: torch.Tensor) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start)
                count = file.readinto(data.numpy().data)
        except OSError as error:
            raise WeightpressError(f"cannot read {self.path}: {error.strerror}") from error
        if count != len(data):
            raise InputError(f"{self.path} became shorter while it was being read")

    def write(self, tensor: torch.Tensor) -> None:
        self.write_bytes(0, as_bytes(tensor, self.spec).cpu())

    def write_bytes(self, start: int, data: torch.Tensor) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset + start)
            file.write(data.numpy().data)
            if len(data) >= 1 << 20 and hasattr(os, "posix_fadvise"):
                # The disk starts on them now, and not when the shard is synced.
                advice = os.POSIX_FADV_DONTNEED
                os.posix_fadvise(file.fileno(), self.offset + start, len(data), advice)


def parse_spec(name: str, dtype: str, shape: Sequence[int]) -> Spec:
    if dtype not in DTYPES:
        raise InputError(f"tensor {name} has dtype {dtype}, which weightpress cannot read")
    if len(shape) > 16 or math.prod(max(size, 1) for size in shape) >= 1 << 48:
        raise InputError(f"tensor {name} has an impossible shape, {list(shape[:17])}")
    return Spec(tuple(shape), DTYPES[dtype])


def require_count(path: Path, count: int) -> None:
    if count > MOST_TENSORS:
        raise InputError(f"{path} lists {count:,} tensors, and the limit is {MOST_TENSORS:,}")


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(16).removeprefix(b"\xef\xbb\xbf").startswith(b"version http"):
            raise InputError(f"{path} is a Git LFS pointer, not its contents; run `git lfs pull`")


def read_header(path: Path) -> dict[str, TensorLocation]:
    """Each tensor of a file, in the order of its data."""
    refuse_pointer(path)
    with path.open("rb") as file, naming(str(path)):
        length = int.from_bytes(file.read(8), "little")
        if length > MOST_HEADER_BYTES:
            raise InputError(
                f"it is not a safetensors file, or its header of {length:,} bytes is above the "
                f"limit of {MOST_HEADER_BYTES:,}"
            )
        try:
            with safe_open(path, "numpy"):
                header = json.loads(file.read(length), object_pairs_hook=_unique)
        except SafetensorError as error:
            raise InputError(
                f"it is truncated, or its header does not describe its contents ({error})"
            ) from None
        header.pop("__metadata__", None)
        if not all(isinstance(entry, dict) for entry in header.values()):
            raise InputError("its header must describe each tensor with a JSON object")
        locations = {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            spec = parse_spec(name, entry["dtype"], entry["shape"])
            locations[name] = TensorLocation(spec, path, 8 + length + entry["data_offsets"][0])
    require_count(path, len(locations))
    return locations


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise InputError(f"its header lists {name} twice")
    return entries


def create(path: Path, specs: Mapping[str, Spec]) -> dict[str, TensorLocation]:
    """Write a file's header, and leave what follows it. The tensors may come in any order."""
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
    if len(text) > MOST_HEADER_BYTES:
        raise InputError("a shard would hold more tensors than its header can; use smaller shards")
    path.touch()
    with path.open("r+b") as file:
        file.write(len(text).to_bytes(8, "little") + text)
    return {
        name: TensorLocation(specs[name], path, 8 + len(text) + offsets[name]) for name in specs
    }
