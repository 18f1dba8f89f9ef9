"""Every dialect by its `quant_method`, and how to tell which one a checkpoint speaks."""

from weightpress.checkpoint.dialects import gptq_awq, mistral, modelopt, native
from weightpress.checkpoint.dialects.auto_round import AutoRound
from weightpress.checkpoint.dialects.bitsandbytes import Bitsandbytes
from weightpress.checkpoint.dialects.compressed_tensors import CompressedTensors
from weightpress.checkpoint.dialects.config_files import CONFIG_KEYS, nested_config
from weightpress.checkpoint.dialects.dialect import Dialect, is_compressed_part
from weightpress.checkpoint.dialects.finegrained_fp8 import FineGrainedFp8
from weightpress.checkpoint.dialects.gguf import Gguf
from weightpress.checkpoint.dialects.gpt_oss import GptOssMxfp4
from weightpress.checkpoint.dialects.kv_cache import has_cache_scales
from weightpress.checkpoint.dialects.modelopt import ModelOpt
from weightpress.checkpoint.dialects.settings import refuse_features
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError, error_context

# A plan is written in the first dialect that can hold it, so the native one comes last.
_DIALECTS: list[Dialect] = [
    CompressedTensors(),
    gptq_awq.AutoGptq(),
    gptq_awq.AutoAwq(),
    Bitsandbytes(),
    FineGrainedFp8(),
    ModelOpt(),
    AutoRound(),
    GptOssMxfp4(),
    Gguf(),
    native.Native(),
]
DIALECTS = {dialect.method: dialect for dialect in _DIALECTS}
_ALIASES = {"mxfp8": "fp8", "intel/auto-round": "auto-round", "auto_round": "auto-round"}
_ALIASES |= {f"modelopt_{kind}": "modelopt" for kind in ("fp4", "fp8", "mxfp8", "mixed")}


def quantization_config(source: Source) -> Json:
    """How the weights are compressed, from wherever the files say so; empty if they are not."""
    parts = (
        k
        for k in source.specs
        if is_compressed_part(k, source.specs) or native.is_packed(source, k)
    )
    part = next(parts, None)
    with error_context(source.name):
        config = _declared(source, compressed=part is not None)
        if part and not config:
            raise InputError(
                f"tensor {part} belongs to a compressed weight, but no config.json "
                "has a quantization_config to say how it is stored"
            )
    return config


def declared_method(model: Json) -> str | None:
    """The `quant_method` that a config.json declares by itself, in our spelling."""
    return _declared(Source("", model, {}), compressed=True).get("quant_method")


def _declared(source: Source, compressed: bool) -> Json:
    """The settings, with their `quant_method`. `compressed` is what the tensors' names say."""
    config = next(filter(None, map(source.config.get, CONFIG_KEYS[:2])), None) or {}
    if not isinstance(config, dict):
        raise InputError(f"quantization_config must be an object, got {config!r}")
    if not config:
        config = nested_config(source.config)
        if not compressed and _method_of(config) in DIALECTS:
            config = {}  # left over from a model that has been decoded since
    side = gptq_awq.side_config(source)
    if side and config.get("quant_method", side["quant_method"]) == side["quant_method"]:
        config = side | config
    if _method_of(config) in (None, ModelOpt.method) and (compressed or has_cache_scales(source)):
        config = modelopt.side_config(source) | config
    if compressed and not config:
        config = mistral.side_config(source)
    if method := _method_of(config):
        config = config | {"quant_method": method}
    if sparsity := source.config.get("sparsity_config"):  # where the earliest releases put it
        config = {"sparsity_config": sparsity, **config}
    if sparsity := config.get("sparsity_config"):
        config = {"quant_method": CompressedTensors.method, **config}
        says_dense = isinstance(sparsity, dict) and sparsity.get("format", "dense") == "dense"
        same_method = config["quant_method"] == CompressedTensors.method
        if says_dense and same_method and not config.get("config_groups"):
            config = {}  # neither sparse nor quantized
    return config


def _method_of(config: Json) -> str | None:
    """The `quant_method` in our spelling. Early bitsandbytes and ModelOpt configs name none."""
    if isinstance(method := config.get("quant_method"), str):
        return _ALIASES.get(method.lower(), method.lower())
    if "load_in_4bit" in config or "load_in_8bit" in config:
        return Bitsandbytes.method
    return ModelOpt.method if "quant_algo" in config else None


def read_packed(source: Source, config: Json) -> list[StoredWeight]:
    """The packed weights of a checkpoint with this `quantization_config`."""
    with error_context(source.name):
        method = config.get("quant_method")
        if not isinstance(method, str) or method not in DIALECTS:
            raise InputError(f"weightpress cannot read the quant_method {method!r}")
        refuse_features(config)
        return DIALECTS[method].read(source, config)
