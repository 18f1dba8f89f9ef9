"""Reads and writes safetensors files one tensor at a time.

The safetensors package maps a whole file to open it, and writes only whole files. Either takes as
much address space as a shard, so both are done here.
"""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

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
METADATA = "__metadata__"  # the one key of a header that names no tensor


class TensorLocation(NamedTuple):
    """Where a tensor's bytes lie in a file, or belong in one that `create` has begun."""

    spec: Spec
    path: Path
    offset: int
    # Turns the file's tensor into the model's as it is read, or the reverse as it is written.
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None

    def read(self) -> torch.Tensor:
        """The tensor, on the CPU. Raises EOFError if the file ends too early."""
        data = torch.empty(self.spec.numel, dtype=self.spec.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.view(torch.uint8).numpy().data) != self.spec.nbytes:
                raise EOFError
        tensor = data.reshape(self.spec.shape)
        return self.convert(tensor) if self.convert else tensor

    def bytes_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """What to write. Raises unless it has the shape and dtype that the header was given."""
        tensor = self.convert(tensor) if self.convert else tensor
        if Spec.of(tensor) != self.spec:
            raise InputError(
                f"planned {self.spec} but got {Spec.of(tensor)}; did the source change?"
            )
        return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)

    def write(self, tensor: torch.Tensor) -> None:
        self.write_bytes(0, self.bytes_of(tensor).cpu())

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


def read_header(path: Path) -> dict[str, TensorLocation]:
    """Each tensor of a file, in the order of its data."""
    with path.open("rb") as file, error_context(str(path)):
        if (length := int.from_bytes(file.read(8), "little")) > MAX_HEADER_BYTES:
            raise InputError(
                f"it is not a safetensors file, or its header of {length:,} bytes is above the "
                f"limit of {MAX_HEADER_BYTES:,}"
            )
        try:
            entries = _parse_header(file.read(length))
        except (ValueError, RecursionError) as error:
            raise _damaged(str(error)) from None
        start = end = 8 + length
        locations = {}
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            spec = parse_spec(name, entry["dtype"], entry["shape"])
            if entry["data_offsets"] != [end - start, end - start + spec.nbytes]:
                raise _damaged(f"tensor {name} has the wrong offsets")
            locations[name] = TensorLocation(spec, path, end)
            end += spec.nbytes
        if (size := path.stat().st_size) != end:
            raise _damaged(f"it has {size:,} bytes, not {end:,}")
    check_tensor_count(path, len(locations))
    return locations


def _damaged(detail: str) -> InputError:
    return InputError(f"it is truncated, or its header does not describe its contents ({detail})")


def _parse_header(text: bytes) -> dict[str, Any]:
    """Each tensor's entry, with the types of its fields checked."""
    entries = json.loads(text.decode())
    if not isinstance(entries, dict):
        raise ValueError("it is no JSON object")
    entries.pop(METADATA, None)
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(), "shape": [*shape], "data_offsets": [start, end]} if all(
                type(number) is int and number >= 0 for number in (*shape, start, end)
            ):
                name.encode()  # raises at half of a surrogate pair
            case _:
                raise ValueError(f"tensor {name} needs a dtype, a shape and two offsets")
    return entries


def create(path: Path, specs: Mapping[str, Spec]) -> dict[str, TensorLocation]:
    """Write a file's header, and return where each tensor belongs.

    Data that already follows the header is kept: another rank or an earlier run wrote it.
    """
    header: dict[str, object] = {METADATA: {"format": "pt"}}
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
