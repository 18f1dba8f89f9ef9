"""bitsandbytes checkpoints in nf4: their `quantization_config` and their tensor names."""

from collections.abc import Sequence

import torch

from weightpress.checkpoint.dialects.settings import model_dtype, require_setting
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.weights import StoredWeight, key_of, naming, parts_of, place
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Spec, dtype_name
from weightpress.formats.nf4 import NESTED, STATE, Nf4, read_state

METHOD = "bitsandbytes"


def write_config(dtype: torch.dtype, dense: Sequence[str]) -> Json:
    return {
        "quant_method": METHOD,
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": dtype_name(dtype),
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": sorted({"lm_head", *dense}),
    }


def read(source: Source, config: Json) -> list[StoredWeight]:
    """Only a tensor tells a weight's shape. With the headers alone, each is one row."""
    require_setting(config, "load_in_8bit", False)
    require_setting(config, "bnb_4bit_quant_type", "nf4")
    weights, dtype = [], model_dtype(source.config, config)
    for key in source.specs:
        if f".{key}".endswith(f".{STATE}"):
            module = key.removesuffix(STATE).removesuffix(".")
            with naming(f"module {module}"):
                names = [*Nf4().specs(Spec((0, 0), dtype))]
                names += [name for name in NESTED if key_of(module, name) in source.specs]
                parts = parts_of(source.specs, module, names)
                format, spec = Nf4(), Spec((1, 2 * parts["weight"].nbytes), dtype)
                if key in source.locations:
                    format, spec = _described(read_state(source.locations[key].read()), spec)
                weights.append(place(key_of(module, "weight"), spec, format, parts))
    return weights


def _described(state: Json, room: Spec) -> tuple[Nf4, Spec]:
    shape, dtypes = state.get("shape"), [d for d in FLOATS if dtype_name(d) == state.get("dtype")]
    sizes = shape if isinstance(shape, list) and len(shape) == 2 else [-1]
    if not dtypes or not all(type(size) is int and size >= 0 for size in sizes):
        raise InputError(f"{STATE} needs a shape [N, K] and a float dtype, got {state}")
    spec = Spec(tuple(sizes), dtypes[0])
    if not 0 <= room.numel - spec.numel < 2:
        raise InputError(f"{STATE} says {spec}, but weight holds {room.numel} codes")
    return Nf4(block_size=state.get("blocksize", 0)), spec
