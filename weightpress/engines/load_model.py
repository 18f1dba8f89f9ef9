"""`load_model`: a checkpoint in, a model or a pipeline with packed layers out."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

import torch

from weightpress.backends import Backend, resolve_backend, resolve_device, without_autocast
from weightpress.checkpoint.dialects.manifest import dense_config
from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.io.hub import Access
from weightpress.checkpoint.io.source import Address, Location, Source, read_json
from weightpress.checkpoint.reader import Checkpoint, open_checkpoint
from weightpress.engines._plugins import LoadOptions, import_plugin, import_transformers
from weightpress.engines._weights_file import is_pickled, pin_weights
from weightpress.errors import InputError, WeightpressError, error_context
from weightpress.planning.architectures import construct, load_config, named_class
from weightpress.planning.components import is_diffusers_config
from weightpress.planning.hub_kernel_guard import without_hub_kernels
from weightpress.specs import FLOATS

_BY_PATH = "name the file of weights as the path"
# Options of `from_pretrained` that would go against what the checkpoint says.
_REFUSED = {
    "gguf_file": _BY_PATH,
    "use_safetensors": _BY_PATH,
    "state_dict": "call load_state_dict on the result",
    "config": "pass the settings that should differ as keywords",
    "quantization_config": "the checkpoint has its own; to pack a dense model, use pack_model",
}


@without_autocast
def load_model(
    path: Location,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    backend: Backend = "auto",
    activations: str | None = "auto",
    use_kernels: bool = False,
    **options: Any,
) -> Any:
    """A model of transformers or diffusers, or a pipeline, whose compressed layers stay packed.

    `dtype` is that of the dense tensors and the activations, by default the checkpoint's.
    `activations="auto"` follows the checkpoint. `use_kernels` lets transformers download kernels
    from the Hub for the other layers, and run them. Other `options` go to `from_pretrained`.
    """
    loading = LoadOptions(backend, activations, use_kernels)
    unset = {name: options.pop(name) for name in [*options] if options[name] is None}
    dtype = _parse_dtype(options.pop("torch_dtype", None) if dtype is None else dtype)
    variant = options.pop("variant", None)
    if refused := [name for name in _REFUSED if options.get(name, True) is not True]:
        raise InputError(f"load_model does not take {refused[0]}: {_REFUSED[refused[0]]}")
    if "device_map" not in options:
        options["device_map"] = {"": (device := resolve_device(device))}
        resolve_backend(backend, device)
    elif device is not None:
        raise InputError("give device or device_map, not both")
    access = take_access(options)
    checkpoint = open_checkpoint(Address(path, revision, subfolder, access=access, pipeline=True))
    source = checkpoint.source
    if source.components:  # None leaves a component out
        options |= {name: None for name in unset if name in source.config}
        options |= {"variant": variant} if variant else {}
    elif variant:
        raise InputError(f"load_model takes a variant only for a pipeline: {_BY_PATH}")
    if source.components or is_diffusers_config(source.config):
        return import_plugin("diffusers")._load(checkpoint, dtype, loading, options)
    return load_in_transformers(checkpoint, None, loading, options | {"dtype": dtype or "auto"})


def take_access(options: dict[str, Any]) -> Access:
    """Take from the options of `from_pretrained` those that say how the Hub is reached."""
    given = {field.name: options.pop(field.name, None) for field in fields(Access)}
    return Access(**{name: value for name, value in given.items() if value is not None})


def _parse_dtype(dtype: Any) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    if (found := vars(torch).get(dtype) if isinstance(dtype, str) else dtype) not in FLOATS:
        raise InputError(f"dtype must be torch.bfloat16, float16 or float32, got {dtype!r}")
    assert isinstance(found, torch.dtype)
    return found


def load_in_transformers(
    checkpoint: Checkpoint, model_class: Any, loading: LoadOptions, options: Mapping[str, Any]
) -> Any:
    """`model_class` is by default the one that the config names."""
    transformers, source, tensors = import_transformers(), checkpoint.source, {}
    if source.is_gguf:  # transformers cannot open it, and is handed the dense tensors
        tensors = {
            name: source.read(name) for name, w in checkpoint.weights.items() if not w.format
        }
    options = {"trust_remote_code": False, **options}
    with error_context(source.name):
        config, named = _config_and_class(transformers, source, options["trust_remote_code"])
    for name in [name for name in options if name != "dtype" and hasattr(config, name)]:
        setattr(config, name, options.pop(name))  # as `from_pretrained` does to its own config
    # Whatever the checkpoint's dialect, this hands the load to our plugin.
    ours = {**loading.for_layers(), "source": pin_weights(config, source)}
    config.quantization_config = {"quant_method": Native.method, "loading": ours}
    model_class = model_class or named
    if getattr(model_class, "can_generate", lambda: True)() and "generation_config" not in options:
        options["generation_config"] = _generation_config(transformers, source)
    options |= {"state_dict": tensors or None, "use_kernels": loading.use_kernels}
    options |= {"use_safetensors": False if is_pickled(source) else None}
    device = _main_device(options.get("device_map"))
    try:
        with nullcontext() if loading.use_kernels else without_hub_kernels(config, device):
            result = model_class.from_pretrained(source.folder, config=config, **options)
    except (WeightpressError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, TypeError) and (odd := [n for n in options if f"'{n}'" in str(error)]):
            raise InputError(f"neither load_model nor transformers takes {odd[0]}") from error
        if not options["trust_remote_code"]:
            with error_context(source.name):  # if the config is at fault, this says so
                construct(model_class, config)
        raise
    if source.is_gguf:
        model = result[0] if isinstance(result, tuple) else result
        model.name_or_path = model.config.name_or_path = str(source.entry)
    return result


def _config_and_class(transformers: Any, source: Source, trusted: bool) -> tuple[Any, Any]:
    settings = dense_config(source.config)
    own_code = settings.get("auto_map") if trusted else None
    if not isinstance(own_code, dict) or "AutoConfig" not in own_code:
        config = load_config(settings)
        return config, named_class(config) or transformers.AutoModelForCausalLM
    remote = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=True)
    config = type(remote).from_dict(settings | {"_name_or_path": str(source.folder)})
    autos = [auto for auto in own_code if auto.startswith("AutoModel")] or ["AutoModel"]
    named = (
        a for a in autos if str(own_code.get(a)).split(".")[-1] in (config.architectures or ())
    )
    return config, getattr(transformers, next(named, autos[0]))


def _main_device(device_map: Any) -> torch.device:
    """Where a model with this `device_map` computes."""
    is_whole = isinstance(device_map, dict) and isinstance(device_map.get(""), torch.device)
    return device_map[""] if is_whole else resolve_device(None)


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
