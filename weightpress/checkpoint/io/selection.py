"""Decides for each file of a source whether it is used, copied or left out.

Only names and a few JSON files are consulted, so the same rules serve a folder and the Hub.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from weightpress.checkpoint.io import filenames
from weightpress.checkpoint.io.filenames import (
    ADAPTER_WEIGHTS,
    ANY_WEIGHTS,
    CONFIG,
    MODEL_INDEX,
    MODULES,
    SHARD,
)
from weightpress.errors import InputError
from weightpress.planning.components import is_packable

ReadJson = Callable[[str], Any]  # from a file's relative name to its contents
WEIGHTS_KEY = "transformers_weights"  # with which config.json names the file of weights

# The model again in another form, or the state of its training.
_REDUNDANT = re.compile(
    r"((diffusion_)?pytorch_|tf_|flax_|rust_|openvino_|open_clip_(pytorch_)?)?model"
    r"(-\d+-of-\d+)?\..*|consolidated.*|(optimizer|scheduler|scaler|rng_state|training_args).*"
    r"|.*\.(gguf|onnx|onnx_data|tflite|mlmodel)|(onnx|openvino|coreml|original|checkpoint-\d+)/.*"
)
# Small parts that a model's own code opens by name, such as an extra head. Not safetensors, which
# vLLM would load as part of the model, nor what is usually a snapshot of the whole.
_COMPANION = re.compile(r"(?!weights|checkpoint|ckpt|best|last|.*-of-\d)[^/]*\.(pt|pth|bin|npz)")


@dataclass(frozen=True)
class Selection:
    """Names are relative to the model's folder."""

    entry: str  # the file of weights, or the index of shards
    shards: list[str]
    shard_of: dict[str, str] = field(default_factory=dict)  # the index's weight_map
    unlisted: list[str] = field(default_factory=list)  # shards of the same series that it omits
    config: dict[str, Any] = field(default_factory=dict)
    side_files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    components: list[str] = field(default_factory=list)  # a pipeline's models, each in a subfolder


def select(source: str, files: Collection[str], read: ReadJson, entry: str | None) -> Selection:
    """Sort a model's files. The weights are `entry`, else the config's, else the usual ones.

    A name that ends in a slash stands for a folder that was not entered.
    """
    if MODEL_INDEX in files and entry is None and not {*filenames.STANDARD} & {*files}:
        return _select_pipeline(source, files, _read_object(source, read, MODEL_INDEX))
    config = _read_object(source, read, CONFIG) if CONFIG in files else {}
    # The key is dropped, since it would not describe an output's files.
    if (named := config.pop(WEIGHTS_KEY, None)) is not None and entry is None:
        entry = posixpath.normpath(str(named))
        if entry not in files:
            raise InputError(f"{source}: {CONFIG} names the weights {named}, which are missing")
    weights = select_weights(source, files, read, entry or filenames.pick_weights(source, files))
    used = {CONFIG, weights.entry, *weights.shards}
    others = [file for file in files if file not in used]
    modules = _module_folders(read) if MODULES in files else set()
    return _with_others(replace(weights, config=config), others, modules)


def _read_object(source: str, read: ReadJson, file: str) -> dict[str, Any]:
    if not isinstance(content := read(file), dict):
        raise InputError(f"{source}: {file} must hold a JSON object, got {type(content).__name__}")
    return content


def _select_pipeline(source: str, files: Collection[str], index: dict[str, Any]) -> Selection:
    """A pipeline has no weights of its own. The files of each of its models are sorted later."""
    kinds = {name: str(v[-1]) for name, v in index.items() if isinstance(v, list) and v}
    parts = set(kinds)
    for name in (name for name, kind in kinds.items() if kind.startswith("Multi")):
        tops = (file.split("/")[0] for file in files)  # controlnet, controlnet_1, and so on
        parts |= {top for top in tops if re.fullmatch(rf"{re.escape(name)}_\d+", top)}
    weighty = {posixpath.dirname(f) for f in files if f.endswith((".safetensors", ".bin"))}
    models = [
        name
        for name in sorted(parts)
        if f"{name}/{CONFIG}" in files and "/" not in name
        if name in weighty or is_packable(name, index)
    ]
    if not models:
        raise InputError(f"{source} holds none of the models that its {MODEL_INDEX} lists")
    others = [f for f in files if f != MODEL_INDEX and f.split("/")[0] not in models]
    return _with_others(Selection(MODEL_INDEX, [], config=index, components=models), others, parts)


