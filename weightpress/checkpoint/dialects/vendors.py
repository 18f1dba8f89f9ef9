"""Checkpoints that are only read: DeepSeek's fp8 (`fp8`) and gpt-oss's experts (`mxfp4`)."""

from dataclasses import replace

import torch

from weightpress.checkpoint.dialects.settings import model_dtype, require_setting
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.weights import StoredWeight, key_of, naming, place
from weightpress.errors import InputError
from weightpress.formats.base import Spec
from weightpress.formats.fp8 import Fp8
from weightpress.formats.microscaled import Mxfp4


def read_fp8(source: Source, config: Json) -> list[StoredWeight]:
    """The block comes from the config. The shapes would mislead where the last one is ragged."""
    require_setting(config, "fmt", "e4m3")
    block, scheme = config.get("weight_block_size"), config.get("activation_scheme") or "dynamic"
    if block is None:
        format, activations = Fp8(strategy="tensor"), "fp8"
    elif isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True, True]:
        format = Fp8(strategy=f"{block[0]}x{block[1]}")
        activations = "fp8-block" if block[1] == 128 else f"activations in groups of {block[1]}"
    else:
        raise InputError(f"weight_block_size must be two positive integers, got {block!r}")
    activations = activations if scheme == "dynamic" else f"{scheme} activations"

    weights, dtype = [], model_dtype(source.config, config)
    for key, scale in source.specs.items():
        module, _, last = key.rpartition(".")
        if last in ("weight_scale_inv", "weight_scale"):
            name = key_of(module, "weight")
            if (codes := source.specs.get(name)) is None or len(codes.shape) != 2:
                raise InputError(f"tensor {key} needs a matrix {name}, got {codes}")
            weight = place(name, Spec(codes.shape, dtype), format, {"weight": codes, last: scale})
            extras = [key_of(module, part) for part in ("input_scale", "activation_scale")]
            weight.stored.update({e: source.specs[e] for e in extras if e in source.specs})
            weights.append(replace(weight, activations=activations))
    return weights


def read_mxfp4(source: Source, config: Json) -> list[StoredWeight]:
    """The dense model holds [experts, K, N]."""
    weights, dtype = [], model_dtype(source.config, config)
    for key, blocks in source.specs.items():
        if key.endswith(("_blocks", ".blocks")):
            name, keys = key[:-7], {"blocks": key, "scales": key[:-6] + "scales"}
            with naming(f"tensor {key}"):
                if keys["scales"] not in source.specs:
                    raise InputError(f"missing tensor {keys['scales']}")
                if len(blocks.shape) != 4 or blocks != Spec((*blocks.shape[:3], 16), torch.uint8):
                    raise InputError(f"needs uint8 [experts, N, K / 32, 16], got {blocks}")
            experts, N, groups, _ = blocks.shape
            stored = {part: source.specs[part] for part in keys.values()}
            spec = Spec((experts, 32 * groups, N), dtype)
            weights.append(StoredWeight(name, spec, Mxfp4(), True, keys, stored, stacked=True))
    return weights
