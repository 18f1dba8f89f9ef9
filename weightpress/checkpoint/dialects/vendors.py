"""Checkpoints that are only read: DeepSeek's fp8 (`fp8`) and gpt-oss's experts (`mxfp4`)."""

import torch

from weightpress.checkpoint.dialects.dialect import Dialect, refuse_strays, restore_conv1d
from weightpress.checkpoint.dialects.settings import model_dtype, require_setting
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight, place
from weightpress.errors import InputError, error_context
from weightpress.formats.fp8 import Fp8
from weightpress.formats.microscaled import Mxfp4
from weightpress.planning.names import key_of
from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec

_ACTIVATION_PARTS = ("input_scale", "activation_scale")


class DeepSeekFp8(Dialect):
    method = "fp8"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        """The block size comes from the config, since partial blocks hide it in the shapes."""
        require_setting(config, "fmt", "e4m3")
        if (block := config.get("weight_block_size")) is None:
            format, activations = Fp8(strategy="tensor"), "fp8"
        elif isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True, True]:
            format = Fp8(strategy=f"{block[0]}x{block[1]}")
            activations = "fp8-block" if block[1] == 128 else f"activations in groups of {block[1]}"
        else:
            raise InputError(f"weight_block_size must be two positive integers, got {block!r}")
        if (scheme := config.get("activation_scheme") or "dynamic") != "dynamic":
            activations = f"{scheme} activations"

        weights, dtype = [], model_dtype(source.config, config)
        for key, scale in source.specs.items():
            module, _, last = key.rpartition(".")
            if last in ("weight_scale_inv", "weight_scale"):
                name = key_of(module, "weight")
                if (codes := source.specs.get(name)) is None or len(codes.shape) != 2:
                    raise InputError(f"tensor {key} needs a matrix {name}, got {codes}")
                parts, spec = {"weight": codes, last: scale}, Spec(codes.shape, dtype)
                weight = ModelWeight(name, spec, format, parts=parts, activations=activations)
                weights.append(place(weight).with_extras(source.specs, _ACTIVATION_PARTS))
        return refuse_strays(restore_conv1d(weights, source), source, self.method)


class GptOssMxfp4(Dialect):
    method = "mxfp4"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        """The file holds [experts, N, K / 32, 16] bytes, and the dense model [experts, K, N]."""
        weights, dtype = [], model_dtype(source.config, config)
        for key, blocks in source.specs.items():
            if key.endswith(("_blocks", ".blocks")):
                prefix = key.removesuffix("blocks")
                with error_context(f"tensor {key}"):
                    if (scales := source.specs.get(f"{prefix}scales")) is None:
                        raise InputError(f"missing tensor {prefix}scales")
                    if blocks.shape[3:] != (16,) or blocks.dtype != torch.uint8:
                        raise InputError(f"needs uint8 [experts, N, K / 32, 16], got {blocks}")
                experts, N, groups, _ = blocks.shape
                spec = Spec((experts, 32 * groups, N), dtype)
                parts = {"blocks": blocks, "scales": scales}
                weight = ModelWeight(prefix[:-1], spec, Mxfp4(), True, stacked=True, parts=parts)
                weights.append(place(weight, prefix))
        return refuse_strays(weights, source, self.method)
