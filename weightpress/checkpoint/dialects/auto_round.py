"""Intel's auto-round, which stores integers as GPTQ or AWQ does. It is only read."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from weightpress.checkpoint.dialects.dialect import Dialect, refuse_strays
from weightpress.checkpoint.dialects.gptq_awq import read_weights
from weightpress.checkpoint.dialects.pattern_table import PatternTable
from weightpress.checkpoint.dialects.settings import json_object, require_setting
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import error_context
from weightpress.planning.names import key_of, module_of

_GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq"}
_GPTQ_V2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}  # zero points are not lowered
_AWQ = {"quant_method": "awq"}
_LAYER_SETTINGS = ("bits", "group_size", "sym", "act_bits")
# By `packing_format`. The first is the default.
_LAYOUTS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), _GPTQ),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _GPTQ_V2),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), _AWQ),
}


class AutoRound(Dialect):
    method = "auto-round"

    def read(self, source: Source, config: Json) -> list[StoredWeight]:
        layout, overrides = _layout_of(config), _override_finder(source, config)

        @cache
        def settings_of(module: str) -> Json:
            own = config | overrides(module)
            require_setting(own, "data_type", "int", "int_sym", "int_asym")
            return {key: own[key] for key in _LAYER_SETTINGS if key in own} | layout

        weights = []
        for weight in read_weights(source, settings_of):
            bits = settings_of(module_of(weight.name) or "").get("act_bits")
            if isinstance(bits, int) and bits < 16:
                weight = replace(weight, activations=f"{bits}-bit activations")
            weights.append(weight.with_extras(source.specs, ["act_scales"]))
        return refuse_strays(weights, source, self.method)


def _layout_of(config: Json) -> Json:
    """Releases before `packing_format` name a kernel, such as `auto_round:gptq:exllamav2`."""
    if config.get("packing_format"):
        return _LAYOUTS[require_setting(config, "packing_format", *_LAYOUTS)]
    words = str(config.get("backend")).replace("auto_", "").split(":")
    if "gptq" in words or "awq" in words:
        return _GPTQ if "gptq" in words else _AWQ
    return _LAYOUTS[require_setting(config, "backend", *_LAYOUTS)]


def _override_finder(source: Source, config: Json) -> Callable[[str], Json]:
    """A module's entry in `extra_config`: by its name, else by the first pattern found in it."""
    with error_context("extra_config"):
        extra = json_object(config.get("extra_config") or {}, "it")
        given = {key: json_object(value, key) for key, value in extra.items()}
        # An entry with 16 bits or more is for layers that are stored dense.
        packed = {k: v for k, v in given.items() if v.get("bits") not in (16, 32)}
        packed = {k: {n: x for n, x in v.items() if x is not None} for k, v in packed.items()}
        others = (key for key in packed if key_of(key, "qweight") not in source.specs)
        patterns = PatternTable(((k, packed[k]) for k in others if packed[k]), anywhere=True)
    return lambda module: packed[module] if module in packed else patterns.get(module) or {}
