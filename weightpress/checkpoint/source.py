"""Opens SRC: a model folder, one safetensors file or a Hub id."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightpress.checkpoint import hub
from weightpress.checkpoint.filenames import CONFIG, INDEX, WEIGHTS, pick_weights, side_files
from weightpress.checkpoint.tensorfile import Slot, read_header
from weightpress.errors import InputError
from weightpress.formats.base import Spec

Location = str | os.PathLike[str]
Json = dict[str, Any]


@dataclass(frozen=True)
class Source:
    """A checkpoint's config and headers. Only one that is on disk has slots and side files."""

    name: str
    config: Json
    specs: dict[str, Spec]
    slots: dict[str, Slot] = field(default_factory=dict)
    side_files: dict[str, Path] = field(default_factory=dict)  # tokenizer and so on
    folder: Path | None = None


def open_source(src: Location, *, headers_only: bool = False) -> Source:
    """Open a checkpoint. With `headers_only`, one on the Hub is not downloaded."""
    name = os.fspath(src)
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return _open_folder(name, path)
    if path.is_file():
        if path.name == WEIGHTS and (path.parent / CONFIG).is_file():
            return _open_folder(name, path.parent)
        slots = read_header(path)
        return Source(name, {}, _specs(slots), slots)
    if not isinstance(src, str) or not _could_be_hub_id(name):
        raise InputError(f"source {name} does not exist")
    if headers_only and (remote := hub.read_headers(name)):
        config, specs = remote
        return Source(name, read_json(config) if config else {}, specs)
    return _open_folder(name, hub.download(name))


def read_json(path: Path) -> Json:
    """A JSON object, in any Unicode encoding, with or without a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _could_be_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not name.endswith(".safetensors")


def _open_folder(name: str, folder: Path) -> Source:
    files = sorted(
        (Path(root, file).relative_to(folder).as_posix())
        for root, _, names in os.walk(folder)
        for file in names
    )
    chosen = pick_weights(name, files)
    slots = (
        _read_shards(folder / chosen) if chosen.endswith(INDEX) else read_header(folder / chosen)
    )
    config = read_json(folder / CONFIG) if CONFIG in files else {}
    others = {file: folder / file for file in side_files(files)}
    return Source(name, config, _specs(slots), slots, others, folder)


def _read_shards(index: Path) -> dict[str, Slot]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise InputError(f"{index} needs a weight_map from tensor names to file names")
    slots: dict[str, Slot] = {}
    for home in sorted(set(homes.values())):
        if Path(home).is_absolute() or ".." in Path(home).parts:
            raise InputError(f"{index} points outside its folder, to {home}")
        if not (index.parent / home).is_file():
            raise InputError(f"{index} lists the shard {home}, which is missing")
        for name, slot in read_header(index.parent / home).items():
            if name not in slots or homes.get(name) == home:
                slots[name] = slot
    for name, home in homes.items():
        if name not in slots:
            raise InputError(f"{index} lists tensor {name}, but {home} does not hold it")
    return slots


def _specs(slots: dict[str, Slot]) -> dict[str, Spec]:
    return {name: slot.spec for name, slot in slots.items()}
