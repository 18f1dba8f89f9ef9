"""The places where a model's files keep quantization settings, and those files without them."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from weightpress.checkpoint.io.filenames import MISTRAL_CONFIG
from weightpress.checkpoint.io.source import Json, read_json
from weightpress.errors import InputError

KEY = "quantization_config"
CONFIG_KEYS = (KEY, "compression_config", "sparsity_config")
MODELOPT_FILE = "hf_quant_config.json"
MISTRAL_KEYS = ("quantization", KEY)
# ModelOpt's, auto-round's and llm-compressor's settings. AutoGPTQ's and AutoAWQ's are never copied.
_SETTINGS_FILES = (MODELOPT_FILE, "quantization_config.json", "recipe.yaml")
_DEPTH = 8  # of the configs within a config, such as `thinker_config.text_config`


def _nested(config: Json, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Json]]:
    for key, value in config.items():
        if isinstance(value, dict) and len(path) < _DEPTH:
            if key != KEY:
                yield from _nested(value, (*path, key))
            elif path and value:
                yield ".".join(path), value


def nested_config(model: Json) -> Json:
    """The `quantization_config` of a part of the model, such as `text_config`; or else empty."""
    found = dict(_nested(model))
    first = next(iter(found.values()), {})
    if any(config != first for config in found.values()):
        raise InputError(
            f"{' and '.join(found)} differ in their {KEY}, and weightpress reads only one"
        )
    return first


def without_settings(model: Json) -> Json:
    """config.json without its account of compression, at any depth."""

    def strip(value: Any, depth: int) -> Any:
        if not isinstance(value, dict) or depth > _DEPTH:
            return value
        kept = (k for k, v in value.items() if k != KEY or not isinstance(v, dict | None))
        return {key: strip(value[key], depth + 1) for key in kept}

    # DeepSeek-V4 says beside its settings that its experts are in fp4.
    dropped = (*CONFIG_KEYS, "expert_dtype") if model.get(KEY) else CONFIG_KEYS
    return {key: strip(value, 1) for key, value in model.items() if key not in dropped}


def side_files_without_settings(files: Mapping[str, Path], scratch: Path) -> dict[str, Path]:
    """The side files for a model whose weights are stored anew. Edited copies go to `scratch`."""
    kept = {name: path for name, path in files.items() if name not in _SETTINGS_FILES}
    if MISTRAL_CONFIG in kept:
        try:
            params = read_json(kept[MISTRAL_CONFIG])
        except InputError:  # then it is not Mistral's, and no loader finds settings in it
            return kept
        plain = {key: value for key, value in params.items() if key not in MISTRAL_KEYS}
        if plain.keys() != params.keys():
            kept[MISTRAL_CONFIG] = scratch / MISTRAL_CONFIG
            kept[MISTRAL_CONFIG].write_bytes(json.dumps(plain, indent=2).encode() + b"\n")
    return kept
