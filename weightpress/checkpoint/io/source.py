"""Opens SRC: a model folder, one file of weights or a Hub id."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightpress.checkpoint.io import hub, pickled
from weightpress.checkpoint.io.filenames import (
    CONFIG,
    JOB,
    PARTIAL,
    STANDARD,
    pick_weights,
    side_files,
)
from weightpress.checkpoint.io.tensorfile import (
    TensorLocation,
    read_header,
    refuse_pointer,
    require_count,
)
from weightpress.errors import InputError
from weightpress.formats.base import Spec

_PICKLES = (".bin", ".pt", ".pth")
Location = str | os.PathLike[str]
Json = dict[str, Any]
MOST_JSON_BYTES = 300_000_000


@dataclass(frozen=True)
class Source:
    """A checkpoint's config and headers. Only one that is on disk has slots and side files."""

    name: str
    config: Json
    specs: dict[str, Spec]
    locations: dict[str, TensorLocation] = field(default_factory=dict)
    side_files: dict[str, Path] = field(default_factory=dict)  # tokenizer and so on
    folder: Path | None = None

    def stamps(self) -> Json:
        """For each file that the output depends on, something that any change to it changes."""
        files = {
            path: path.stat() for path in {location.path for location in self.locations.values()}
        }
        stamps: Json = {
            path.name: [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            for path, stat in sorted(files.items())
        }
        return stamps | {CONFIG: hashlib.sha256(ascii(self.config).encode()).hexdigest()}


def open_source(src: Location, *, headers_only: bool = False) -> Source:
    """Open a checkpoint. With `headers_only`, one on the Hub is not downloaded."""
    name = os.fspath(src)
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return _open_folder(name, path)
    if path.is_file():
        if path.name in STANDARD and (path.parent / CONFIG).is_file():
            return _open_folder(name, path.parent, path.name)
        locations = _read_weights(path)
        return Source(name, {}, _specs(locations), locations)
    if not isinstance(src, str) or not _could_be_hub_id(name):
        raise InputError(f"source {name} does not exist")
    if headers_only and (remote := hub.read_headers(name)):
        config, specs = remote
        return Source(name, read_json(config) if config else {}, specs)
    return _open_folder(name, hub.download(name))


def read_json(path: Path) -> Json:
    """A JSON object, in any Unicode encoding, with or without a byte-order mark."""
    _require_file(path)
    refuse_pointer(path)
    if path.stat().st_size > MOST_JSON_BYTES:
        raise InputError(f"{path} is above the limit of {MOST_JSON_BYTES:,} bytes for JSON")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _could_be_hub_id(name: str) -> bool:
    is_file = name.endswith((".safetensors", *_PICKLES))
    return not is_file and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def _require_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to {path.readlink()}, which is missing")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file")


def _snapshot(folder: Path) -> Path:
    """The model itself, if `folder` is its entry in a Hub cache."""
    if not (folder / "snapshots").is_dir() or (folder / CONFIG).exists():
        return folder
    found, main = sorted((folder / "snapshots").iterdir()), folder / "refs" / "main"
    if main.is_file():
        found = [path for path in found if path.name.encode() == main.read_bytes().strip()]
    if len(found) != 1:
        raise InputError(f"{folder} is part of a Hub cache; name one folder of its snapshots")
    return found[0]


def _list_files(folder: Path) -> list[str]:
    """Links to folders are followed at the top only, and not if they lead back up."""
    links = [path for path in folder.iterdir() if path.is_symlink()]
    outward = [link for link in links if not folder.resolve().is_relative_to(link.resolve())]
    return sorted(
        Path(root, file).relative_to(folder).as_posix()
        for top in (folder, *outward)
        for root, _, names in os.walk(top)
        for file in names
    )


def _open_folder(name: str, folder: Path, chosen: str | None = None) -> Source:
    if (folder / PARTIAL / JOB).exists():
        raise InputError(f"{name} is an unfinished output; run its command again to finish it")
    folder = _snapshot(folder)
    files = _list_files(folder)
    locations = _read_weights(folder / (chosen or pick_weights(name, files)))
    config = read_json(folder / CONFIG) if CONFIG in files else {}
    others = {file: folder / file for file in side_files(files)}
    for path in others.values():
        _require_file(path)
    # `torch.save` lists a tied head beside its embedding, and safetensors leaves it out.
    head = config.get("tie_word_embeddings", True) and locations.get("lm_head.weight")
    if head and head.spec.numel and sum(_place(s) == _place(head) for s in locations.values()) > 1:
        del locations["lm_head.weight"]
    return Source(name, config, _specs(locations), locations, others, folder)


def _place(location: TensorLocation) -> object:
    held = location.held
    return location[:4], None if held is None else (held.data_ptr(), held.stride())


def _read_file(path: Path) -> dict[str, TensorLocation]:
    _require_file(path)
    return pickled.read_locations(path) if path.suffix in _PICKLES else read_header(path)


def _read_weights(path: Path) -> dict[str, TensorLocation]:
    return _read_shards(path) if path.name.endswith(".index.json") else _read_file(path)


def _read_shards(index: Path) -> dict[str, TensorLocation]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise InputError(f"{index} needs a weight_map from tensor names to file names")
    require_count(index, len(homes))
    locations: dict[str, TensorLocation] = {}
    for home in sorted(set(homes.values())):
        if Path(home).is_absolute() or ".." in Path(home).parts:
            raise InputError(f"{index} points outside its folder, to {home}")
        if not os.path.lexists(index.parent / home):
            raise InputError(f"{index} lists the shard {home}, which is missing")
        for name, location in _read_file(index.parent / home).items():
            if name not in locations or homes.get(name) == home:
                locations[name] = location
        require_count(index, len(locations))
    for name, home in homes.items():
        if name not in locations:
            raise InputError(f"{index} lists tensor {name}, but {home} does not hold it")
    return locations


def _specs(locations: dict[str, TensorLocation]) -> dict[str, Spec]:
    return {name: location.spec for name, location in locations.items()}
