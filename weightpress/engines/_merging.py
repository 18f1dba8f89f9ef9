"""Merges adapters into packed layers: decode, let PEFT merge, encode again, and report the loss."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal

from weightpress.backends import Backend, resolve_backend, without_autocast
from weightpress.bits import same_bits
from weightpress.calibration.solver.layer import Target, scheme_of, solve
from weightpress.errors import InputError, error_context
from weightpress.formats.base import Format
from weightpress.nn.empty_weight import HasEmptyWeight
from weightpress.nn.linear import Linear
from weightpress.ops import decode, encode_as
from weightpress.packed import Packed
from weightpress.planning.error_guard import require_usual_error
from weightpress.prepared import prepare

_UNMERGED = "_weightpress_unmerged"  # the attribute in which PEFT's layer keeps the old weight
_ENOUGH = 0.95  # the share of an adapter's change that plain rounding must keep
_EMPHASIS = 16  # the energy of inputs in the adapter's directions, over that in all others
_INSTEAD = "keep the adapter unmerged, or merge it into the dense model and compress that"


class _Loss(NamedTuple):
    """Of one layer. The first four are sums over its weights."""

    merged: float  # squares of the exactly merged weight
    error: float  # squares of what encoding changed in it
    update: float  # squares of what the adapter changed
    kept: float  # products of that change and the one that was stored
    growth: int  # in bytes


_losses = ContextVar[list[_Loss] | None]("losses", default=None)


def is_packed_linear(module: object) -> bool:
    return isinstance(module, Linear) and isinstance(module, HasEmptyWeight)


@without_autocast
def decoded_weight(layer: Any) -> torch.Tensor:
    """[N, K], in the dtype that the layer computes in. While one is lent, it is that tensor."""
    if layer.weight.numel():
        lent: torch.Tensor = layer.weight
        return lent
    packed, (N, K) = layer.prepared.to_packed(), layer.prepared.shape
    if packed.device.type == "meta":
        return torch.empty(N, K, dtype=layer.weight.dtype, device="meta")
    return decode(packed, dtype=layer.weight.dtype, backend=layer.backend)


@contextmanager
def lending_weight(layer: Any) -> Iterator[torch.Tensor]:
    """Within this, `layer.weight` holds the decoded weight. Yields a copy that stays as it is."""
    before, empty = decoded_weight(layer), layer._buffers["weight"]
    layer._buffers["weight"] = torch.nn.Parameter(before.clone(), requires_grad=False)
    try:
        yield before
    finally:
        layer._parameters.pop("weight", None)  # where it is if it was assigned to
        layer._buffers["weight"] = empty


def require_mergeable(layer: Any, name: str = "a layer") -> None:
    if (format := layer._prepared.format).startswith("sparse24"):
        raise InputError(
            f"cannot merge an adapter into {name}: the result is not 2:4 sparse, so {format} "
            f"would drop half of the adapter; {_INSTEAD}"
        )


def merging(stock: Callable[..., None]) -> Callable[..., None]:
    """Wraps `merge` of a layer of PEFT. If it fails, the layer is as it was."""

    @functools.wraps(stock)
    def merge(tuner: Any, *args: Any, **kwargs: Any) -> None:
        layer = tuner.get_base_layer()
        if not is_packed_linear(layer) or layer.weight.numel():
            return stock(tuner, *args, **kwargs)
        require_mergeable(layer)
        adapters = [*tuner.merged_adapters]
        bias = None if layer.bias is None else layer.bias.detach().clone()
        try:
            with lending_weight(layer) as before:
                stock(tuner, *args, **kwargs)
                after = layer.weight.detach()
            if not same_bits(after, before):
                old = _encode_again(layer, before, after)
                vars(tuner).setdefault(_UNMERGED, old.to("cpu"))
        except BaseException:
            tuner.merged_adapters[:] = adapters
            if bias is not None:
                layer.bias.data = bias
            raise
        return None

    return as_one_merge(merge)


def unmerging(stock: Callable[..., None]) -> Callable[..., None]:
    """Wraps `unmerge`, which gets back the very codes that the layer had."""

    @functools.wraps(stock)
    def unmerge(tuner: Any, *args: Any, **kwargs: Any) -> None:
        layer = tuner.get_base_layer()
        if not is_packed_linear(layer) or layer.weight.numel():
            return stock(tuner, *args, **kwargs)
        with lending_weight(layer):  # for the bias, and for PEFT's own records
            stock(tuner, *args, **kwargs)
        if (old := vars(tuner).pop(_UNMERGED, None)) is not None:
            _store(layer, old.to(layer.prepared.device))
        return None

    return unmerge


def _store(layer: Any, packed: Packed) -> None:
    layer._replace(layer.prepared, prepare(packed, backend=layer.backend))


@without_autocast
def _encode_again(layer: Any, before: torch.Tensor, after: torch.Tensor) -> Packed:
    """Store `after` in the layer's format, and return the weight that the layer had."""
    old: Packed = layer.prepared.to_packed()
    format: Any = old._format
    if "weight_global_scale" in old.tensors:  # engines need the one that fused layers share
        format = replace(format, global_scale=old.tensors["weight_global_scale"].item())
    source, before = after.to(old.dtype), before.float()
    update = after.float() - before

    def measure(new: Packed) -> _Loss:
        stored = decode(new, backend=layer.backend)
        require_usual_error(new._format, stored, source)
        change, merged = stored.float() - before, after.float()
        pairs = (merged, merged), (change - update,) * 2, (update, update), (update, change)
        squares, error, size, kept = (float((a * b).sum()) for a, b in pairs)
        return _Loss(squares, error, size, kept, new.nbytes - old.nbytes)

    with error_context("cannot merge the adapter"):
        loss = measure(new := encode_as(format, source, layer.backend))
        if loss.kept < _ENOUGH * loss.update and scheme_of(format):
            loss = measure(new := _encode_keeping(update, format, source, layer.backend))
    _store(layer, new)
    if (losses := _losses.get()) is not None:
        losses.append(loss)
    return old


