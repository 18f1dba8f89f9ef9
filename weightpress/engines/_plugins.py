"""Imports the plugins for transformers and diffusers, and tells them how to load a model."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from weightpress.backends import Backend, require_backend
from weightpress.engines._layers import DECLARED
from weightpress.errors import BackendError, InputError
from weightpress.matmul.dispatch import ACTIVATIONS


def can_load_in(library: str) -> bool:
    return all(map(importlib.util.find_spec, (library, "accelerate")))


def import_plugin(library: str) -> Any:
    """Our plugin for transformers or diffusers."""
    if not can_load_in(library):
        raise BackendError(f'this needs {library}: pip install "weightpress[{library}]"')
    return importlib.import_module(f"weightpress.engines.{library}")


def import_transformers() -> Any:
    """transformers, with our plugin registered."""
    import_plugin("transformers")
    return sys.modules["transformers"]


@dataclass(frozen=True)
class LoadOptions:
    backend: Backend = "auto"
    activations: str | None = DECLARED
    use_kernels: bool | None = None  # whether transformers may run the Hub's; None: it decides

    def __post_init__(self) -> None:
        require_backend(self.backend)
        if self.activations not in (choices := (DECLARED, None, *ACTIVATIONS)):
            known = ", ".join(map(repr, choices))
            raise InputError(f"activations must be one of {known}, got {self.activations!r}")

    def for_layers(self) -> dict[str, Any]:
        return {"backend": self.backend, "activations": self.activations}


everywhere: LoadOptions | None = None  # set by `keep_packed`
_here = ContextVar[LoadOptions | None]("taking_over", default=None)


def takeover() -> LoadOptions | None:
    """The options, if `from_pretrained` is to hand us other quantizers' checkpoints too."""
    return _here.get() or everywhere


@contextmanager
def taking_over(options: LoadOptions) -> Iterator[None]:
    """As `keep_packed`, but only for what this thread loads within the block."""
    token = _here.set(options)
    try:
        yield
    finally:
        _here.reset(token)
