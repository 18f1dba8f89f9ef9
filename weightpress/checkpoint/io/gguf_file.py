"""Reads and writes the header of a GGUF file. Its tensors then go one at a time, as any others.

The gguf package writes the header, and knows the types. Its reader believes every count in a file,
and takes many seconds for a vocabulary, so the header is read here.
"""

import importlib
import math
import os
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from weightpress.checkpoint.io.safetensors_file import MAX_HEADER_BYTES, MAX_TENSORS
from weightpress.errors import BackendError, InputError
from weightpress.specs import Spec

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # for `struct`
_STRING, _ARRAY, _ALIGNMENT = 8, 9, 32


def import_gguf() -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError:
        raise BackendError('this needs the gguf package: pip install "weightpress[gguf]"') from None


def is_gguf(location: Any) -> bool:
    """Whether a user's path names a GGUF file."""
    name = os.fspath(location) if isinstance(location, os.PathLike) else location
    named = isinstance(name, str) and name.lower().endswith(".gguf")
    return named and not os.path.isdir(os.path.expanduser(name))


class Record(NamedTuple):
    type: str  # llama.cpp's name
    shape: tuple[int, ...]  # in torch's order
    offset: int = 0  # in the file

    @property
    def stored(self) -> Spec:
        """As floats, or else as the bytes of each row."""
        if self.type in DTYPES:
            return Spec(self.shape, DTYPES[self.type])
        gguf = import_gguf()
        size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        if self.shape[-1] % size:
            raise InputError(f"rows of {self.shape[-1]} are not whole blocks of {self.type}")
        return Spec((*self.shape[:-1], self.shape[-1] // size * nbytes), torch.uint8)


class Header(NamedTuple):
    metadata: dict[str, Any]
    records: dict[str, Record]


class _Cursor:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._end, self.at = file, min(size, MAX_HEADER_BYTES), 0
        self._strings = MAX_TENSORS  # that arrays may still hold

    def take(self, count: int) -> bytes:
        self.at += count
        if self.at > self._end or len(data := self._file.read(count)) < count:
            raise _damaged(f"the header runs past byte {self._end:,}")
        return data

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        (kind,), count = self.numbers("I"), None
        if kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind != _STRING and kind not in _NUMBERS:
            raise _damaged(f"a value has the type {kind}")
        if count is None:
            return self.text() if kind == _STRING else self.numbers(_NUMBERS[kind])[0]
        self._strings -= count * (kind == _STRING)
        if count > MAX_TENSORS or self._strings < 0:
            raise _damaged(f"an array of {count:,} values is above the limit of {MAX_TENSORS:,}")
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(_NUMBERS[kind], count))


def _damaged(detail: str) -> InputError:
    return InputError(f"it is truncated, or its header does not describe its contents ({detail})")


def read_header(file: IO[bytes], size: int) -> Header:
    """Raises unless the tensors lie in the file's `size` bytes, in order."""
    cursor, types = (
        _Cursor(file, size),
        {int(t): t.name for t in import_gguf().GGMLQuantizationType},
    )
    if size < 4 or cursor.take(4) != b"GGUF":
        raise InputError("it is not a GGUF file")
    if (version := cursor.numbers("I")[0]) not in (2, 3):
        raise InputError(f"its GGUF version is {version}; only little-endian 2 and 3 can be read")
    tensors, keys = cursor.numbers("Q", 2)
    if max(tensors, keys) > 1 << 16:
        raise _damaged(f"it lists {tensors:,} tensors and {keys:,} keys")
    metadata = {cursor.text(): cursor.value() for _ in range(keys)}
    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() > 1:
        raise _damaged(f"its alignment is {alignment!r:.40}")

    records, end, padded = {}, 0, 0
    for _ in range(tensors):
        name, (rank,) = cursor.text()[:128], cursor.numbers("I")
        if not 1 <= rank <= 4 or not math.prod(shape := cursor.numbers("Q", rank)[::-1]):
            raise _damaged(f"tensor {name} has an impossible shape")
        (kind,), (offset,) = cursor.numbers("I"), cursor.numbers("Q")
        if kind not in types:
            raise InputError(f"tensor {name} has the type {kind}, which the gguf package lacks")
        if offset != padded or name in records:
            raise _damaged(f"tensor {name} has the wrong offset, or is listed twice")
        records[name] = Record(types[kind], shape, offset)
        end = offset + records[name].stored.nbytes
        padded = end + -end % alignment
    start = cursor.at + -cursor.at % alignment
    if records and start + end > size:
        raise _damaged(f"it has {size:,} bytes, not {start + end:,}")
    return Header(metadata, {n: r._replace(offset=start + r.offset) for n, r in records.items()})


def make_header(
    metadata: Mapping[str, Any], records: Mapping[str, Record]
) -> tuple[bytes, dict[str, Record], int]:
    """The header's bytes, the records with their offsets, and the size of the file."""
    gguf = import_gguf()
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "header"), metadata["general.architecture"])
        for key, value in metadata.items():
            if key != "general.architecture":
                kind = gguf.GGUFValueType.get_type(value)
                writer.add_key_value(
                    key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
                )
        for name, record in records.items():
            kind = gguf.GGMLQuantizationType[record.type]
            writer.add_tensor_info(name, record.shape, None, record.stored.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = path.read_bytes()
    placed, end = {}, len(header)
    for name, record in records.items():
        placed[name] = record._replace(offset=end + -end % _ALIGNMENT)
        end = placed[name].offset + record.stored.nbytes
    return header, placed, end + -end % _ALIGNMENT
