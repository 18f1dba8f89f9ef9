"""`quant_method: "fp8"`, as DeepSeek, Qwen and Mistral publish it. It is only read."""

import re

from weightpress.checkpoint.dialects import float_codes
from weightpress.checkpoint.dialects.dialect import Dialect, refuse_strays, restore_conv1d
from weightpress.checkpoint.dialects.settings import block_size, model_dtype, require_setting
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError, error_context
from weightpress.formats.fp8 import Fp8
from weightpress.planning.names import key_of
from weightpress.planning.roles import transposed_stacks

_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")
_FUSED_SCALE = re.compile(r"(.+?)_(scale_inv|weight_scale(_inv)?)")
_ACTIVATION_SCALES = ("input_scale", "activation_scale", "qscale_act", "act_scale", "output_scale")


class FineGrainedFp8(Dialect):
    method = "fp8"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        require_setting(config, "fmt", "e4m3")
        given = config.get("weight_block_size")
        block = None if given is None else block_size(given, "weight_block_size")
        scheme = str(config.get("activation_scheme") or "dynamic").lower()
        dtype, weights = model_dtype(source.config, config), dict[str, StoredWeight]()
        flipped = transposed_stacks(source.specs, source.config)
        for key in source.specs:
            if name := _scaled_by(key, source):
                with error_context(f"tensor {key}"):
                    if name in weights:
                        raise InputError(f"{name} already has {weights[name].keys['scales']}")
                    weight = float_codes.read_weight(
                        source, name, key, dtype, block, name in flipped
                    )
                kind = _dynamic_kind(weight) if scheme == "dynamic" else f"{scheme} activations"
                weight = float_codes.with_activations(weight, kind)
                weights[name] = float_codes.with_activation_scales(
                    weight, source, *_ACTIVATION_SCALES
                )
        return refuse_strays(restore_conv1d([*weights.values()], source), source, self.method)


def _scaled_by(key: str, source: Source) -> str | None:
    """The name of the weight whose scales this tensor holds, if it holds any."""
    module, _, last = key.rpartition(".")
    if last in _SCALES:
        codes = source.specs.get(name := key_of(module, "weight"))
        # Norms and routers too have parameters that are called `scale`.
        return name if last != "scale" or (codes and codes.dtype.itemsize == 1) else None
    fused = _FUSED_SCALE.fullmatch(last)
    return key_of(module, fused[1]) if fused else None


def _dynamic_kind(weight: StoredWeight) -> str:
    """Activations share a scale over the same columns as the weights do."""
    columns = weight.format.scheme.granularity.columns if isinstance(weight.format, Fp8) else None
    return {None: "fp8", 128: "fp8-block"}.get(columns, f"activations in groups of {columns}")
