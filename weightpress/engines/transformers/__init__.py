"""Import this module, and `from_pretrained` loads checkpoints marked `quant_method: "weightpress"`.

Their weights stay packed. Nothing else here is public.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from weightpress.checkpoint.dialects import native
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.checkpoint.weights import key_of
from weightpress.engines._experts import ModelExperts
from weightpress.engines._layers import DECLARED, ModelEmbedding, ModelLinear, describe_layers
from weightpress.engines.transformers._loading import ModelLoader
from weightpress.errors import BackendError, InputError

__all__: list[str] = []

# The last step of loading at which transformers' account of missing tensors can be had.
_HOOK = "_adjust_missing_and_unexpected_keys"


@register_quantization_config(native.METHOD)
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    """Carries the JSON. The checkpoint's reader checks it."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields, quant_method=native.METHOD)


@register_quantizer(native.METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # so it refuses a dense checkpoint, which `pack_model` serves
    is_trainable = True  # adapters over the packed layers are
    is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if not hasattr(model, _HOOK):
            raise BackendError("this version of transformers loads models in a way that is unknown")
        if not checkpoint_files:
            raise InputError("a packed model must be loaded from its files, not from a state dict")
        checkpoint = open_checkpoint(Path(checkpoint_files[0]).parent)
        ours = {location.path.name for location in checkpoint.source.locations.values()}
        if other := {Path(file).name for file in checkpoint_files if "safetensors" in file} - ours:
            raise InputError(f"transformers chose {min(other)}, but weightpress reads {min(ours)}")
        options = getattr(self.quantization_config, "loading", {})
        loading = ModelLoader(
            model, checkpoint, options.get("activations", DECLARED), options.get("backend", "auto")
        )

        def finish(info: Any) -> None:
            delattr(model, _HOOK)
            getattr(model, _HOOK)(info)
            loading.finish(info)

        setattr(model, _HOOK, finish)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        if _HOOK in vars(model):
            raise BackendError("transformers finished without a step that packed weights need")
        _mark(model)


def _mark(model: Any) -> None:
    """Make the model's config describe the packed layers that it has now, if any."""
    layers = {}
    for name, layer in model.named_modules():
        if isinstance(layer, ModelLinear | ModelEmbedding):
            keys = revert_weight_conversion(model, {key_of(name, "weight"): torch.empty(0)})
            layers[next(iter(keys)).removesuffix(".weight")] = layer
    quantizer = _Quantizer(_Config(**describe_layers(layers)))
    if layers:
        model.config.quantization_config = quantizer.quantization_config
        model.hf_quantizer, model.is_quantized = quantizer, True
        model.quantization_method = native.METHOD
    elif isinstance(getattr(model.config, "quantization_config", None), _Config):
        quantizer.remove_quantization_config(model)


_save_pretrained = PreTrainedModel.save_pretrained


@functools.wraps(_save_pretrained)
def _save_described(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Only now is it known which model is saved: models and their parts share one config."""
    if any(isinstance(module, ModelExperts) for module in model.modules()):
        raise InputError("packed experts cannot be saved again; keep the checkpoint they came from")
    _mark(model)
    return _save_pretrained(model, *args, **kwargs)


PreTrainedModel.save_pretrained = _save_described
