"""The `weight` of a packed module: model code may read its dtype and device, but no values."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from weightpress.errors import WeightpressError


class EmptyWeightError(WeightpressError, RuntimeError):
    """Code computes with the `weight` of a packed module."""


def _error(operation: str) -> EmptyWeightError:
    return EmptyWeightError(
        f"`{operation}` needs the values of a packed layer's `weight`, which is empty. Call the "
        "layer instead, or keep it dense with `ignore`"
    )


class EmptyWeight(torch.Tensor):
    """An empty tensor that raises where a plain one gives a made-up value, such as a norm of 0.

    What is computed from it and is also empty, such as a cast or a view, does the same.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("cat", "concat", "stack"):  # whoever fuses layers would get an empty one
            raise _error(name)
        is_self = bool(args) and isinstance(args[0], cls)
        is_template = name.startswith("new") or (name in ("to", "type_as") and not is_self)
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs or {}))
        try:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            if is_template:
                raise
            raise _error(name) from error

        def guarded(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.numel():
                raise _error(name)
            return tensor.as_subclass(cls)

        return result if is_template else tree_map_only(torch.Tensor, guarded, result)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


class HasEmptyWeight(torch.nn.Module):
    """Shows the empty `weight` as an `EmptyWeight`. State dicts keep it plain."""

    @property
    def weight(self) -> Any:
        held: Any = torch.nn.Module.__getattr__(self, "weight")
        if held is None or held.numel() or torch.compiler.is_compiling():
            return held
        shown = held.as_subclass(EmptyWeight)
        shown._is_param = isinstance(held, torch.nn.Parameter)  # so that `get_parameter` takes it
        return shown

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name == "weight" and isinstance(value, EmptyWeight)):  # as `tie_weights` would
            super().__setattr__(name, value)
