"""Opens a GGUF file, or the parts of a split one, as a Hugging Face checkpoint."""

import json
import os
import posixpath
import re
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import torch

from weightpress.checkpoint.dialects.gguf import Gguf, architectures, rope, vocabulary
from weightpress.checkpoint.dialects.gguf.tensors import EMBEDDING, HEAD, Link, experts_of, links
from weightpress.checkpoint.io import hub
from weightpress.checkpoint.io.gguf_file import DTYPES, Header, Record, import_gguf, read_header
from weightpress.checkpoint.io.safetensors_file import TensorLocation, refuse_lfs_pointer
from weightpress.checkpoint.io.source import Address, Json, Source, path_name
from weightpress.errors import InputError, WeightpressError, error_context, foreign_errors
from weightpress.formats.gguf import GGUF_FORMATS
from weightpress.planning.plan import ModelWeight
from weightpress.planning.roles import Role
from weightpress.specs import Spec, dtype_name

_SPLIT = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", re.DOTALL | re.IGNORECASE)
_ROLES = {EMBEDDING: Role.EMBEDDING, HEAD: Role.HEAD}


class _File(NamedTuple):
    path: Path | None  # None if it was not downloaded
    header: Header
    open: Callable[[], IO[bytes]]

    def read(self, name: str) -> torch.Tensor:
        """A small tensor of floats."""
        record = self.header.records[name]
        if record.type not in DTYPES or record.stored.numel > 1 << 16:
            raise InputError(f"tensor {name} must be a short list of floats")
        with self.open() as file:
            file.seek(record.offset)
            return torch.frombuffer(
                bytearray(file.read(record.stored.nbytes)), dtype=DTYPES[record.type]
            )


def _open_local(path: Path) -> _File:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        return _File(path, read_header(file, path.stat().st_size), lambda: path.open("rb"))


@contextmanager
def _hub_errors(repo: hub.Repo) -> Iterator[None]:
    try:
        yield
    except WeightpressError:
        raise
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        raise InputError(repo.explain(error)) from error


def _open_remote(repo: hub.Repo, headers_only: bool, name: str) -> _File:
    with _hub_errors(repo):
        if not headers_only or repo.has_cached(name):
            return _open_local(repo.fetch(name))
        with repo.open(name) as file:
            return _File(None, read_header(file, file.size), partial(repo.open, name))


def _open_files(at: Address, name: str, headers_only: bool) -> list[_File]:
    """Any part of a split file stands for them all."""
    open_file: Callable[[str], _File]
    path, on_hub = Path(os.path.expanduser(name)), re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", name)
    if path.exists():
        if at.revision or at.subfolder:
            raise InputError("it is a file, which has no revisions or subfolders")
        file, open_file = str(path), lambda part: _open_local(Path(part))
    elif isinstance(at.src, str) and on_hub and not os.path.isdir(on_hub[1]):
        repo = hub.Repo(on_hub[1], at.revision, "", at.access)
        file = posixpath.join(at.subfolder or "", on_hub[2])
        open_file = partial(_open_remote, repo, headers_only)
    else:
        raise InputError("it does not exist")
    first = open_file(file)
    count, split = first.header.metadata.get("split.count") or 1, _SPLIT.fullmatch(file)
    if count == 1:
        return [first]
    if not split or count != int(split[3]):
        raise InputError(
            f"it is one of {count!r:.20} parts, whose names must end like -00001-of-00002.gguf"
        )
    names = [f"{split[1]}{number:05}{split[2]}" for number in range(1, count + 1)]
    files = [first if part == file else open_file(part) for part in names]
    numbers = [part.header.metadata.get("split.no") for part in files]
    total = len({tensor for part in files for tensor in part.header.records})
    if numbers != [*range(count)] or total != files[0].header.metadata.get("split.tensors.count"):
        raise InputError("its parts do not belong together")
    return files


def open_gguf(at: Address, headers_only: bool) -> Source:
    """The tokenizer is made only for a `whole` address, as side files in a temporary folder."""
    name = path_name(at.src, "the source")
    with error_context(name):
        try:
            files = _open_files(at, name, headers_only)
            source = _as_source(name, files)
        except OSError as error:
            raise InputError(f"cannot read it: {error}") from error
    source = replace(source, headers_only=headers_only)
    return _with_tokenizer(source, files[0].header) if at.whole else source


