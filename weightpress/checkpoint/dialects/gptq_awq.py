"""GPTQ and AWQ checkpoints: their `quantization_config` and their tensor names."""

import re
from collections.abc import Sequence

from weightpress.checkpoint.dialects.settings import json_object, noted_dtype, require_setting
from weightpress.checkpoint.io.source import Json, Source, read_json
from weightpress.checkpoint.weights import StoredWeight, key_of, naming, parts_of, place
from weightpress.errors import InputError
from weightpress.formats.awq import Awq
from weightpress.formats.base import FLOATS, Spec
from weightpress.formats.gptq import Gptq

# Where the quantizers keep their settings too, and older ones only.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_ALIASES = {"w_bit": "bits", "q_group_size": "group_size"}
_IN_BLOCK = re.compile(r"\.\d+\.(.*)")


def side_config(source: Source) -> Json:
    """The settings in a file of the quantizer's own, if the tensors are that quantizer's."""
    for name, method in SIDE_FILES.items():
        if name in source.side_files and any(key.endswith("qweight") for key in source.specs):
            settings = read_json(source.side_files[name])
            return {"quant_method": method} | {_ALIASES.get(k, k): v for k, v in settings.items()}
    return {}


def write_config(format: Gptq | Awq, packed: Sequence[str], dense: Sequence[str]) -> Json:
    """`packed` and `dense` are the modules of each kind whose weights are matrices."""
    config: Json = {"quant_method": format.name, "bits": format.bits}
    config["group_size"] = format.group_size or -1
    spared = [module for module in dense if _IN_BLOCK.search(module)]
    if not isinstance(format, Gptq):
        skipped = [*spared, "lm_head"] if spared else None
        return config | {"zero_point": True, "version": "gemm", "modules_to_not_convert": skipped}
    stored = "gptq" if format.version == 1 else "gptq_v2"
    config |= {"sym": format.symmetric, "desc_act": False, "checkpoint_format": stored}
    if spared:  # transformers reads the first, and GPTQModel and vLLM the second
        inner = {found[1] for module in packed if (found := _IN_BLOCK.search(module))}
        config["modules_in_block_to_quantize"] = [sorted(inner)]
        config["dynamic"] = {f"-:{re.escape(module)}$": {} for module in spared}
    return config


def read(source: Source, config: Json) -> list[StoredWeight]:
    weights = []
    _format_of(config)  # what is wrong with the whole is no fault of the first module
    for key in source.specs:
        module, _, last = key.rpartition(".")
        if last == "qweight":
            with naming(f"module {module}"):
                format = _format_of(config | _overrides(config, module))
                parts = parts_of(source.specs, module, format.specs(Spec((0, 0), FLOATS[0])))
                spec = _spec_of(parts, config)
                weights.append(place(key_of(module, "weight"), spec, format, parts))
    return weights


def _format_of(config: Json) -> Gptq | Awq:
    size = config.get("group_size", 128)
    shared = {"bits": config.get("bits", 4), "group_size": None if size == -1 else size}
    require_setting(config, "pack_dtype", "int32", "torch.int32")
    if config["quant_method"] == "awq":
        require_setting(config, "zero_point", True)
        if config.get("backend") == "llm-awq":  # which packs otherwise
            raise InputError("weightpress does not implement backend 'llm-awq'")
        for key in ("version", "format", "checkpoint_format"):
            require_setting(config, key, "gemm")
        return Awq(**shared)
    require_setting(config, "is_marlin_format", False)
    keys = [key for key in ("checkpoint_format", "format") if config.get(key)]
    stored = {require_setting(config, key, "gptq", "gptq_v2") for key in keys}
    if len(stored) > 1:
        raise InputError("checkpoint_format and format disagree, so the zero points are unknown")
    return Gptq(**shared, symmetric=config.get("sym", True), version=1 + ("gptq_v2" in stored))


def _overrides(config: Json, module: str) -> Json:
    """GPTQModel's settings for single modules: those of the first pattern that matches."""
    for pattern, settings in json_object(config.get("dynamic") or {}, "dynamic").items():
        try:
            if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), module):
                return json_object(settings, pattern)
        except re.error as error:
            raise InputError(f"dynamic: {pattern} is not a regular expression: {error}") from None
    return {}


def _spec_of(parts: dict[str, Spec], config: Json) -> Spec:
    scales, columns = parts["scales"], parts.get("g_idx", parts["qweight"])
    if len(scales.shape) != 2 or scales.dtype not in FLOATS or not columns.shape:
        found = ", ".join(f"{name} {spec}" for name, spec in parts.items())
        raise InputError(f"needs a matrix of codes and one of float scales, got {found}")
    return Spec((scales.shape[1], columns.shape[0]), noted_dtype(config) or scales.dtype)
