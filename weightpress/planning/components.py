"""What the models of a diffusers pipeline are, which it calls components. Imports no diffusers."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

_DENOISER = re.compile(r"Transformer|UNet|DiT")  # in the name of its class
_TEXT_ENCODER = re.compile(r"text_encoder|^mllm$")  # in its name in the pipeline


def is_diffusers_config(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and "architectures" not in config


def is_diffusers_model(model: torch.nn.Module) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(model, modeling.ModelMixin)


def is_pipeline(value: object) -> bool:
    pipelines = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return pipelines is not None and isinstance(value, pipelines.DiffusionPipeline)


def is_text_encoder(name: str) -> bool:
    return bool(_TEXT_ENCODER.search(name))


def is_packable(name: str, index: Mapping[str, Any]) -> bool:
    """Whether a component of this model_index.json is a denoiser or a text encoder.

    The others, such as the VAE, are small, made of convolutions, or quick to show an error.
    """
    match index.get(name):
        case [str(), str(kind)]:
            named = name.startswith(("transformer", "unet")) or is_text_encoder(name)
            return named or (bool(_DENOISER.search(kind)) and "encoder" not in kind.lower())
    return False


def hooks_of(model: torch.nn.Module) -> dict[str, Any]:
    """One of each kind of hook that diffusers has put on the model's modules, by its name."""
    registries = filter(None, (vars(module).get("_diffusers_hook") for module in model.modules()))
    return {name: hook for registry in registries for name, hook in registry.hooks.items()}


def kept_in_fp32(model: Any) -> set[torch.nn.Module]:
    """The modules that diffusers loads in float32, because 16 bits are too few for them."""
    parts = set(model._keep_in_fp32_modules or ())
    return {module for name, module in model.named_modules() if parts & {*name.split(".")}}
