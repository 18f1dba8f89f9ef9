"""Import this module, and diffusers' `from_pretrained` loads what weightpress has compressed.

The weights stay packed, in a pipeline's text encoders too, and `save_pretrained` writes a packed
model or pipeline as `compress` would. Nothing else here is public.
"""

import functools
import inspect
import json
from pathlib import Path
from typing import Any, cast

import torch
from diffusers import DiffusionPipeline, ModelMixin
from diffusers.configuration_utils import FrozenDict
from diffusers.loaders.lora_base import LoraBaseMixin
from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin
from diffusers.loaders.peft import PeftAdapterMixin

from weightpress.checkpoint.dialects.manifest import dense_config, our_signature
from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.dialects.registry import DIALECTS, declared_method
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.filenames import variant_of
from weightpress.checkpoint.io.source import Address, Json, Source
from weightpress.checkpoint.reader import Checkpoint, checkpoint_of, open_checkpoint
from weightpress.engines._counting import counting_packed
from weightpress.engines._layers import ModelLinear, is_packed
from weightpress.engines._merging import as_one_merge
from weightpress.engines._plugins import (
    LoadOptions,
    can_load_in,
    import_plugin,
    takeover,
    taking_over,
)
from weightpress.engines._saving import dense_tensors, in_pipeline, refuse_adapters, save_packed
from weightpress.engines.diffusers._loading import load_component, stored_dtype
from weightpress.engines.load_model import take_access
from weightpress.errors import InputError, error_context
from weightpress.planning.architectures import diffusers_class
from weightpress.planning.components import hooks_of, is_packable, is_text_encoder

__all__: list[str] = []

if can_load_in("transformers"):  # for the text encoders
    import_plugin("transformers")
_stock_load = ModelMixin.from_pretrained.__func__
_stock_shape = FluxLoraLoaderMixin._calculate_module_shape
_stock_save, _stock_save_pipeline = ModelMixin.save_pretrained, DiffusionPipeline.save_pretrained


def _load(
    checkpoint: Checkpoint, dtype: torch.dtype | None, loading: LoadOptions, options: dict[str, Any]
) -> Any:
    """`load_model` for a pipeline or one of its models."""
    source = checkpoint.source
    if not source.components:
        with error_context(source.name):
            model_class = diffusers_class(source.config)
        dtype = dtype or stored_dtype(checkpoint)
        return _load_model(model_class, checkpoint, dtype, loading, options)
    # One dtype must serve all the models, and the denoiser's is the one that matters.
    main = max(
        source.components,
        key=lambda name: is_packable(name, source.config) and not is_text_encoder(name),
    )
    dtype = dtype or stored_dtype(checkpoint_of(source.components[main]))
    whole = options["device_map"]
    device = options.pop("device_map")[""] if isinstance(whole, dict) and "" in whole else None
    entries = (model.entry.name for model in source.components.values() if model.entry)
    if variant := next(filter(None, map(variant_of, entries)), None):  # it has no plain files
        options.setdefault("variant", variant)
    with taking_over(loading):
        pipeline = DiffusionPipeline.from_pretrained(source.folder, dtype=dtype, **options)
    for name, model in pipeline.components.items():  # the caller's own models stay where they are
        if device is not None and isinstance(model, torch.nn.Module) and name not in options:
            model.to(device)
    return pipeline


def _load_model(
    model_class: Any,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    loading: LoadOptions,
    options: dict[str, Any],
) -> Any:
    model = load_component(model_class, checkpoint, dtype, loading, options)
    model.register_to_config(_name_or_path=checkpoint.source.name)
    _mark_packed(model, checkpoint.config)
    if options.get("output_loading_info"):  # a load that has anything to tell raises
        kinds = ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")
        return model, {kind: [] for kind in kinds}
    return model


def _mark_packed(model: Any, stored: Json | None) -> None:
    """The config keeps the files' settings, so that saving it alone does not spoil those files."""
    if is_packed(model):
        known = stored or model.config.get("quantization_config") or {}
        model.register_to_config(quantization_config={"quant_method": Native.method, **known})


