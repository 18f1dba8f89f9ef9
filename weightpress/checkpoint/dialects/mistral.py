"""Mistral's consolidated checkpoints, whose settings are in params.json."""

from weightpress.checkpoint.dialects.config_files import MISTRAL_KEYS
from weightpress.checkpoint.dialects.settings import json_object, require_setting
from weightpress.checkpoint.io.filenames import MISTRAL_CONFIG
from weightpress.checkpoint.io.source import Json, Source, read_json
from weightpress.errors import error_context


def side_config(source: Source) -> Json:
    """The settings in params.json as a `quantization_config`; empty if there are none."""
    if MISTRAL_CONFIG not in source.side_files:
        return {}
    params = read_json(source.side_files[MISTRAL_CONFIG])
    with error_context(MISTRAL_CONFIG):
        key = next(filter(params.get, MISTRAL_KEYS), None)
        settings = json_object(params[key], key) if key else {}
        if "qformat_weight" not in settings:  # another quantizer's, in its own words
            return settings
        require_setting(settings, "qformat_weight", "fp8_e4m3")
        weights_by = require_setting(settings, "qscheme_weight", "tensor", "channel", "block")
        inputs_by = require_setting(
            settings, "qscheme_act", "tensor", "no_scales", "token", "block"
        )
    block = [settings.get("block_size_out", 128), settings.get("block_size_in", 128)]
    dynamic = inputs_by != "tensor" or settings.get("qdynamic_act")
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if dynamic else "static",
        "weight_block_size": block if weights_by == "block" else None,
    }
