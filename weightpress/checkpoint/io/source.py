"""Opens SRC: a model folder, one file of weights or a Hub id."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from weightpress.checkpoint.io import filenames, hub, torch_file
from weightpress.checkpoint.io.filenames import CONFIG, JOB, PARTIAL, STANDARD, pick_weights
from weightpress.checkpoint.io.safetensors_file import check_tensor_count, refuse_lfs_pointer
from weightpress.checkpoint.io.tensor_reader import TensorReader
from weightpress.errors import InputError
from weightpress.specs import Spec

Location = str | os.PathLike[str]
Json = dict[str, Any]
MAX_JSON_BYTES = 300_000_000


@dataclass(frozen=True)
class Source:
    """A checkpoint's config and headers. If only headers were fetched, it has no files."""

    name: str
    config: Json
    specs: dict[str, Spec]
    paths: dict[str, Path] = field(default_factory=dict)  # the file that holds each tensor
    side_files: dict[str, Path] = field(default_factory=dict)  # the tokenizer and so on
    folder: Path | None = None
    reader: TensorReader = field(default_factory=TensorReader)
    headers_only: bool = False  # the caller wants no weight read

    def read(self, name: str) -> torch.Tensor:
        """One tensor, on the CPU."""
        return self.reader.read(self.paths[name], name)

    def fingerprints(self) -> Json:
        """A fingerprint of each file that the output depends on, which any change to it alters."""
        files = {path: path.stat() for path in set(self.paths.values())}
        fingerprints: Json = {
            path.name: [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            for path, stat in sorted(files.items())
        }
        return fingerprints | {CONFIG: hashlib.sha256(ascii(self.config).encode()).hexdigest()}


def open_source(src: Location, *, headers_only: bool = False) -> Source:
    """Open a checkpoint. With `headers_only`, one on the Hub is not downloaded."""
    name = os.fspath(src)
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        source = _open_folder(name, path)
    elif path.is_file():
        beside_config = path.name in STANDARD and (path.parent / CONFIG).is_file()
        source = _open_folder(name, path.parent, path.name) if beside_config else _open(name, path)
    elif not isinstance(src, str) or not _could_be_hub_id(name):
        raise InputError(f"source {name} does not exist")
    elif headers_only and (remote := hub.read_headers(name)):
        config, specs = remote
        source = Source(name, read_json(config) if config else {}, specs)
    else:
        source = _open_folder(name, hub.download(name))
    return replace(source, headers_only=headers_only)


def read_json(path: Path) -> Json:
    """A JSON object, in any Unicode encoding, with or without a byte-order mark."""
    _require_file(path)
    refuse_lfs_pointer(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is above the limit of {MAX_JSON_BYTES:,} bytes for JSON")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _could_be_hub_id(name: str) -> bool:
    is_file = name.endswith((".safetensors", *torch_file.SUFFIXES))
    return not is_file and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def _require_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to {path.readlink()}, which is missing")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file")


def _snapshot(folder: Path) -> Path:
    """The model's snapshot if `folder` is a repository in a Hub cache, and else `folder`."""
    if not (folder / "snapshots").is_dir() or (folder / CONFIG).exists():
        return folder
    found, main = sorted((folder / "snapshots").iterdir()), folder / "refs" / "main"
    if main.is_file():
        found = [path for path in found if path.name.encode() == main.read_bytes().strip()]
    if len(found) != 1:
        raise InputError(f"{folder} is part of a Hub cache; name one folder of its snapshots")
    return found[0]


def _list_files(folder: Path) -> list[str]:
    """Every file below `folder`. Only top-level links to folders are followed, and none upward."""
    links = [path for path in folder.iterdir() if path.is_symlink()]
    outward = [link for link in links if not folder.resolve().is_relative_to(link.resolve())]
    return sorted(
        Path(root, file).relative_to(folder).as_posix()
        for top in (folder, *outward)
        for root, _, names in os.walk(top)
        for file in names
    )


def _open_folder(name: str, folder: Path, chosen: str | None = None) -> Source:
    if (folder / PARTIAL / JOB).exists() and not (folder / CONFIG).exists():
        raise InputError(f"{name} is an unfinished output; run its command again to finish it")
    folder = _snapshot(folder)
    files = _list_files(folder)
    source = _open(name, folder / (chosen or pick_weights(name, files)))
    config = read_json(folder / CONFIG) if CONFIG in files else {}
    others = {file: folder / file for file in filenames.side_files(files)}
    for path in others.values():
        _require_file(path)
    # Drop a tied head, which `torch.save` lists beside its embedding and safetensors leaves out.
    head = "lm_head.weight"
    file = config.get("tie_word_embeddings", True) and source.paths.get(head)
    if file and source.specs[head].numel and source.reader.is_alias(file, head):
        del source.specs[head], source.paths[head]
    return replace(source, config=config, side_files=others, folder=folder)


def _open(name: str, path: Path) -> Source:
    """Read the headers of one file of weights, or of all the shards that an index lists."""
    source = Source(name, {}, {})
    shard_of = _read_index(path) if path.name.endswith(".index.json") else None
    for shard in [path.name] if shard_of is None else sorted(set(shard_of.values())):
        _require_file(file := path.parent / shard)
        refuse_lfs_pointer(file)
        for key, spec in source.reader.specs(file).items():
            if key not in source.specs or (shard_of and shard_of.get(key) == shard):
                source.specs[key], source.paths[key] = spec, file
        check_tensor_count(path, len(source.specs))
    for key, shard in (shard_of or {}).items():
        if key not in source.specs:
            raise InputError(f"{path} lists tensor {key}, but {shard} does not hold it")
    return source


def _read_index(index: Path) -> dict[str, str]:
    """The index's `weight_map`, from each tensor's name to its shard's, once it is checked."""
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise InputError(f"{index} needs a weight_map from tensor names to file names")
    check_tensor_count(index, len(shard_of))
    for shard in sorted(set(shard_of.values())):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise InputError(f"{index} points outside its folder, to {shard}")
        if not os.path.lexists(index.parent / shard):
            raise InputError(f"{index} lists the shard {shard}, which is missing")
    return shard_of
