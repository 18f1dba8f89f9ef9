"""A checkpoint's weights as its model knows them, each stored dense or packed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from weightpress.errors import InputError
from weightpress.formats.base import Format, Spec


@dataclass(frozen=True)
class StoredWeight:
    """One tensor of the dense model, and how a file holds it."""

    name: str
    spec: Spec  # as the dense model has it
    format: Format | None = None
    transposed: bool = False  # the dense model holds [K, N], as Conv1D does, or [experts, K, N]
    keys: dict[str, str] = field(default_factory=dict)  # the format's tensor names -> the file's
    stored: dict[str, Spec] = field(default_factory=dict)  # all that it takes in the file
    reason: str | None = None  # why a plan leaves it dense
    activations: str | None = None  # as `linear` takes them, or else what the file declares
    stacked: bool = False  # its first axis runs over experts

    @classmethod
    def dense(cls, name: str, spec: Spec, reason: str | None = None) -> "StoredWeight":
        return cls(name, spec, stored={name: spec}, reason=reason)

    @property
    def matrix(self) -> Spec:
        """What the format sees: [N, K], with the rows of all experts in turn."""
        if not (self.transposed or self.stacked):
            return self.spec
        *experts, N, K = self.spec.shape
        N, K = (K, N) if self.transposed else (N, K)
        return Spec((math.prod(experts) * N, K), self.spec.dtype)

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.stored.values())

    def orient(self, tensor: torch.Tensor) -> torch.Tensor:
        """Turn the dense model's orientation into the format's, or back."""
        if not self.stacked:
            return tensor.T if self.transposed else tensor
        if tensor.ndim == 3:
            return (tensor.mT if self.transposed else tensor).reshape(self.matrix.shape)
        experts, a, b = self.spec.shape
        return tensor.view(experts, b, a).mT if self.transposed else tensor.view(experts, a, b)


def place(name: str, spec: Spec, format: Format, parts: dict[str, Spec]) -> StoredWeight:
    """The weight `name`, whose format's tensors lie directly in its module, as peers have them."""
    keys = {part: name.removesuffix("weight") + part for part in parts}
    return StoredWeight(
        name, spec, format, False, keys, {keys[part]: parts[part] for part in parts}
    )


def parts_of(specs: Mapping[str, Spec], module: str, names: Iterable[str]) -> dict[str, Spec]:
    if missing := [name for name in names if key_of(module, name) not in specs]:
        raise InputError(f"missing tensor {', '.join(missing)}")
    return {name: specs[key_of(module, name)] for name in names}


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