def _encode_keeping(
    update: torch.Tensor, format: Format, weight: torch.Tensor, backend: Backend
) -> Packed:
    """Rounding puts a weight that moved by less than half a step back on its old code.

    So calibrate, as if most inputs lay in the few directions on which the adapter acts.
    """
    update = update / update.abs().max()
    hessian = update.T @ update
    hessian *= _EMPHASIS * len(hessian) / hessian.trace()
    hessian.diagonal().add_(1)
    target, backend = (
        Target(format, weight.float(), weight.dtype),
        resolve_backend(backend, weight.device),
    )
    return solve([target], hessian[None] / hessian.max(), None, None, backend)[0].packed


def as_one_merge(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that merges, so that one warning tells the loss of all its layers."""

    @functools.wraps(stock)
    def merge_all(*args: Any, **kwargs: Any) -> Any:
        if _losses.get() is not None:
            return stock(*args, **kwargs)
        token = _losses.set(losses := list[_Loss]())
        try:
            result = stock(*args, **kwargs)
        finally:
            _losses.reset(token)
        if remark := _describe(losses):
            warnings.warn(remark, stacklevel=2)
        return result

    return merge_all


def _describe(losses: list[_Loss]) -> str | None:
    if not losses:
        return None
    total = _Loss(*map(sum, zip(*losses, strict=True)))
    text = f"The adapter was merged into {len(losses)} packed layers by encoding them again."
    if total.error and total.update and total.merged:
        error, update = ((part / total.merged) ** 0.5 for part in (total.error, total.update))
        text += (
            f" That lost accuracy: the weights have a new error of {error:.2%}, and hold "
            f"{total.kept / total.update:.0%} of the adapter's change, whose size is {update:.2%}. "
            f"To lose less, {_INSTEAD}."
        )
    else:
        text += " Nothing was lost."
    return text + f" They grew by {decimal(total.growth)}." * (total.growth > 0)
