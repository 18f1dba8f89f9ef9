"""`Linear`: a layer that computes from a packed weight."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import torch

from weightpress.backends import Backend, require_backend
from weightpress.errors import InputError
from weightpress.formats.base import FLOATS, Spec
from weightpress.matmul.dispatch import check_activations
from weightpress.matmul.operator import call
from weightpress.packed import Packed, require_tensor, wrap
from weightpress.prepared import Prepared, prepare

_PREFIX = "packed."


def _wrap(like: Prepared, tensors: dict[str, torch.Tensor], spec: Spec) -> Packed:
    """Stored tensors for a weight like this one, which may hold no data yet."""
    formats = [like._format]
    if like._edited and like._layout.scale and like.device.type != "meta":
        # After a cut or a join, `to_packed` may have chosen a kindred format.
        formats = list(like.to_packed()._format.kin())
    for format in formats:
        with contextlib.suppress(InputError):
            return wrap(format, tensors, spec)
    return wrap(formats[0], tensors, spec)


class Linear(torch.nn.Module):
    """Like `torch.nn.Linear`, with a frozen weight that stays packed.

    The compute layout lives in buffers that no state dict shows. A state dict holds the storage
    format instead, as `packed.<name>`.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        packed: Packed | Prepared,
        bias: torch.Tensor | None = None,
        *,
        activations: str | None = None,
        backend: Backend = "auto",
    ) -> None:
        torch.nn.Module.__init__(self)
        require_backend(backend)
        self.activations, self.backend = activations, backend
        self._names: list[str] = []
        self._hold(packed if isinstance(packed, Prepared) else prepare(packed, backend=backend))
        self._shared = isinstance(packed, Prepared)  # whether its memory is also the caller's
        self.out_features, self.in_features = self._prepared.shape
        if bias is not None:
            spec = Spec.of(require_tensor(bias, "bias"))
            if spec.shape != (self.out_features,) or spec.dtype not in FLOATS:
                raise InputError(f"bias must be a float tensor [{self.out_features}], got {spec}")
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", bias)

    def _hold(self, prepared: Prepared) -> None:
        check_activations(prepared._layout, self.activations)
        for name in self._names:
            delattr(self, name)
        self._prepared, self._key = prepared, prepared._key
        self._names = [f"_{name}" for name in prepared._parts]
        for name, tensor in zip(self._names, prepared._tensors, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    @property
    def prepared(self) -> Prepared:
        """The weight."""
        return self._prepared._holding({name[1:]: getattr(self, name) for name in self._names})

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        buffers: dict[str, Any] = self._buffers  # quicker than attributes
        tensors = [buffers[name] for name in self._names]
        bias = self._parameters["bias"]
        return call(input, bias, tensors, self._key, self.activations, self.backend)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        rounding = f", activations={self.activations}" if self.activations else ""
        return f"{sizes}, bias={self.bias is not None}, format={self._prepared.format}{rounding}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        before = {name: getattr(self, name) for name in self._names}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, tensor in before.items():
            if getattr(self, name).dtype != tensor.dtype:  # `Module.type` casts integers too
                setattr(self, name, tensor.to(getattr(self, name).device))
        self._prepared = self.prepared
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self.prepared.to_packed().tensors.items():
            destination[prefix + _PREFIX + name] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        ours = prefix + _PREFIX
        given = {key.removeprefix(ours): state[key] for key in state if key.startswith(ours)}
        current = self.prepared
        spec = Spec(tuple(current.shape), current.dtype)
        if given:
            try:
                packed = _wrap(current, given, spec)
                if not metadata.get("assign_to_params_buffers"):
                    packed = packed.to(current.device)
                self._replace(current, prepare(packed, backend=self.backend))
            except InputError as error:
                errors.append(f"{ours}*: {error}")
        else:
            missing += [ours + name for name in current._format.specs(spec)]
        others = {key: value for key, value in state.items() if not key.startswith(ours)}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)

    def _replace(self, old: Prepared, new: Prepared) -> None:
        """In place if that can be, because a captured graph reads the old addresses."""

        def room(prepared: Prepared) -> object:
            return prepared._key, prepared.device, [tensor.shape for tensor in prepared._tensors]

        if not self._shared and room(old) == room(new):
            with torch.inference_mode(old._tensors[0].is_inference()):
                for target, source in zip(old._tensors, new._tensors, strict=True):
                    target.copy_(source)
            new = new._holding(old._parts)
        self._hold(new)
        self._shared = False

    def __getstate__(self) -> dict[str, Any]:
        """Without the buffers: a `Prepared` pickles as its storage format."""
        buffers = {name: t for name, t in self._buffers.items() if name not in self._names}
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_prepared": self.prepared, "_buffers": buffers, "_names": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(self._prepared)
