"""NVIDIA's ModelOpt, in fp8, MX and nvfp4. It is only read.

An nvfp4 weight is `weight` uint8 [N, K / 2], `weight_scale` float8_e4m3fn [N, K / 16] and a number
`weight_scale_2`. That number multiplies the scales, where our format's global scale divides them.
Experts that are fused in 3-D are [experts, K, N], with scales called `<name>_weight_scale`.
"""

import re
from functools import partial

import torch

from weightpress.bits import cdiv, round_into, tiles, unpack
from weightpress.checkpoint.dialects import float_codes
from weightpress.checkpoint.dialects.config_files import MODELOPT_FILE
from weightpress.checkpoint.dialects.dialect import Dialect, refuse_strays, restore_conv1d
from weightpress.checkpoint.dialects.settings import json_object, model_dtype, require_setting
from weightpress.checkpoint.io.source import Json, Source, read_json
from weightpress.checkpoint.stored_weight import StoredWeight, Translation
from weightpress.errors import InputError, error_context
from weightpress.formats.microscaled import Nvfp4
from weightpress.planning.names import key_of
from weightpress.quant.elements import E2M1
from weightpress.specs import FLOATS, Spec, Tensors

# Each `quant_algo` that is read, with its activations.
_ALGORITHMS = {
    "fp8": "static activations",
    "fp8_per_channel_per_token": "fp8",
    "fp8_pb_wo": None,
    "mxfp8": "activations in groups of 32",
    "mxfp4": "4-bit activations",
    "w4a16_mxfp4": None,
    "w4a8_mxfp4_fp8": "static activations",
    "nvfp4": "static activations",
    "w4a16_nvfp4": None,
}
_SCALE = re.compile(r"(?:(.+)_)?weight_scale")


def side_config(source: Source) -> Json:
    """The settings in hf_quant_config.json, where many releases have their only ones."""
    if MODELOPT_FILE not in source.side_files:
        return {}
    content = read_json(source.side_files[MODELOPT_FILE])
    settings = json_object(content.get("quantization", content), f"quantization in {MODELOPT_FILE}")
    return settings | {"quant_method": ModelOpt.method}


class ModelOpt(Dialect):
    method = "modelopt"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        """Each weight's tensors tell its format, so the settings only rule out other algorithms."""
        settings = config | json_object(config.get("quantization") or {}, "quantization")
        with error_context(self.method):
            overall = require_setting(settings, "quant_algo", *_ALGORITHMS, "mixed_precision")
            layers = json_object(settings.get("quantized_layers") or {}, "quantized_layers")
            algorithms = {
                module: require_setting(json_object(own, module), "quant_algo", *_ALGORITHMS)
                for module, own in layers.items()
            }
        weights, dtype = [], model_dtype(source.config, config)
        for key in source.specs:
            module, _, last = key.rpartition(".")
            if found := _SCALE.fullmatch(last):
                name, fused = key_of(module, found[1] or "weight"), bool(found[1])
                with error_context(f"tensor {key}"):
                    if f"{key}_2" in source.specs:
                        weight = _read_nvfp4(source, name, key, dtype, fused)
                    else:
                        weight = float_codes.read_weight(source, name, key, dtype, None, fused)
                weight = float_codes.with_activation_scales(
                    weight, source, "input_scale", "output_scale"
                )
                kind = _ALGORITHMS.get(algorithms.get(module, overall))
                kind = kind or ("static activations" if weight.extras else None)
                weights.append(float_codes.with_activations(weight, kind))
        return refuse_strays(restore_conv1d(weights, source), source, self.method)


def _read_nvfp4(
    source: Source, name: str, scale: str, dtype: torch.dtype, fused: bool
) -> StoredWeight:
    keys = {"codes": name, "scales": scale, "factor": f"{scale}_2"}
    if name not in source.specs:
        raise InputError(f"missing tensor {name}")
    parts = {part: source.specs[key] for part, key in keys.items()}
    codes, scales, factor = parts.values()
    if len(codes.shape) != 2 + fused or codes.dtype != torch.uint8:
        raise InputError(f"nvfp4 needs {name} to be uint8 of rank {2 + fused}, got {codes}")
    *experts, a, b = codes.shape
    shape = (*experts, 2 * a, b) if fused else (a, 2 * b)
    table = Spec((*experts, cdiv(a, 8), b) if fused else (a, cdiv(b, 8)), torch.float8_e4m3fn)
    if scales != table or factor.numel != 1 or factor.dtype not in FLOATS:
        raise InputError(
            f"nvfp4 needs scales {table}, for groups of 16, and one float in {scale}_2, "
            f"got {scales} and {factor}"
        )
    translation = Translation(partial(_nvfp4_tensors, fused), partial(_decode_nvfp4, fused))
    return StoredWeight(
        name,
        Spec(shape, dtype),
        Nvfp4(),
        fused,
        stacked=fused,
        parts=parts,
        keys=keys,
        translation=translation,
    )


def _nvfp4_tensors(transposed: bool, stored: Tensors) -> Tensors:
    codes, scales = (float_codes.as_rows(stored[part], transposed) for part in ("codes", "scales"))
    factor = stored["factor"].float().reshape(1)
    if not factor.any():  # a weight of zeros
        scales, factor = torch.zeros_like(scales), torch.ones_like(factor)
    if not (inverse := torch.ones_like(factor) / factor).isfinite().all() or not factor > 0:
        raise InputError(f"weight_scale_2 must be a positive number, got {factor.item()}")
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": inverse}


def _decode_nvfp4(transposed: bool, stored: Tensors, out: torch.Tensor) -> None:
    tensors, factor = _nvfp4_tensors(transposed, stored), stored["factor"].float().reshape(1)
    for rows, cols in tiles(out):
        values = E2M1.to_values(unpack(tensors["weight_packed"][rows], 4, cols))
        scales = (
            tensors["weight_scale"][rows, cols.start // 16 : cdiv(cols.stop, 16)].float() * factor
        )
        round_into(
            out[rows, cols], values.mul_(scales.repeat_interleave(16, 1)[:, : values.shape[1]])
        )
