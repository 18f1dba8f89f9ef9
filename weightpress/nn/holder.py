"""The base of modules that keep a prepared weight: its moves, state dicts and pickles."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from weightpress.backends import Backend, require_backend
from weightpress.errors import InputError
from weightpress.formats.registry import make_format
from weightpress.matmul.dispatch import check_activations
from weightpress.packed import Packed, wrap
from weightpress.placeholder import prepare_or_reserve
from weightpress.prepared import Prepared, prepare
from weightpress.specs import Spec


def _describe(packed: Packed) -> torch.Tensor:
    """The format, options and shape as the bytes of JSON: safetensors keeps only tensors."""
    options = packed._format.plain_options
    text = json.dumps({"format": packed.format, "options": options, "shape": packed.shape})
    device = "cpu" if packed.device.type == "meta" else packed.device
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device=device)


def _wrap_described(description: Any, tensors: dict[str, torch.Tensor], spec: Spec) -> Packed:
    """Validate a state dict's tensors in the format that `_describe` recorded."""
    try:
        stored = json.loads(bytes(description.tolist()))
        name, options, shape = stored["format"], dict(stored["options"]), list(stored["shape"])
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise InputError(
            "packed_format must be the uint8 bytes of JSON with a format, options and a shape"
        ) from None
    if shape != list(spec.shape):
        raise InputError(f"the layer's weight is {list(spec.shape)}, but the state dict's {shape}")
    return wrap(make_format(name, options), tensors, spec)


def _wrap(like: Prepared, tensors: dict[str, torch.Tensor], spec: Spec) -> Packed:
    """Validate tensors that name no format in that of `like`, which may be on the meta device."""
    formats = [like._format]
    if like._edited and like._layout.scale_type and like.device.type != "meta":
        # After a cut or a join, `to_packed` may have chosen one of the fallback formats.
        formats = list(like.to_packed()._format.fallback_formats())
    for format in formats:
        with contextlib.suppress(InputError):
            return wrap(format, tensors, spec)
    return wrap(formats[0], tensors, spec)


class Holder(torch.nn.Module):
    """Keeps a compute layout in non-persistent buffers, so that the layout moves with the module.

    A state dict has the storage format instead, with `_prefix` before each tensor's name, and
    names that format under `_format_key`. Pickles name this class and its instance attributes, so
    those cannot be renamed.
    """

    _prefix: ClassVar[str] = ""
    _format_key: ClassVar[str] = ""  # none, for a module that takes one format without options
    activations: str | None = None

    def __init__(self, packed: Packed | Prepared, backend: Backend) -> None:
        torch.nn.Module.__init__(self)
        require_backend(backend)
        self.backend = backend
        self._names: list[str] = []
        prepared = packed if isinstance(packed, Prepared) else prepare_or_reserve(packed, backend)
        self._set_weight(prepared)
        self._shared = isinstance(packed, Prepared)  # whether its memory may be the caller's

    def _set_weight(self, prepared: Prepared) -> None:
        for name in self._names:
            delattr(self, name)
        prepared = prepared._placed(self.backend)
        self._prepared, self._key = prepared, prepared._key
        self._names = [f"_{name}" for name in prepared._parts]
        for name, tensor in zip(self._names, prepared._tensors, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    @property
    def prepared(self) -> Prepared:
        """The weight, in the module's current buffers."""
        return self._prepared._with_tensors({name[1:]: getattr(self, name) for name in self._names})

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        before = {name: getattr(self, name) for name in self._names}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, tensor in before.items():
            if getattr(self, name).dtype != tensor.dtype:  # `Module.type` casts integers too
                setattr(self, name, tensor.to(getattr(self, name).device))
        self._set_weight(self.prepared)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        packed = self.prepared.to_packed()
        for name, tensor in packed.tensors.items():
            destination[prefix + self._prefix + name] = tensor
        if self._format_key:
            destination[prefix + self._format_key] = _describe(packed)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _strict, missing, _unexpected, errors = rest
        ours = prefix + self._prefix
        given = {key.removeprefix(ours): state[key] for key in state if key.startswith(ours)}
        others = {key: value for key, value in state.items() if not key.startswith(ours)}
        description = others.pop(prefix + self._format_key, None) if self._format_key else None
        current = self.prepared
        spec = Spec(tuple(current.shape), current.dtype)
        if given:
            try:
                if description is None:
                    packed = _wrap(current, given, spec)
                else:
                    packed = _wrap_described(description, given, spec)
                if not metadata.get("assign_to_params_buffers"):
                    if current.device.type == "meta":
                        raise InputError("the layer is on the meta device; pass assign=True")
                    packed = packed.to(current.device)
                loaded = prepare(packed, backend=self.backend)
                check_activations(loaded._layout, self.activations)
                self._replace(current, loaded)
            except InputError as error:
                errors.append(f"{ours}*: {error}")
        else:
            missing += [ours + name for name in current._format.specs(spec)]
        super()._load_from_state_dict(others, prefix, *rest)

    def _replace(self, old: Prepared, new: Prepared) -> None:
        """Take a new weight, in place if possible: a captured graph reads the old addresses."""

        def footprint(prepared: Prepared) -> object:
            sizes = [tensor.shape for tensor in prepared._tensors]
            return prepared._layout._replace(fast_scales=False), prepared.device, sizes

        # A graph that captured the kernel for `fast_scales` would misread other scales.
        readable = new._layout.fast_scales >= old._layout.fast_scales
        if readable and old._key and not self._shared and footprint(old) == footprint(new):
            with torch.inference_mode(old._tensors[0].is_inference()):
                for target, source in zip(old._tensors, new._tensors, strict=True):
                    target.copy_(source)
            new = new._with_tensors(old._parts)
        self._set_weight(new)
        self._shared = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the layout's buffers: the `Prepared` pickles as its storage format."""
        buffers = {name: t for name, t in self._buffers.items() if name not in self._names}
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_prepared": self.prepared, "_buffers": buffers, "_names": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._set_weight(self._prepared)
