"""Opens SRC: a model folder, one file of weights or a Hub id."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from weightpress.checkpoint.io import filenames, hub, torch_file
from weightpress.checkpoint.io.filenames import CONFIG, JOB, MISTRAL_CONFIG, MODEL_INDEX, PARTIAL
from weightpress.checkpoint.io.folder import list_files, may_lack_config, snapshot
from weightpress.checkpoint.io.safetensors_file import check_tensor_count, refuse_lfs_pointer
from weightpress.checkpoint.io.selection import (
    WEIGHTS_KEY,
    Selection,
    listed,
    select,
    select_weights,
)
from weightpress.checkpoint.io.tensor_reader import TensorReader
from weightpress.errors import InputError, WeightpressError
from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec

Location = str | os.PathLike[str]
Json = dict[str, Any]
MAX_JSON_BYTES = 300_000_000
# Side files that may say how the weights are stored, so they are fetched with the headers.
_SETTINGS = re.compile(rf"[^/]*quant[^/]*\.json|{MISTRAL_CONFIG}")


@dataclass(frozen=True)
class Address:
    """A `Location` with the options that `from_pretrained` takes beside one."""

    src: Location
    revision: str | None = None
    subfolder: str | None = None
    entry: str | None = None  # in a local folder, the file of weights or the index to use
    whole: bool = False  # download the weights that are only copied, too
    access: hub.Access = field(default_factory=hub.Access)
    pipeline: bool = False  # whether the caller also takes a diffusers pipeline

    def __fspath__(self) -> str:
        return os.fspath(self.src)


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
    entry: Path | None = None  # the file of weights, or the index of shards
    # For the report of a command that writes: what becomes of the source's other files.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # A GGUF file has no folder, but for its tokenizer. Its header tells the formats.
    is_gguf: bool = False
    packed: list[ModelWeight] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # for whoever loads or lists it
    # A diffusers pipeline has no tensors, but these models. Its config is model_index.json.
    components: dict[str, "Source"] = field(default_factory=dict)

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
        for name, component in self.components.items():
            fingerprints |= {f"{name}/{k}": v for k, v in component.fingerprints().items()}
        return fingerprints | {CONFIG: hashlib.sha256(ascii(self.config).encode()).hexdigest()}


def open_source(src: Location, *, headers_only: bool = False) -> Source:
    """Open a checkpoint. With `headers_only`, one on the Hub is not downloaded."""
    at = src if isinstance(src, Address) else Address(src)
    name, subfolder = path_name(at.src, "the source"), _check_options(at)
    path = Path(os.path.expanduser(name))
    try:
        if name and path.is_dir():
            folder = snapshot(path, at.revision) / subfolder
            if not folder.is_dir():
                raise InputError(f"{name} has no subfolder {subfolder}")
            name = posixpath.join(name, subfolder) if subfolder else name
            source = _open_folder(name, folder, at.entry)
        elif path.is_file():
            if at.revision or subfolder:
                raise InputError(f"{name} is a file, which has no revisions or subfolders")
            source = _open_file(name, path)
        elif isinstance(at.src, str) and _could_be_hub_id(name):
            repo = hub.Repo(name, at.revision, subfolder, at.access)
            source = _open_repo(repo, headers_only, at.whole)
        else:
            raise InputError(f"source {name} does not exist")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error}") from error
    if source.components and not at.pipeline:
        raise InputError(
            f"{source.name} is a diffusers pipeline, and one model is needed here; name its "
            f"subfolder: {', '.join(source.components)}"
        )
    parts = {n: posixpath.join(subfolder, n) for n in source.components}
    components = {
        name: open_source(replace(at, subfolder=part, pipeline=False), headers_only=headers_only)
        for name, part in parts.items()
    }
    return replace(source, headers_only=headers_only, components=components)


def path_name(location: object, role: str) -> str:
    """A user's path as a string. Raises if no file could have it."""
    name = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(name, str) or "\0" in name:
        raise InputError(f"{role} must be a path, got {location!r}")
    return name


def read_json(path: Path) -> Json:
    """A JSON object, in any Unicode encoding, with or without a byte-order mark."""
    content = _parse_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _parse_json(path: Path) -> Any:
    _require_file(path)
    refuse_lfs_pointer(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is above the limit of {MAX_JSON_BYTES:,} bytes for JSON")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _check_options(at: Address) -> str:
    """Check the revision and the subfolder, and return the subfolder in its shortest spelling."""
    if at.revision is not None and not (isinstance(at.revision, str) and at.revision.strip()):
        raise InputError(f"the revision must name a branch, a tag or a commit, got {at.revision!r}")
    subfolder = posixpath.normpath(path_name(at.subfolder or ".", "the subfolder"))
    if subfolder.split("/")[0] in ("", ".."):
        raise InputError(f"the subfolder must lie inside the source, got {at.subfolder}")
    return "" if subfolder == "." else subfolder


def _could_be_hub_id(name: str) -> bool:
    is_file = name.endswith((".safetensors", *torch_file.SUFFIXES))
    return not is_file and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def _require_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a link to {path.readlink()}, which is missing")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file")


