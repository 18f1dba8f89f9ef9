"""Values of a config that every dialect reads alike."""

from typing import Any

import torch

from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError
from weightpress.specs import FLOATS, dtype_name

_FEATURES = {
    "transform_config": "rotations",
    "rotation": "rotations",
    "rotation_config": "rotations",
    "spinquant_config": "rotations",
    "hadamard_config": "rotations",
    "adapter": "an adapter",
}


def json_object(value: Any, name: str) -> Json:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object, got {value!r}")
    return value


def block_size(value: Any, name: str) -> tuple[int, int]:
    if not isinstance(value, list) or [type(n) is int and n > 0 for n in value] != [True, True]:
        raise InputError(f"{name} must be two positive integers, got {value!r}")
    return value[0], value[1]


def require_setting(config: Json, key: str, *allowed: Any) -> Any:
    """A setting in lower case, which must be one of `allowed`. The first is the default."""
    value = allowed[0] if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise InputError(f"weightpress does not implement {key} {config[key]!r}")
    return value


def refuse_features(config: Json) -> None:
    """Raise if a layer's output would depend on more than its decoded weight."""
    for key, meaning in _FEATURES.items():
        if config.get(key):
            raise InputError(f"{key} asks for {meaning}, which weightpress does not implement")


def _float_dtype(*names: Any) -> torch.dtype | None:
    """The dtype of the first of `names` that names a float dtype."""
    return next((d for name in names for d in FLOATS if dtype_name(d) == name), None)


def noted_dtype(config: Json) -> torch.dtype | None:
    """The weights' dtype, which weightpress notes in `producer` unless the scales have it."""
    producer = config.get("producer")
    return _float_dtype(producer.get("dtype")) if isinstance(producer, dict) else None


def model_dtype(model: Json, config: Json) -> torch.dtype:
    """The dense weights' dtype: the noted one, else that of config.json (`model`), else bf16."""
    inner = model.get("text_config")
    levels = (model, inner) if isinstance(inner, dict) else (model,)
    names = [level.get(key) for level in levels for key in ("dtype", "torch_dtype")]
    return noted_dtype(config) or _float_dtype(*names) or torch.bfloat16
