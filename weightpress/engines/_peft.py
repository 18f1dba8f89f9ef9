"""Teaches PEFT to read, merge into and count packed layers. It has no plugins, so we wrap it.

We never import PEFT. torch tells us when it first wraps a module, and by then it is loaded.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from weightpress.bits import same_bits
from weightpress.engines._counting import packed_numel
from weightpress.engines._merging import (
    as_one_merge,
    decoded_weight,
    is_packed_linear,
    lending_weight,
    merging,
    require_mergeable,
    unmerging,
)
from weightpress.errors import InputError
from weightpress.formats.registry import make_format
from weightpress.ops import decode
from weightpress.packed import wrap
from weightpress.specs import Spec

_WRAPPED, _READS = "_weightpress_wrapped", "_weightpress_reads_weight"
_PLAIN_INITIALISERS = (True, False, "gaussian")  # of LoRA, which read no weight
_REWRITING = ("pissa", "olora", "loftq", "corda", "lora_ga")  # known to change the base weight


@functools.cache
def watch() -> None:
    """Call this when a packed layer comes into being."""
    hook: Any = _on_new_child  # it may return a replacement, which torch's annotation omits
    torch.nn.modules.module.register_module_module_registration_hook(hook)
    if sys.modules.get("peft"):  # a model that is being unpickled has its adapters already
        _adapt_peft()


def _on_new_child(parent: Any, name: str, child: Any) -> torch.nn.Module | None:
    if name not in ("base_layer", "original_module") or not sys.modules.get("peft"):
        return None
    _adapt_peft()
    if isinstance(parent, sys.modules["peft.utils.other"].ModulesToSaveWrapper):
        return _trainable(child)
    if name == "base_layer" and is_packed_linear(child):
        for module in parent.modules():  # it may have taken the place of a Conv1D, which is [K, N]
            if vars(module).get("fan_in_fan_out"):
                module.fan_in_fan_out = False
    return None


class DecodedLinear(torch.nn.Linear):
    """Takes the place of a packed layer that `modules_to_save` asks to train. Pickles name it."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = torch.nn.Parameter(decoded_weight(layer), False), layer.bias
        ready = layer._prepared
        self._format, self._options = ready.format, ready._format.plain_options
        self._encoded_dtype, self.training = ready.dtype, layer.training

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A stored state dict may hold the layer packed, and an adapter just its empty `weight`."""
        if (key := f"{prefix}weight") in state and not state[key].numel():
            ours, weight = f"{prefix}packed", self.weight.detach()
            parts = {
                k.removeprefix(f"{ours}."): state[k] for k in state if k.startswith(f"{ours}.")
            }
            if parts:
                spec = Spec(tuple(weight.shape), self._encoded_dtype)
                packed = wrap(make_format(self._format, self._options), parts, spec)
                weight = decode(packed, dtype=weight.dtype)
            state = {k: t for k, t in state.items() if not k.startswith(ours)} | {key: weight}
        super()._load_from_state_dict(state, prefix, *rest)


def _trainable(module: Any) -> torch.nn.Module:
    """The module, with each of its packed linear layers decoded."""
    if is_packed_linear(module):
        return DecodedLinear(module)
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _trainable(child)
    result: torch.nn.Module = module
    return result


@functools.cache
def _adapt_peft() -> None:
    peft, tuners = sys.modules["peft"], sys.modules["peft.tuners.tuners_utils"]
    for layer in _family(tuners.BaseTunerLayer):
        _wrap(layer, "merge", merging)
        _wrap(layer, "unmerge", unmerging)
        _wrap(layer, "update_layer", _initialising)
        if ".tuners.lora." not in layer.__module__:
            _wrap(layer, "forward", _reading)
    for tuner in _family(tuners.BaseTuner):
        _wrap(tuner, "merge_and_unload", _merging_model)
        _wrap(tuner, "merge_adapter", _merging_model)
    for model in (peft.PeftModel, peft.PeftMixedModel):
        _wrap(model, "get_nb_trainable_parameters", _counting)
    for name, module in [*sys.modules.items()]:  # DoRA reads the weight by this, in each call
        if name.startswith("peft."):
            _wrap(module, "dequantize_module_weight", _decoding)


def _family(base: Any) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _family(subclass)


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    stock = vars(owner).get(name)
    if inspect.isfunction(stock) and not hasattr(stock, _WRAPPED):
        setattr(wrapped := wrapper(stock), _WRAPPED, True)
        setattr(owner, name, wrapped)


def _decoding(stock: Callable[[Any], torch.Tensor]) -> Callable[[Any], torch.Tensor]:
    @functools.wraps(stock)
    def dequantize_module_weight(module: Any) -> torch.Tensor:
        return decoded_weight(module) if is_packed_linear(module) else stock(module)

    return dequantize_module_weight


def _counting(stock: Callable[[Any], tuple[int, int]]) -> Callable[[Any], tuple[int, int]]:
    @functools.wraps(stock)
    def get_nb_trainable_parameters(model: Any) -> tuple[int, int]:
        trainable, total = stock(model)
        return trainable, total + packed_numel(model)

    return get_nb_trainable_parameters


def _merging_model(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def merge(model: Any, *args: Any, **kwargs: Any) -> Any:
        for name, module in model.named_modules():  # before any layer changes
            if name.endswith(".base_layer") and is_packed_linear(module):
                require_mergeable(module, name.removesuffix(".base_layer"))
        return stock(model, *args, **kwargs)

    return as_one_merge(merge)


def _initialising(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method that adds an adapter to a layer. It may read the weight, not change it."""

    @functools.wraps(stock)
    def update_layer(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        layer = tuner.get_base_layer()
        if not is_packed_linear(layer) or layer.weight.numel():
            return stock(tuner, *args, **kwargs)
        config = next((a for a in (*args, *kwargs.values()) if hasattr(a, "peft_type")), None)
        method = getattr(config, "init_lora_weights", None)
        if method in _PLAIN_INITIALISERS:
            return stock(tuner, *args, **kwargs)
        if str(method).lower().startswith(_REWRITING):
            raise _rewrites_weight(f"init_lora_weights={method!r}")
        with lending_weight(layer) as before:
            result = stock(tuner, *args, **kwargs)
            if not (before.is_meta or same_bits(layer.weight.detach(), before)):
                raise _rewrites_weight(
                    f"init_lora_weights={method!r}" if method else type(config).__name__
                )
        return result

    return update_layer


def _reading(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `forward`. Some methods, such as LoHa, read the weight there; the first call tells."""

    @functools.wraps(stock)
    def forward(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        layer = tuner.get_base_layer()
        if not is_packed_linear(layer) or layer.weight.numel():
            return stock(tuner, *args, **kwargs)
        if _READS not in vars(tuner):
            with suppress(RuntimeError, IndexError, ValueError):  # any other cause raises again
                return stock(tuner, *args, **kwargs)
        with lending_weight(layer):
            result = stock(tuner, *args, **kwargs)
        vars(tuner)[_READS] = True
        return result

    return forward


def _rewrites_weight(what: str) -> InputError:
    return InputError(
        f"{what} changes the base weight, which a packed layer cannot hold exactly; choose another "
        "initialiser, or apply this one to the dense model and then call pack_model"
    )
