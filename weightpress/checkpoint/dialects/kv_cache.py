"""The calibration results of a quantized KV cache. A cache in the model's dtype needs none."""

import re

from weightpress.checkpoint.io.source import Json, Source
from weightpress.specs import Spec

_SETTINGS = ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype", "static_attention_dtype")
_KEYS_OR_VALUES = re.compile(r"\.(k|v|kv)(_scale|_fake_quantizer\.qscale_act)$")
# With these come the scales of queries and of attention's weights, and zero points or offsets.
CACHE_SCALE = re.compile(
    r"\.(q|k|v|kv|prob)(_scale|_zero_point|_fake_quantizer\.qscale_act)$|\.[kv]_proj\.[kv]_bias$"
)


def is_declared(config: Json) -> bool:
    return any(config.get(key) and config[key] != "none" for key in _SETTINGS)


def has_cache_scales(source: Source) -> bool:
    return any(spec.numel == 1 and _KEYS_OR_VALUES.search(k) for k, spec in source.specs.items())


def cache_scales(source: Source, config: Json) -> dict[str, Spec]:
    """The tensors of the cache. If the config declares none, only single numbers are taken."""
    declared = is_declared(config)
    if not declared and not has_cache_scales(source):
        return {}
    named = ((key, spec) for key, spec in source.specs.items() if CACHE_SCALE.search(key))
    return {key: spec for key, spec in named if declared or spec.numel == 1}