@functools.wraps(_stock_load)
def _from_pretrained(cls: Any, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
    path, options, loading = pretrained_model_name_or_path, dict(kwargs), takeover()
    access = take_access(options)
    where = {name: options.pop(name, None) for name in ("revision", "subfolder")}
    config = cls.load_config(path, **where, **vars(access))
    method = declared_method(config)
    ours = method and our_signature(config, config.get("quantization_config") or {}) is not None
    if not (ours or (loading and method in DIALECTS and not kwargs.get("quantization_config"))):
        return _stock_load(cls, path, **kwargs)
    revision = None if Path(path).is_dir() else where["revision"]
    checkpoint = open_checkpoint(Address(path, revision, where["subfolder"], access=access))
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or torch.float32
    return _load_model(cls, checkpoint, dtype, loading or LoadOptions(), options)


def _require_savable(model: Any, given: dict[str, Any]) -> None:
    """`given` has the arguments of `save_pretrained`."""
    refuse_adapters(model)
    configs = (getattr(hook, "config", None) for hook in hooks_of(model).values())
    on_disk = any(getattr(config, "offload_to_disk_path", None) for config in configs)
    if on_disk or any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise InputError(f"{type(model).__name__} is offloaded, or has no data, so cannot be saved")
    asked = [name for name in ("variant", "use_flashpack") if given.get(name)]
    if asked or not given.get("safe_serialization", True):
        name = asked[0] if asked else "safe_serialization=False"
        raise InputError(f"a packed model is saved as plain safetensors, so not with {name}")


@functools.wraps(_stock_save)
def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_packed(model):
        if "quantization_config" in model.config and not getattr(model, "hf_quantizer", None):
            model._internal_dict = FrozenDict(dense_config(model.config))  # of a packed model
        return _stock_save(model, *args, **kwargs)
    given = inspect.signature(_stock_save).bind(model, *args, **kwargs).arguments
    _require_savable(model, given)
    if given.get("is_main_process", True):
        folder, size = given["save_directory"], given.get("max_shard_size", DEFAULT_SHARD_SIZE)
        dense = dense_tensors(model)
        _mark_packed(model, None)
        config = dense_config(json.loads(model.to_json_string()))
        source = Source(type(model).__name__, config, {})
        _mark_packed(model, save_packed(model, folder, size, dense, lambda _: source))
        if given.get("push_to_hub"):
            model.push_to_hub(**{"repo_id": Path(folder).name, **given.get("kwargs", {})})
    return None


@functools.wraps(_stock_save_pipeline)
def _save_pipeline(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    models = (part for part in vars(pipeline).values() if isinstance(part, torch.nn.Module))
    given = inspect.signature(_stock_save_pipeline).bind(pipeline, *args, **kwargs).arguments
    for model in filter(is_packed, models):  # before any is written
        _require_savable(model, given)
    token = in_pipeline.set(True)
    try:
        return _stock_save_pipeline(pipeline, *args, **kwargs)
    finally:
        in_pipeline.reset(token)


def _shape_for_lora(model: Any, base_module: Any = None, base_weight_param_name: Any = None) -> Any:
    """Flux compares a LoRA's shapes with each layer's `weight`, which is empty in ours."""
    name = str(base_weight_param_name).removesuffix(".weight")
    layer = model.get_submodule(name) if base_module is None else base_module
    if isinstance(layer, ModelLinear):
        return layer.prepared.shape
    return _stock_shape(model, base_module, base_weight_param_name)


FluxLoraLoaderMixin._calculate_module_shape = staticmethod(_shape_for_lora)
ModelMixin.from_pretrained = classmethod(cast(Any, _from_pretrained))
ModelMixin.save_pretrained = _save_pretrained
ModelMixin.num_parameters = counting_packed(ModelMixin.num_parameters)
DiffusionPipeline.save_pretrained = _save_pipeline
for _mixin in (PeftAdapterMixin, LoraBaseMixin):
    _mixin.fuse_lora = as_one_merge(_mixin.fuse_lora)
