"""What transformers or diffusers knows of a checkpoint: its config, and its model without the data.

Both are optional, and are imported on first use.
"""

import functools
import importlib.util
import json
import re
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from weightpress.errors import InputError, foreign_errors
from weightpress.planning.components import is_diffusers_config
from weightpress.planning.hub_kernel_guard import refusing_downloads, without_hub_kernels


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
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each config class validates in its own way
            raise _bad_config("read", error) from error


def named_class(config: Any) -> Any:
    """The model class that the config names, or None if transformers has no such class."""
    import transformers

    names = config.architectures if isinstance(config.architectures, list) else None
    with refusing_downloads():  # this imports the model's module
        named = getattr(transformers, str((names or [None])[0]), None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    return named if is_model else None


def build_on_meta(settings: Mapping[str, Any], tensor_count: int) -> torch.nn.Module | None:
    """The model without its data, or None if its library is missing or cannot build it.

    The steps of one command share the model, so none may leave it changed.
    """
    text = json.dumps(settings)
    depths = re.findall(r'layers?": (\d+)', text)
    too_deep = any(int(depth) > max(tensor_count, 128) for depth in depths)  # it might never end
    if too_deep:
        return None
    if is_diffusers_config(settings):
        return _build_for_diffusers(text)
    knows = "architectures" in settings and importlib.util.find_spec("transformers")
    return _build(text) if knows else None


def diffusers_class(settings: Mapping[str, Any]) -> Any:
    """The model class that a config of diffusers names."""
    import diffusers

    name = settings.get("_class_name")
    named = getattr(diffusers, str(name), None)
    if not (isinstance(named, type) and issubclass(named, diffusers.ModelMixin)):
        raise InputError(f"diffusers {diffusers.__version__} has no model class {name!r}")
    return named


def construct_for_diffusers(model_class: Any, settings: Mapping[str, Any]) -> torch.nn.Module:
    """With its parameters on meta. Its buffers are real, since a checkpoint lacks some of them."""
    accelerate = importlib.import_module("accelerate")
    with (
        foreign_errors("diffusers cannot build a model from config.json"),
        accelerate.init_empty_weights(include_buffers=False),
    ):
        model: torch.nn.Module = model_class.from_config(dict(settings))
    return model


@functools.lru_cache(4)
def _build_for_diffusers(text: str) -> torch.nn.Module | None:
    if all(map(importlib.util.find_spec, ("diffusers", "accelerate"))):
        settings = json.loads(text)
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            return construct_for_diffusers(diffusers_class(settings), settings)
    return None


@functools.lru_cache(1)
def _build(settings: str) -> torch.nn.Module | None:
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            config = load_config(json.loads(settings))
            return construct(model_class, config) if (model_class := named_class(config)) else None
    except InputError:
        return None
    finally:
        logging.set_verbosity(verbosity)


def construct(model_class: Any, config: Any) -> torch.nn.Module:
    """The model on the meta device. `model_class` may be one of transformers' auto classes."""
    meta = torch.device("meta")
    try:
        with without_hub_kernels(config, meta), meta:
            model: torch.nn.Module = getattr(model_class, "from_config", model_class)(config)
    except Exception as error:  # a constructor may raise anything at a config that is not its own
        raise _bad_config("build a model from", error) from error
    return model


def _bad_config(action: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:300]
    return InputError(f"transformers cannot {action} config.json ({type(error).__name__}: {cause})")
