"""Import this module, and `from_pretrained` loads checkpoints marked `quant_method: "weightpress"`.

Their weights stay packed, `save_pretrained` writes a packed model as `compress` would, and
`num_parameters` counts its weights. Nothing else here is public.
"""

import functools
import inspect
import warnings
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from weightpress.checkpoint.dialects.native import Native
from weightpress.checkpoint.io.container import DEFAULT_SHARD_SIZE
from weightpress.checkpoint.io.source import Address
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.engines._counting import counting_packed
from weightpress.engines._layers import DECLARED, is_packed
from weightpress.engines.transformers import _takeover
from weightpress.engines.transformers._loading import ModelLoader
from weightpress.engines.transformers._saving import save
from weightpress.errors import BackendError, InputError

__all__: list[str] = []

# The last step of loading at which transformers' account of missing tensors can be had.
_HOOK = "_adjust_missing_and_unexpected_keys"


@register_quantization_config(Native.method)
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    """Carries the JSON. The checkpoint's reader checks it."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update({"quant_method": Native.method, **fields})


@register_quantizer(Native.method)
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
        options, checkpoint_files = (
            getattr(self.quantization_config, "loading", {}),
            checkpoint_files or [],
        )
        if not (checkpoint_files or "source" in options):
            raise InputError("a packed model must be loaded from its files, not from a state dict")
        source = options.get("source") or {"src": Path(checkpoint_files[0]).parent}
        if "source" not in options and len(checkpoint_files) == 1:  # it may be a variant
            source["entry"] = Path(checkpoint_files[0]).name
        checkpoint = open_checkpoint(Address(**source))
        ours = {path.name for path in checkpoint.source.paths.values()}
        if other := {Path(file).name for file in checkpoint_files} - ours:
            raise InputError(f"transformers chose {min(other)}, but weightpress reads {min(ours)}")
        for caveat in checkpoint.caveats(options.get("activations", DECLARED) == DECLARED):
            warnings.warn(caveat, stacklevel=2)
        loading = ModelLoader(
            model, checkpoint, options.get("activations", DECLARED), options.get("backend", "auto")
        )

        def finish(info: Any) -> None:
            delattr(model, _HOOK)
            if not loading.conversions_were_changed:
                raise BackendError("transformers skipped a step that packed weights need")
            info.unexpected_keys = {*info.unexpected_keys, *loading.unused()}
            getattr(model, _HOOK)(info)  # drops those that the model's class expects
            loading.finish(info)

        setattr(model, _HOOK, finish)
        self._stored_config, self._loading = checkpoint.config, loading

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> Any:
        loading = self.__dict__.pop("_loading", None)  # PEFT asks again, for its own tensors
        return loading.change_conversions(weight_conversions) if loading else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        if _HOOK in vars(model):
            raise BackendError("transformers finished without a step that packed weights need")
        mark_packed(model, self._stored_config)


def mark_packed(model: Any, stored: dict[str, Any] | None = None) -> bool:
    """Tell transformers whether the model has packed layers now, and return that.

    `stored` is the `quantization_config` of the files that the model was loaded from or saved to.
    The model's config keeps it, so that saving the config alone does not spoil those files.
    """
    earlier = getattr(model.config, "quantization_config", None)
    stored = stored or (earlier.__dict__ if isinstance(earlier, _Config) else {})
    quantizer = _Quantizer(_Config(**stored))
    if packed := is_packed(model):
        model.config.quantization_config = quantizer.quantization_config
        model.hf_quantizer, model.is_quantized = quantizer, True
        model.quantization_method = Native.method
    elif isinstance(earlier, _Config):
        quantizer.remove_quantization_config(model)
    return packed


_stock_save = PreTrainedModel.save_pretrained


@functools.wraps(_stock_save)
def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    # A model and its parts share one config, so only the model that is saved can be asked.
    if not mark_packed(model) or getattr(model, "_hf_peft_config_loaded", False):
        return _stock_save(model, *args, **kwargs)  # of the latter, it saves only the adapter
    given = inspect.signature(_stock_save).bind(model, *args, **kwargs).arguments
    if given.get("variant") or given.get("distributed_checkpoint"):
        raise InputError("a packed model cannot be saved as a variant or a distributed checkpoint")
    if getattr(model, "should_save_on_this_rank", bool)(given.get("is_main_process", True)):
        folder, size = given["save_directory"], given.get("max_shard_size", DEFAULT_SHARD_SIZE)
        rename = given.get("save_original_format", True)
        mark_packed(model, save(model, folder, size, rename))
        if given.get("push_to_hub"):
            options = {"repo_id": Path(folder).name, **given.get("kwargs", {})}
            model.push_to_hub(token=given.get("token"), max_shard_size=size, **options)
    return None


PreTrainedModel.save_pretrained = _save_pretrained
PreTrainedModel.num_parameters = counting_packed(PreTrainedModel.num_parameters)
_takeover.install()
