"""Builds a model of diffusers from a checkpoint, with its linear layers packed.

diffusers only warns of a missing or an unused tensor. Here either is an error.
"""

import importlib
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from weightpress.checkpoint.dialects.manifest import dense_config
from weightpress.checkpoint.reader import Checkpoint
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.engines._layers import DECLARED, ModelLinear, activations_of
from weightpress.engines._plugins import LoadOptions
from weightpress.errors import InputError, error_context, refuse_tensors
from weightpress.planning.architectures import construct_for_diffusers
from weightpress.planning.components import kept_in_fp32
from weightpress.planning.modules import is_linear
from weightpress.planning.weight_reads import read_by_parents
from weightpress.specs import FLOATS

_FUSED_COPIES = r"\.to_(added_)?q?kv\."  # which `fuse_qkv_projections` puts beside the originals
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")  # of `device_map`


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """That of most dense weights, not counting those that diffusers always keeps in float32."""
    named = getattr(diffusers, str(checkpoint.source.config.get("_class_name")), None)
    in_fp32, sizes = (
        set(getattr(named, "_keep_in_fp32_modules", None) or ()),
        Counter[torch.dtype](),
    )
    for weight in checkpoint.weights.values():
        if weight.spec.dtype in FLOATS and not in_fp32 & {*weight.name.split(".")}:
            sizes[weight.spec.dtype] += 0 if weight.format else weight.spec.numel
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def load_component(
    model_class: Any,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    loading: LoadOptions,
    options: Mapping[str, Any],
) -> Any:
    """`options` are those of `from_pretrained`. One that the config has changes the config."""
    if dtype not in FLOATS:
        raise InputError(f"dtype must be torch.bfloat16, float16 or float32, got {dtype!r}")
    if options.get("parallel_config"):
        raise InputError("a packed model does not take a parallel_config")
    for caveat in checkpoint.caveats(loading.activations == DECLARED):
        warnings.warn(caveat, stacklevel=2)
    config, usual = dense_config(checkpoint.source.config), torch.get_default_dtype()
    config |= {name: value for name, value in options.items() if name in config}
    device, spread = _placement(options.get("device_map"))
    with error_context(checkpoint.source.name):
        torch.set_default_dtype(dtype)  # for the buffers that a model computes
        try:
            model: Any = construct_for_diffusers(model_class, config)
        finally:
            torch.set_default_dtype(usual)
        _fill(model, checkpoint, dtype, device, loading)
    return _spread(model, spread, options).eval() if spread else model.to(device).eval()


def _placement(device_map: Any) -> tuple[torch.device, Any]:
    """The device to load onto, and the map by which to spread the model afterwards, if any."""
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if isinstance(device_map, dict) or device_map in _STRATEGIES:
        return torch.device("cpu"), device_map
    return torch.device("cpu" if device_map is None else device_map), None


def _spread(model: Any, device_map: Any, options: Mapping[str, Any]) -> Any:
    accelerate = importlib.import_module("accelerate")
    if isinstance(device_map, str):
        whole, memory = model._get_no_split_modules(device_map), options.get("max_memory")
        if device_map != "sequential":
            low_zero = device_map == "balanced_low_0"
            memory = accelerate.utils.get_balanced_memory(model, memory, whole, low_zero=low_zero)
        device_map = accelerate.infer_auto_device_map(model, memory, whole)
    return accelerate.dispatch_model(model, device_map, offload_dir=options.get("offload_folder"))


def _fill(
    model: Any,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    loading: LoadOptions,
) -> None:
    weights = _weights_for(model, checkpoint)
    stays_dense = read_by_parents(model) | kept_in_fp32(model)
    in_fp32 = set(model._keep_in_fp32_modules or ())
    dense, layers = {}, {}
    for key, weight in weights.items():
        module = model.get_submodule(name := key.rpartition(".")[0])
        if weight.format and is_linear(module) and module not in stays_dense:
            layers[name] = weight
            continue
        tensor = checkpoint.dense(weight, loading.backend, device)
        wanted = torch.float32 if in_fp32 & {*key.split(".")} else dtype
        cast = wanted if tensor.is_floating_point() else tensor.dtype
        dense[key] = tensor.to(device, cast).contiguous()
    model.load_state_dict(dense, strict=False, assign=True)
    for name, weight in layers.items():
        packed, old = checkpoint.packed(weight, device), model.get_submodule(name)
        old.weight = torch.nn.Parameter(
            torch.empty(0, dtype=dtype)
        )  # its dtype is all that is read
        with error_context(f"tensor {weight.name}"):
            kind = activations_of(weight, loading.activations)
            model.set_submodule(name, ModelLinear(packed, old, False, kind, loading.backend))


def _weights_for(model: Any, checkpoint: Checkpoint) -> dict[str, StoredWeight]:
    """The checkpoint's weights by the model's names. Raises unless they are just what it needs."""
    weights, needed = dict(checkpoint.weights), model.state_dict()
    model._fix_state_dict_keys_on_load(weights)  # the names of early attention blocks
    spare = [*(model._keys_to_ignore_on_load_unexpected or ()), _FUSED_COPIES]
    unused = weights.keys() - needed.keys() - dict(model.named_buffers()).keys()
    refuse_tensors("missing", needed.keys() - weights.keys())
    lost = (key for key in unused if not any(re.search(pattern, key) for pattern in spare))
    refuse_tensors("unexpected", lost, f": {type(model).__name__} has no such weight")
    for key, tensor in needed.items():
        if (spec := weights[key].spec).shape != tensor.shape:
            raise InputError(f"tensor {key} is {spec}, but the model needs {[*tensor.shape]}")
    return {key: weights[key] for key in needed}
