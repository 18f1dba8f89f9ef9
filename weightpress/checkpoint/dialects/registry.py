"""Every dialect by its `quant_method`, and how to tell which one a checkpoint speaks."""

from weightpress.checkpoint.dialects import gptq_awq, native
from weightpress.checkpoint.dialects.bitsandbytes import Bitsandbytes
from weightpress.checkpoint.dialects.compressed_tensors import CompressedTensors
from weightpress.checkpoint.dialects.dialect import COMPRESSED_PART, Dialect
from weightpress.checkpoint.dialects.settings import refuse_features
from weightpress.checkpoint.dialects.vendors import DeepSeekFp8, GptOssMxfp4
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError, error_context

# A plan is written in the first dialect that can hold it, so the native one comes last.
_DIALECTS: list[Dialect] = [
    CompressedTensors(),
    gptq_awq.AutoGptq(),
    gptq_awq.AutoAwq(),
    Bitsandbytes(),
    DeepSeekFp8(),
    GptOssMxfp4(),
    native.Native(),
]
DIALECTS = {dialect.method: dialect for dialect in _DIALECTS}
CONFIG_KEYS = ("quantization_config", "compression_config", "sparsity_config")


def quantization_config(source: Source) -> Json:
    """How the weights are compressed, from wherever the files say so; empty if they are not."""
    config = next(filter(None, map(source.config.get, CONFIG_KEYS[:2])), None) or {}
    if not isinstance(config, dict):
        raise InputError(f"{source.name}: quantization_config must be an object, got {config!r}")
    side = gptq_awq.side_config(source)
    if side and config.get("quant_method", side["quant_method"]) == side["quant_method"]:
        config = side | config
    if "load_in_4bit" in config:  # the earliest bitsandbytes configs name no method
        config = {"quant_method": Bitsandbytes.method, **config}
    if sparsity := source.config.get("sparsity_config"):  # where the earliest releases put it
        config = {"sparsity_config": sparsity, **config}
    if sparsity := config.get("sparsity_config"):
        config = {"quant_method": CompressedTensors.method, **config}
        says_dense = isinstance(sparsity, dict) and sparsity.get("format", "dense") == "dense"
        same_method = config["quant_method"] == CompressedTensors.method
        if says_dense and same_method and not config.get("config_groups"):
            config = {}  # neither sparse nor quantized
    for key in () if config else source.specs:
        if COMPRESSED_PART.search(key) or native.is_packed(source, key):
            raise InputError(
                f"{source.name}: tensor {key} belongs to a compressed weight, but no config.json "
                "has a quantization_config to say how it is stored"
            )
    return config


def read_packed(source: Source, config: Json) -> list[StoredWeight]:
    """The packed weights of a checkpoint with this `quantization_config`."""
    with error_context(source.name):
        method = config.get("quant_method")
        if not isinstance(method, str) or method not in DIALECTS:
            raise InputError(f"weightpress cannot read the quant_method {method!r}")
        refuse_features(config)
        return DIALECTS[method].read(source, config)
