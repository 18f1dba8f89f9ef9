"""`load_model` and `pack_model`. Neither imports transformers before it must."""

import importlib.util
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from weightpress.backends import Backend, resolve_backend, resolve_device
from weightpress.checkpoint.dialects import native
from weightpress.checkpoint.io.source import Location, Source
from weightpress.checkpoint.reader import CONFIG_KEYS, open_checkpoint
from weightpress.checkpoint.weights import key_of, naming
from weightpress.engines._hub_kernels import without_hub_kernels
from weightpress.engines._layers import (
    DECLARED,
    ModelEmbedding,
    ModelLinear,
    TiedHead,
    is_conv1d,
    is_linear,
    read_by_parents,
    token_table,
)
from weightpress.errors import BackendError, InputError
from weightpress.formats.base import FLOATS, Spec
from weightpress.matmul.dispatch import ACTIVATIONS
from weightpress.ops import encode_as
from weightpress.planning.planner import choose_weights, measure
from weightpress.planning.request import make_request
from weightpress.planning.shared_scales import sharing

Model = TypeVar("Model", bound=torch.nn.Module)


def import_transformers() -> Any:
    """transformers, with our plugin registered."""
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        raise BackendError('this needs transformers: pip install "weightpress[transformers]"')
    importlib.import_module("weightpress.engines.transformers")
    return sys.modules["transformers"]


def load_model(
    path: Location,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
    activations: str | None = "auto",
    use_kernels: bool = False,
) -> Any:
    """A transformers model whose compressed linear layers stay packed.

    `dtype` is that of the dense tensors and the activations, by default the checkpoint's.
    `activations="auto"` follows the checkpoint. `use_kernels` lets transformers download kernels
    from the Hub for the other layers, and run them.
    """
    if dtype is not None and dtype not in FLOATS:
        raise InputError(f"dtype must be torch.bfloat16, float16 or float32, got {dtype!r}")
    if activations not in (choices := (DECLARED, None, *ACTIVATIONS)):
        known = ", ".join(map(repr, choices))
        raise InputError(f"activations must be one of {known}, got {activations!r}")
    device = resolve_device(device)
    resolve_backend(backend, device)
    transformers, source = import_transformers(), open_checkpoint(path).source
    kind = source.config.get("model_type")
    supported = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    if source.folder is None or not supported:
        raise InputError(
            f"{source.name} needs a config.json with a model_type that transformers knows, "
            f"got {kind!r}"
        )

    settings = {key: value for key, value in source.config.items() if key not in CONFIG_KEYS}
    config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    loading = {"backend": backend, "activations": activations}
    config.quantization_config = {"quant_method": native.METHOD, "loading": loading}
    with nullcontext() if use_kernels else without_hub_kernels(config, device):
        return _model_class(transformers, config).from_pretrained(
            source.folder,
            config=config,
            dtype=dtype or "auto",
            device_map={"": device},
            use_kernels=use_kernels,
            trust_remote_code=False,
        )


def _model_class(transformers: Any, config: Any) -> Any:
    """The one that the config names, if transformers has it."""
    for name in (config.architectures or [])[:1]:
        named = getattr(transformers, str(name), None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    return transformers.AutoModelForCausalLM


def pack_model(
    model: Model,
    format: str,
    *,
    activations: str | None = None,
    ignore: str | Sequence[str] = (),
    backend: Backend = "auto",
    **options: Any,
) -> Model:
    """Replace the linear layers that `compress` would pack, in place. On an error none is."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"pack_model needs a torch.nn.Module, got {type(model).__name__}")
    request = make_request(format, options, None, ignore, None)
    modules = _replaceable(model)
    tokens = token_table(model) if request.choice.format.name == "lossless" else None
    if tokens:
        modules[key_of(tokens.name, "weight")] = model.get_submodule(tokens.name)

    def matrix(name: str) -> torch.Tensor:
        dense = modules[name].get_parameter("weight").detach()
        return dense.T if is_conv1d(modules[name]) else dense

    source = Source(type(model).__name__, {}, {name: Spec.of(matrix(name)) for name in modules})
    plan = choose_weights(
        source, request, lambda weights: {w.name: measure(w, matrix(w.name)) for w in weights}
    )
    layers: dict[str, torch.nn.Module] = {}
    format_of = sharing(plan.weights, lambda weight: matrix(weight.name))
    for weight in plan.weights:
        if not weight.format:
            continue
        name, old = weight.name.removesuffix(".weight"), modules[weight.name]
        with naming(f"tensor {weight.name}"):
            packed = encode_as(format_of(weight), matrix(weight.name), backend)
            if tokens and name == tokens.name:
                layers[name] = table = ModelEmbedding(packed, old, backend)
                for head in tokens.heads:
                    layers[head] = TiedHead(table, model.get_submodule(head)._parameters["bias"])
            else:
                layers[name] = ModelLinear(
                    packed,
                    old._parameters.get("bias"),
                    activations=activations,
                    backend=backend,
                    dtype=weight.spec.dtype,
                    transposed=is_conv1d(old),
                )
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=2)
    for name, layer in layers.items():
        _hand_over(model.get_submodule(name), layer)
        model.set_submodule(name, layer.train(model.training))
    if layers and "transformers.modeling_utils" in sys.modules:
        plugin = importlib.import_module("weightpress.engines.transformers")
        if isinstance(model, plugin.PreTrainedModel):
            plugin._mark(model)
    return model


def _replaceable(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The linear layers by their weights' names, but those that must stay as they are."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    read = read_by_parents(model)
    return {
        key_of(name, "weight"): module
        for name, module in model.named_modules()
        if name and is_linear(module) and module not in read and ".lora_" not in f".{name}"
        if uses[id(module._parameters["weight"])] == 1
        if "forward" not in vars(module) or hasattr(module, "_hf_hook")
    }


def _hand_over(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Give `new` the hooks of `old`, in the same tables, so that their handles still work."""
    for name, value in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward")):
            vars(new)[name] = value
    if hasattr(old, "_hf_hook"):  # it moves the inputs of a model that is spread over devices
        importlib.import_module("accelerate.hooks").add_hook_to_module(new, old._hf_hook)