def _with_others(weights: Selection, others: list[str], modules: set[str]) -> Selection:
    """Add the files to copy, and an account of the rest. The subfolders `modules` are copied."""
    copied = _side_files(others, modules)
    left = sorted({*others} - {*copied} | {*copied} & {*filenames.QUANTIZER_CONFIGS})
    visible = [file for file in left if not filenames.is_hidden(file)]
    doubtful = (f for f in visible if ANY_WEIGHTS.search(f) or f.endswith("/"))
    tops = {file.split("/")[0] for file in doubtful if not _REDUNDANT.fullmatch(file)}
    unknown = [file for file in visible if file.split("/")[0] in tops]
    notes, warnings = [], [*weights.warnings]
    if extra := [file for file in copied if ANY_WEIGHTS.search(file)]:
        notes.append(f"Copied without compression: {listed(extra)}.")
    if known := sorted({*left} - {*unknown}):
        notes.append(f"The weights are those of {weights.entry}. Left out: {listed(known)}.")
    if unknown:
        warnings.append(
            f"Left out, since {weights.entry} does not include them: {listed(unknown)}. "
            "Copy any that the model needs."
        )
    return replace(weights, side_files=copied, notes=notes, warnings=warnings)


def select_weights(source: str, files: Collection[str], read: ReadJson, entry: str) -> Selection:
    """The files that hold the tensors: `entry` itself, or the shards that it lists."""
    if not filenames.is_index(entry):
        return Selection(entry, [entry])
    index, content = f"{source}: {entry}", read(entry)
    shard_of = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise InputError(f"{index} needs a weight_map from tensor names to file names")
    shard_of = {key: posixpath.normpath(shard) for key, shard in shard_of.items()}
    shards, present = sorted(set(shard_of.values())), set(files)
    series: dict[str, list[str]] = defaultdict(list)  # by the name without the shard's number
    for shard in shards:
        if shard.split("/")[0] in ("", ".."):
            raise InputError(f"{index} points outside its folder, to {shard}")
        if shard not in present:
            raise InputError(f"{index} lists the shard {shard}, which is missing")
        if SHARD.search(shard):
            series[SHARD.sub("", shard)].append(shard)
    unlisted = sorted(
        file for file in present - {*shards} if SHARD.search(file) and SHARD.sub("", file) in series
    )
    warnings = [
        f"{entry} lists only {len(alike)} of the {int(match[1])} shards that their names count; "
        "the model may be incomplete."
        for alike in series.values()
        if not unlisted and (match := SHARD.search(alike[0])) and len(alike) < int(match[1])
    ]
    return Selection(entry, shards, shard_of, unlisted, warnings=warnings)


def _module_folders(read: ReadJson) -> set[str]:
    """The subfolders in which sentence-transformers keeps the layers that follow the model."""
    modules = read(MODULES)
    paths = (m.get("path") for m in modules if isinstance(m, dict)) if type(modules) is list else ()
    return {posixpath.normpath(path).split("/")[0] for path in paths if isinstance(path, str)}


def _side_files(files: list[str], modules: set[str]) -> list[str]:
    """The files to copy: what is no weights, and the weights that work together with the model.

    Any other subfolder with weights is an export or another model, and is left out whole.
    """
    visible = [file for file in files if not filenames.is_hidden(file) and not file.endswith("/")]

    def belongs(file: str) -> bool:
        top, slash, _ = file.partition("/")
        if slash:
            return top in modules or top.endswith("tokenizer")  # such as a neural audio codec
        companion = _COMPANION.fullmatch(file) and not _REDUNDANT.fullmatch(file)
        return bool(companion or ADAPTER_WEIGHTS.fullmatch(file))

    foreign = {f.split("/")[0] for f in visible if ANY_WEIGHTS.search(f) and not belongs(f)}
    return [file for file in visible if file.split("/")[0] not in foreign]


def listed(files: Iterable[str]) -> str:
    """The names for a message. A subfolder with many files is named in their place."""
    folders = defaultdict(list)
    for file in files:
        folders[file.split("/")[0]].append(file)
    return ", ".join(
        ", ".join(held) if len(held) <= 8 else f"{top}/ ({len(held)} files)"
        for top, held in folders.items()
    )
