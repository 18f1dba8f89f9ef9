"""`load_model`: a checkpoint in, a transformers model with packed layers out."""

import importlib.util
import sys
from contextlib import nullcontext
from typing import Any

import torch

from weightpress.backends import Backend, resolve_backend, resolve_device, without_autocast
from weightpress.checkpoint.dialects.manifest import dense_config
from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.io.source import Address, Location, Source, read_json
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.engines._layers import DECLARED
from weightpress.engines._weights_file import is_pickled, pin_weights
from weightpress.errors import BackendError, InputError, WeightpressError, error_context
from weightpress.matmul.dispatch import ACTIVATIONS
from weightpress.planning.architectures import construct, load_config, named_class
from weightpress.planning.hub_kernel_guard import without_hub_kernels
from weightpress.specs import FLOATS


def import_transformers() -> Any:
    """transformers, with our plugin registered."""
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
        raise BackendError('this needs transformers: pip install "weightpress[transformers]"')
    importlib.import_module("weightpress.engines.transformers")
    return sys.modules["transformers"]


@without_autocast
def load_model(
    path: Location,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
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
    transformers = import_transformers()
    checkpoint = open_checkpoint(Address(path, revision, subfolder))
    source, tensors = checkpoint.source, {}
    if source.is_gguf:  # transformers cannot open it, and is handed the dense tensors
        tensors = {
            name: source.read(name) for name, w in checkpoint.weights.items() if not w.format
        }
    with error_context(source.name):
        config = load_config(dense_config(source.config))
    # Whatever the checkpoint's dialect, this hands the load to our plugin.
    loading = {
        "backend": backend,
        "activations": activations,
        "source": pin_weights(config, source),
    }
    config.quantization_config = {"quant_method": Native.method, "loading": loading}
    model_class = named_class(config) or transformers.AutoModelForCausalLM
    generates = getattr(model_class, "can_generate", lambda: True)()
    generation_config = _generation_config(transformers, source) if generates else None
    try:
        with nullcontext() if use_kernels else without_hub_kernels(config, device):
            model = model_class.from_pretrained(
                source.folder,
                state_dict=tensors or None,
                config=config,
                generation_config=generation_config,
                use_safetensors=False if is_pickled(source) else None,
                dtype=dtype or "auto",
                device_map={"": device},
                use_kernels=use_kernels,
                trust_remote_code=False,
            )
    except (WeightpressError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:
        with error_context(source.name):  # if the config is at fault, this says so
            construct(model_class, config)
        raise
    if source.is_gguf:
        model.name_or_path = model.config.name_or_path = str(source.entry)
    return model


def _generation_config(transformers: Any, source: Source) -> Any:
    """Read here, because transformers passes over a file that is not plain UTF-8."""
    path = source.side_files.get("generation_config.json")
    settings = read_json(path) if path else dense_config(source.config)
    try:
        if path:
            return transformers.GenerationConfig.from_dict(settings)
        return transformers.GenerationConfig.from_dict(settings, _from_model_config=True)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path or source.name} has a bad generation setting: {error}") from error