def _open_repo(repo: hub.Repo, headers_only: bool, whole: bool) -> Source:
    """Open a model on the Hub, or its copy in the cache if the Hub is unavailable."""
    name, cached, files = posixpath.join(repo.id, repo.subfolder).rstrip("/"), repo.cached(), []
    try:
        if not (files := repo.list_files()) and repo.subfolder:
            raise InputError(f"{repo.id} has no subfolder {repo.subfolder}")
        chosen = select(name, files, lambda file: _parse_json(repo.fetch(file)), None)
        shards = [*chosen.shards, *chosen.unlisted]
        if headers_only and all(shard.endswith(".safetensors") for shard in shards):
            settings = {f: repo.fetch(f) for f in chosen.side_files if _SETTINGS.fullmatch(f)}
            source = _gather(name, chosen, repo.read_headers(shards).__getitem__)[0]
            return replace(source, side_files=settings)
        wanted = [file for file in chosen.side_files if whole or not _is_only_copied(file)]
        folder = repo.download([CONFIG, chosen.entry, *shards, *wanted])
    except WeightpressError:
        raise
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        # A reader needs no README, so any failure is harmless if the cache has the same commit.
        current = cached is not None and not whole and repo.commit in cached.parts
        if cached is None or not (current or repo.is_unavailable(error)):
            raise InputError(repo.explain(error)) from error
        try:
            source = _open_folder(name, cached)
        except InputError as problem:
            raise InputError(f"{repo.explain(error)}. In the cache, {problem}") from error
        if not (absent := [file for file in files if not (cached / file).exists()]) and files:
            return source
        warning = f"The Hub does not give {name}, so only its files in the cache are used."
        warning += f" Left out: {listed(absent)}." * bool(absent)
        return replace(source, warnings=[*source.warnings, warning])
    return _open_folder(name, folder, files=files)


def _is_only_copied(file: str) -> bool:
    """Whether a side file holds weights that `from_pretrained` does not read."""
    adapter = filenames.ADAPTER_WEIGHTS.fullmatch(file)
    return bool(filenames.ANY_WEIGHTS.search(file)) and not adapter and "token" not in file


def _open_file(name: str, path: Path) -> Source:
    """Open the weights that the user named, as part of a model if the config beside is theirs."""
    folder, notes = path.parent, []
    if (folder / CONFIG).is_file():
        named = read_json(folder / CONFIG).get(WEIGHTS_KEY)
        if filenames.CONFIGURED.fullmatch(path.name) or path.name == named:
            return _open_folder(name, folder, path.name)
        notes = [f"{path.name} was taken alone, without the {CONFIG} and other files beside it."]
    files = list_files(folder) if filenames.is_index(path.name) else [path.name]
    chosen = select_weights(name, files, lambda file: _parse_json(folder / file), path.name)
    if path.name.startswith("consolidated") and (folder / MISTRAL_CONFIG).is_file():
        chosen = replace(chosen, side_files=[MISTRAL_CONFIG])
    return _open(name, folder, replace(chosen, notes=notes))


def _open_folder(
    name: str, folder: Path, entry: str | None = None, files: list[str] | None = None
) -> Source:
    """`files` is the Hub's list, of which the folder holds those that were needed."""
    if (folder / PARTIAL / JOB).exists() and not (folder / CONFIG).exists():
        raise InputError(f"{name} is an unfinished output; run its command again to finish it")
    names = files or list_files(folder)
    chosen = select(name, names, lambda file: _parse_json(folder / file), entry)
    if files:
        chosen = replace(chosen, side_files=[f for f in chosen.side_files if (folder / f).exists()])
    elif not {CONFIG, MISTRAL_CONFIG, MODEL_INDEX} & {*names} and may_lack_config(folder):
        raise InputError(
            f"{name} is a snapshot whose {CONFIG} was never downloaded; download it, or if the "
            f"model has none name the file {folder / chosen.entry}"
        )
    source = _open(name, folder, chosen)
    # Drop a tied head, which `torch.save` lists beside its embedding and safetensors leaves out.
    head = "lm_head.weight"
    file = source.config.get("tie_word_embeddings", True) and source.paths.get(head)
    if file and source.specs[head].numel and source.reader.is_alias(file, head):
        del source.specs[head], source.paths[head]
    return replace(source, folder=folder)


def _open(name: str, folder: Path, chosen: Selection) -> Source:
    """Read the headers of the chosen files in `folder`."""
    reader, others = TensorReader(), {file: folder / file for file in chosen.side_files}
    for path in others.values():
        _require_file(path)

    def specs_of(shard: str) -> dict[str, Spec]:
        _require_file(folder / shard)
        refuse_lfs_pointer(folder / shard)
        return reader.specs(folder / shard)

    source, homes = _gather(name, chosen, specs_of)
    files = {shard: folder / shard for shard in chosen.shards}
    paths, entry = {key: files[shard] for key, shard in homes.items()}, folder / chosen.entry
    return replace(source, paths=paths, side_files=others, reader=reader, entry=entry)


def _gather(
    name: str, chosen: Selection, specs_of: Callable[[str], dict[str, Spec]]
) -> tuple[Source, dict[str, str]]:
    """The shards' tensors, checked against the index, and the shard that gives each."""
    specs: dict[str, Spec] = {}
    homes, index = {}, f"{name}: {chosen.entry}"
    for shard in chosen.shards:
        for key, spec in specs_of(shard).items():
            if key not in specs or chosen.shard_of.get(key) == shard:
                specs[key], homes[key] = spec, shard
        check_tensor_count(Path(chosen.entry), len(specs))
    for key, shard in chosen.shard_of.items():
        if key not in specs:
            raise InputError(f"{index} lists tensor {key}, but {shard} does not hold it")
    for shard in chosen.unlisted:
        if lost := specs_of(shard).keys() - specs.keys():
            raise InputError(
                f"{index} omits the shard {shard}, which holds {min(lost)}; add its tensors to "
                "the index, or move it away if it is no part of the model"
            )
    source = Source(name, chosen.config, specs, notes=chosen.notes, warnings=chosen.warnings)
    unopened = {part: Source(part, {}, {}) for part in chosen.components}
    return replace(source, components=unopened), homes
