"""What transformers knows of a checkpoint: its config, its model, and its tensors' other names.

transformers is optional, and is imported on first use.
"""

import importlib.util
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightpress.errors import InputError
from weightpress.planning.hub_kernel_guard import without_hub_kernels


def load_config(settings: Mapping[str, Any]) -> Any:
    """transformers' config object for the contents of a config.json."""
    import transformers

    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"needs a config.json with a model_type that transformers knows, got {kind!r}"
        )
    with tempfile.TemporaryDirectory() as folder:  # its loader takes only a file, in plain UTF-8
        Path(folder, "config.json").write_text(json.dumps(settings))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def named_class(config: Any) -> Any:
    """The model class that the config names, or None if transformers has no such class."""
    import transformers

    named = getattr(transformers, str((config.architectures or [None])[0]), None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    return named if is_model else None


def build_on_meta(settings: Mapping[str, Any], tensor_count: int) -> torch.nn.Module | None:
    """The model without its data, or None if transformers is missing or cannot build it."""
    depths = re.findall(r'layers?": (\d+)', json.dumps(settings))
    too_deep = any(int(depth) > tensor_count for depth in depths)  # and might take for ever
    if too_deep or "architectures" not in settings or not importlib.util.find_spec("transformers"):
        return None
    from transformers import logging

    verbosity, meta = logging.get_verbosity(), torch.device("meta")
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            config = load_config(settings)
            with without_hub_kernels(config, meta), meta:
                model_class = named_class(config)
                model: torch.nn.Module | None = model_class and model_class(config)
        return model
    except Exception:  # a model's constructor may raise anything at a config that is not its own
        return None
    finally:
        logging.set_verbosity(verbosity)


class Renamed(NamedTuple):
    name: str
    converted: bool  # transformers also fuses, splits or transposes the tensor as it loads


def parameter_finder(model: Any, known: Container[str]) -> Callable[[str], Renamed | None]:
    """A function from a checkpoint's name for a tensor to the model's, if that is `known`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    conversions, prefix = get_model_conversion_mapping(model), f"{model.base_model_prefix}."

    def find(key: str) -> Renamed | None:
        name, converted = key, False
        for conversion in conversions:
            name, matched = conversion.rename_source_key(name)
            converted |= bool(matched) and isinstance(conversion, WeightConverter)
        spellings = (s for n in (name, key) for s in (n, prefix + n, n.removeprefix(prefix)))
        return next((Renamed(s, converted) for s in spellings if s in known), None)

    return find
