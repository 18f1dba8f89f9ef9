"""GPTQ and AWQ checkpoints, as AutoGPTQ, GPTQModel and AutoAWQ write them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from weightpress.checkpoint.dialects import dialect
from weightpress.checkpoint.dialects.module_patterns import dense_modules
from weightpress.checkpoint.dialects.pattern_table import PatternTable
from weightpress.checkpoint.dialects.settings import json_object, noted_dtype, require_setting
from weightpress.checkpoint.io.filenames import QUANTIZER_CONFIGS
from weightpress.checkpoint.io.source import Json, Source, read_json
from weightpress.checkpoint.stored_weight import StoredWeight, Translation, place
from weightpress.errors import InputError, error_context
from weightpress.formats.awq import Awq
from weightpress.formats.gptq import Gptq
from weightpress.planning.names import key_of, module_of
from weightpress.planning.plan import ModelWeight
from weightpress.specs import FLOATS, Spec, Tensors

_ALIASES = {"w_bit": "bits", "q_group_size": "group_size"}
_IN_BLOCK = re.compile(r"\.\d+\.(.*)")


def side_config(source: Source) -> Json:
    """The settings in quantize_config.json or quant_config.json, if a tensor is a `qweight`."""
    for name, method in QUANTIZER_CONFIGS.items():
        if name in source.side_files and any(key.endswith("qweight") for key in source.specs):
            settings = read_json(source.side_files[name])
            return {"quant_method": method} | {_ALIASES.get(k, k): v for k, v in settings.items()}
    return {}


class _GptqOrAwq(dialect.WritableDialect):
    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        _format_of(config)  # checked first, so that its errors do not name a module
        dynamic = json_object(config.get("dynamic") or {}, "dynamic")  # GPTQModel's overrides
        with error_context("dynamic"):
            overrides = PatternTable(
                (pattern.removeprefix("+:"), json_object(settings, pattern))
                for pattern, settings in dynamic.items()
                if not pattern.startswith("-:")
            )
        weights = read_weights(source, lambda module: config | (overrides.get(module) or {}))
        return dialect.refuse_strays(weights, source, self.method)

    def can_write(self, packed: Sequence[ModelWeight]) -> bool:
        format, kinds = packed[0].format, {(w.format, w.activations) for w in packed}
        return format is not None and format.name == self.method and kinds == {(format, None)}

    def write_config(self, weights: Sequence[ModelWeight], model: Json) -> Json:
        format = next(w.format for w in weights if isinstance(w.format, Gptq | Awq))
        config: Json = {"quant_method": self.method, "bits": format.bits}
        config["group_size"] = format.group_size or -1
        dense = [module for module in dense_modules(weights) if _IN_BLOCK.search(module)]
        if not isinstance(format, Gptq):
            config |= {"zero_point": True, "version": "gemm"}
            return config | {"modules_to_not_convert": [*dense, "lm_head"] if dense else None}
        stored = "gptq" if format.version == 1 else "gptq_v2"
        config |= {"sym": format.symmetric, "desc_act": False, "checkpoint_format": stored}
        if dense:  # transformers reads the list of modules; GPTQModel and vLLM read `dynamic`
            packed = (module_of(weight.name) or "" for weight in weights if weight.format)
            inner = {found[1] for module in packed if (found := _IN_BLOCK.search(module))}
            config["modules_in_block_to_quantize"] = [sorted(inner)]
            config["dynamic"] = {f"-:{re.escape(module)}$": {} for module in dense}
        return config

    def loader_warnings(self, weights: Sequence[ModelWeight], model: Json) -> Iterator[str]:
        yield from super().loader_warnings(weights, model)
        format = next(weight.format for weight in weights if weight.format)
        if isinstance(format, Gptq) and not (format.symmetric and format.bits in (4, 8)):
            yield "vLLM takes GPTQ only if it is symmetric, in 4 or 8 bits."


class AutoGptq(_GptqOrAwq):
    method = "gptq"


class AutoAwq(_GptqOrAwq):
    method = "awq"


def read_weights(source: Source, settings_of: Callable[[str], Json]) -> list[StoredWeight]:
    """Each module that has a `qweight`. `settings_of` gives a module's GPTQ or AWQ config."""
    weights = []
    for key in source.specs:
        module, _, last = key.rpartition(".")
        if last == "qweight":
            with error_context(f"module {module}"):
                weights.append(_read_weight(source, module, settings_of(module)))
    return dialect.restore_conv1d(weights, source)


def _read_weight(source: Source, module: str, config: Json) -> StoredWeight:
    format = _format_of(config)
    names = [*format.specs(Spec((0, 0), FLOATS[0]))]
    # Columns that are in order need no g_idx, and auto-round stores none.
    in_order = not config.get("desc_act") and key_of(module, "g_idx") not in source.specs
    implied = isinstance(format, Gptq) and in_order
    if implied:
        names.remove("g_idx")
    parts = dialect.find_parts(source.specs, module, names)
    scales, columns = parts["scales"], parts.get("g_idx", parts["qweight"])
    if len(scales.shape) != 2 or scales.dtype not in FLOATS or not columns.shape:
        found = ", ".join(f"{name} {spec}" for name, spec in parts.items())
        raise InputError(f"needs a matrix of codes and one of float scales, got {found}")
    K = columns.shape[0] * 32 // format.bits if implied else columns.shape[0]
    spec = Spec((scales.shape[1], K), noted_dtype(config) or scales.dtype)
    weight = place(ModelWeight(key_of(module, "weight"), spec, format, parts=parts))
    if implied:
        return replace(weight, translation=Translation(partial(_with_g_idx, K, format.group_size)))
    return weight


def _with_g_idx(K: int, group_size: int | None, stored: Tensors) -> Tensors:
    columns = torch.arange(K, dtype=torch.int32, device=stored["qweight"].device)
    return stored | {"g_idx": columns // (group_size or K or 1)}


def _format_of(config: Json) -> Gptq | Awq:
    size = config.get("group_size", 128)
    shared = {"bits": config.get("bits", 4), "group_size": None if size == -1 else size}
    require_setting(config, "pack_dtype", "int32", "torch.int32")
    if config["quant_method"] == "awq":
        require_setting(config, "zero_point", True)
        if config.get("backend") == "llm-awq":  # it packs the codes in another order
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
