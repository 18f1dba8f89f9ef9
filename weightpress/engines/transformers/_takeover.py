"""After `keep_packed`, hands other quantizers' checkpoints to our quantizer.

transformers lets nobody register a `quant_method` twice, so the config is changed just before it
chooses the quantizer.
"""

import functools
import posixpath
from contextlib import nullcontext
from typing import Any

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.utils import cached_file

from weightpress.checkpoint.dialects.config_files import CONFIG_KEYS, MODELOPT_FILE
from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.dialects.registry import DIALECTS, declared_method
from weightpress.checkpoint.io.filenames import QUANTIZER_CONFIGS
from weightpress.checkpoint.io.source import Address
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.engines._plugins import LoadOptions, takeover
from weightpress.engines.load_model import load_in_transformers, take_access
from weightpress.engines.transformers._loading import resizes_heads
from weightpress.planning.hub_kernel_guard import refusing_downloads

_BESIDE = object()  # as `quantization_config`: the settings are in a file beside config.json
_LOCATION = ("cache_dir", "local_files_only", "token", "revision", "subfolder")


def install() -> None:
    stock_load = PreTrainedModel.from_pretrained.__func__
    stock_choice = modeling_utils.get_hf_quantizer

    @functools.wraps(stock_load)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kw: Any) -> Any:
        token = resizes_heads.set(bool(kw.get("ignore_mismatched_sizes")))
        try:
            return load(cls, pretrained_model_name_or_path, args, kw)
        finally:
            resizes_heads.reset(token)

    def load(cls: Any, path: Any, args: tuple[Any, ...], kw: dict[str, Any]) -> Any:
        if (
            (loading := takeover()) is None
            or path is None
            or kw.get("quantization_config") is not None
        ):
            return stock_load(cls, path, *args, **kw)
        if kw.get("gguf_file"):
            return _load_gguf(cls, path, loading, kw)
        if _has_settings_file(path, kw):
            kw["quantization_config"] = _BESIDE
        if loading.use_kernels is not None:
            kw["use_kernels"] = loading.use_kernels
        with refusing_downloads() if loading.use_kernels is False else nullcontext():
            return stock_load(cls, path, *args, **kw)

    @functools.wraps(stock_choice)
    def get_hf_quantizer(config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
        loading = takeover()
        if loading and (asked is None or asked is _BESIDE) and not kwargs.get("gguf_file"):
            _hand_over(config, loading, asked is _BESIDE)
        return stock_choice(config, None if asked is _BESIDE else asked, *args, **kwargs)

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)
    modeling_utils.get_hf_quantizer = get_hf_quantizer


def _has_settings_file(path: Any, options: dict[str, Any]) -> bool:
    """Whether a quantizer has left a file of settings. On the Hub, this also downloads it."""
    where = _location(options)
    faults = ("missing_entries", "connection_errors", "gated_repo")  # the stock loader names these
    where |= {f"_raise_exceptions_for_{fault}": False for fault in faults}
    try:
        found = [cached_file(path, name, **where) for name in (*QUANTIZER_CONFIGS, MODELOPT_FILE)]
    except (OSError, ValueError):
        return False
    return any(found)


def _hand_over(config: Any, loading: LoadOptions, has_settings_file: bool) -> None:
    settings = config.to_dict()
    if "loading" in (settings.get("quantization_config") or ()):  # `load_model` has done it
        return
    method = declared_method(settings)
    if method in DIALECTS or (method is None and has_settings_file):
        _remove_settings(config)
        config.quantization_config = {
            "quant_method": Native.method,
            "loading": loading.for_layers(),
        }


def _remove_settings(config: Any) -> None:
    for key in CONFIG_KEYS:
        vars(config).pop(key, None)
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _remove_settings(part)


def _load_gguf(model_class: Any, path: Any, loading: LoadOptions, options: dict[str, Any]) -> Any:
    """The config is made from the file's header again, since transformers' own leaves much out."""
    if isinstance(config := options.get("config"), PreTrainedConfig):
        options = _settings_in(config, path, options) | options
    file = posixpath.join(str(path), options.pop("subfolder", "") or "", options.pop("gguf_file"))
    revision, access = options.pop("revision", None), take_access(options)
    at = Address(file, None if posixpath.exists(file) else revision, access=access)
    dropped = ("config", "adapter_kwargs", "name_or_path", "quantization_config")
    options = {k: v for k, v in options.items() if k not in dropped and not k.startswith("_")}
    return load_in_transformers(open_checkpoint(at), model_class, loading, options)


def _settings_in(config: Any, path: Any, options: dict[str, Any]) -> dict[str, Any]:
    """What the caller has changed in a GGUF file's config. The auto classes put keywords there."""
    plain = AutoConfig.from_pretrained(path, gguf_file=options["gguf_file"], **_location(options))
    usual, chosen = plain.to_dict(), config._attn_implementation
    changed = {k: getattr(config, k) for k, v in config.to_dict().items() if v != usual.get(k)}
    return changed | ({"attn_implementation": chosen} if chosen else {})


def _location(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _LOCATION if options.get(name) is not None}
