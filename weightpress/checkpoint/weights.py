"""A checkpoint's weights as its model knows them, each stored dense or packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec


@dataclass(frozen=True)
class Weight:
    """One tensor of the dense model, and how a file holds it."""

    name: str
    spec: Spec  # as the dense model has it
    format: Format | None = None
    transposed: bool = False  # the dense model holds [K, N], as GPT-2's Conv1D does
    keys: dict[str, str] = field(default_factory=dict)  # the format's tensor names -> the file's
    stored: dict[str, Spec] = field(default_factory=dict)  # all that it takes in the file
    reason: str | None = None  # why a plan leaves it dense
    activations: str | None = None  # as `linear` takes them, or else what the file declares

    @classmethod
    def dense(cls, name: str, spec: Spec, reason: str | None = None) -> "Weight":
        return cls(name, spec, stored={name: spec}, reason=reason)

    @property
    def matrix(self) -> Spec:
        """What the format sees: [N, K]."""
        return self.spec._replace(shape=self.spec.shape[::-1]) if self.transposed else self.spec

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.stored.values())

    def orient(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turn the dense model's orientation into the format's, or back."""
        return tensor.T if self.transposed else tensor


def module_of(name: str) -> str | None:
    """The module whose `weight` this tensor is, if it is one."""
    module, _, last = name.rpartition(".")
    return module if last == "weight" else None


def key_of(module: str, suffix: str) -> str:
    return f"{module}.{suffix}" if module else suffix


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Say which tensor or file an input error is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {error}") from None
