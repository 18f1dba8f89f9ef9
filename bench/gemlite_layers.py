"""GemLite's layer for each format that it shares with us."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

import weightpress as wp

# A format's name, and its activations.
CASES = (
    *((name, None) for name in ("int4", "awq", "int8", "int8-plain", "fp8")),
    *((name, None) for name in ("mxfp4", "mxfp8", "nvfp4")),
    *(("int4", "fp8"), ("int8-plain", "int8"), ("fp8", "fp8")),
)


def autotune_mode() -> str:
    """How GemLite tunes a case that its table lacks. "fast" and "max" compile many kernels."""
    return os.environ.get("GEMLITE_AUTOTUNE", "default")


@functools.cache
def _helpers() -> Any:
    import gemlite

    gemlite.set_autotune(autotune_mode())  # this drops the GPU's table, so load it again
    h100 = Path(gemlite.__file__).with_name("configs") / "h100.json"
    gemlite.load_config(gemlite.core.get_default_cache_config() or str(h100))
    return gemlite.helper


def integer_codes(packed: wp.Packed) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A grouped weight's unsigned codes, one to a byte, its scales and its zero points."""
    weight = packed._format.to_quantized(packed.tensors, packed._weight, False)
    middle, scales = 8 if weight.element == "int4" else 128, weight.scales
    assert scales is not None
    zeros = torch.zeros_like(scales) if weight.zeros is None else weight.zeros.to(scales)
    codes = weight.codes(slice(0, weight.N)).int() + middle
    return codes.to(torch.uint8), scales.to(packed.dtype), (zeros + middle).to(packed.dtype)


def layer(weight: torch.Tensor, packed: wp.Packed, activations: str | None) -> Any:
    helpers, name, tensors = _helpers(), packed.format, packed.tensors
    where = {"device": weight.device, "dtype": weight.dtype}
    if name in ("int4", "awq", "int8"):
        maker = helpers.A16W8_HQQ_INT if name == "int8" else helpers.A16W4_HQQ_INT
        maker = helpers.A8W4_HQQ_INT_dynamic if activations else maker
        return maker(**where).from_weights(*integer_codes(packed))
    if name in ("int8-plain", "fp8"):
        makers = (helpers.A16W8_INT8, helpers.A8W8_int8_dynamic)
        makers = (helpers.A16W8_FP8, helpers.A8W8_fp8_dynamic) if name == "fp8" else makers
        return makers[bool(activations)](**where).from_weights(weight.clone())
    codes = tensors["weight" if name == "mxfp8" else "weight_packed"].clone()
    scales = tensors["weight_scale"].clone()
    if name == "nvfp4":
        return helpers.A16W4_NVFP(**where).from_packed_weights(
            codes, scales=scales, meta_scale=tensors["weight_global_scale"]
        )
    scales = scales.view(torch.float8_e8m0fnu)
    if name == "mxfp8":
        return helpers.A16W8_MXFP(**where).from_weights(codes, scales)
    return helpers.A16W4_MXFP(**where).from_packed_weights(codes, scales)