def _config(files: list[_File], homes: dict[str, _File]) -> Json:
    metadata, shapes = (
        files[0].header.metadata,
        {n: f.header.records[n].shape for n, f in homes.items()},
    )
    config = architectures.to_config(keys := architectures.Keys(metadata), shapes)
    tables = {
        n: partial(homes[n].read, n) for n in (rope.DIVISORS, rope.LONG, rope.SHORT) if n in homes
    }
    config |= rope.to_config(keys, config, tables) | vocabulary.token_ids(metadata)
    # The file names no dtype for activations. Gemma's overflow in fp16.
    types = {homes[n].header.records[n].type for n, shape in shapes.items() if len(shape) > 1}
    halves = types <= {"F16", "F32"} and not keys.architecture.startswith("gemma")
    dtype = torch.float32 if types == {"F32"} else torch.float16 if halves else torch.bfloat16
    return config | {"vocab_size": shapes.get(EMBEDDING, (0,))[0], "dtype": dtype_name(dtype)}


def _as_source(name: str, files: list[_File]) -> Source:
    homes = {tensor: file for file in files for tensor in file.header.records}
    config = _config(files, homes)
    known = links(files[0].header.metadata["general.architecture"], config)
    used = {rope.DIVISORS, rope.LONG, rope.SHORT, *(link.name for link in known.values())}
    if stray := homes.keys() - used:
        raise InputError(
            f"it holds {min(stray)}, for which {config['architectures'][0]} has no place"
        )
    source, foreign = Source(name, config, {}, entry=files[0].path, is_gguf=True), Counter[str]()
    for key, link in known.items():
        if link.name not in homes:
            if link.required:
                raise InputError(f"it lacks the tensor {link.name}")
            continue
        file = homes[link.name]
        record = _part(file.header.records[link.name], link, config)
        link.check(record.shape)
        restore, spec = link.converter(to_file=False), Spec(record.shape, torch.float32)
        if record.type in GGUF_FORMATS and len(record.shape) == 2:
            format, role = GGUF_FORMATS[record.type](), _ROLES.get(link.name, Role.LINEAR)
            source.packed.append(
                ModelWeight(key, spec, format, role=role, parts=format.specs(spec))
            )
            key, spec = key.removesuffix("weight") + "blocks", record.stored
        elif record.type not in DTYPES:
            restore = partial(_decode, record.type, restore)
            foreign[record.type] += 1
        elif not link.plus_one:
            spec = record.stored
        source.specs[key] = spec
        if file.path:
            source.paths[key] = file.path
            source.reader.add(key, TensorLocation(record.stored, file.path, record.offset, restore))
    source.caveats.extend(
        f"{count} tensors are in {kind}, for which weightpress has no kernel. The gguf package "
        "decodes them, and they count as dense."
        for kind, count in foreign.items()
    )
    config |= {"quantization_config": {"quant_method": Gguf.method}} if source.packed else {}
    return source


def _part(record: Record, link: Link, config: Json) -> Record:
    """The tensor, or the link's expert in it, in the shape that transformers wants."""
    if "_inp_shexp." in link.name:
        return record._replace(shape=(1, record.shape[-1]))
    if link.expert is None:
        return record
    if len(record.shape) != 3 or record.shape[0] != experts_of(config):
        raise InputError(f"{link.name} is {list(record.shape)}, not {experts_of(config)} matrices")
    one = record._replace(shape=record.shape[1:])
    return one._replace(offset=record.offset + link.expert * one.stored.nbytes)


def _decode(
    kind: str, restore: Callable[[torch.Tensor], torch.Tensor], data: torch.Tensor
) -> torch.Tensor:
    gguf = import_gguf()
    with foreign_errors(f"the gguf package cannot decode {kind}"):
        dense = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind])
    return restore(torch.from_numpy(dense).float())


def _with_tokenizer(source: Source, header: Header) -> Source:
    try:
        contents = vocabulary.to_files(header.metadata)
    except InputError as error:
        return replace(source, warnings=[f"{source.name} gives no tokenizer files: {error}."])
    scratch = tempfile.TemporaryDirectory()
    files = {name: Path(scratch.name, name) for name in contents}
    for name, path in files.items():
        path.write_text(json.dumps(contents[name]))
    weakref.finalize(source.reader, scratch.cleanup)
    return replace(source, side_files=files, folder=Path(scratch.name))
