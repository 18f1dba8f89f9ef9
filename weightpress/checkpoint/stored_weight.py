"""A weight together with the tensors that hold it in a checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import torch

from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec, Tensors


@dataclass(frozen=True)
class Translation:
    """How to read a weight whose tensors are not laid out as its format lays them out."""

    to_format: Callable[[Tensors], Tensors]  # the stored parts, as the format's tensors
    # Fills the matrix [N, K] from the stored parts, in the quantizer's own arithmetic. It is given
    # where `to_format` keeps every code, but has to round a scale in its last float32 bit.
    decode: Callable[[Tensors, torch.Tensor], None] | None = None
    note: str | None = None  # what a user should know of the weight in its format


@dataclass(frozen=True, kw_only=True)
class StoredWeight(ModelWeight):
    keys: dict[str, str] = field(default_factory=dict)  # the file's name for each of `parts`
    extras: dict[str, Spec] = field(default_factory=dict)  # such as scales of static activations
    translation: Translation | None = field(default=None, repr=False, compare=False)

    @property
    def stored(self) -> dict[str, Spec]:
        """The spec of each of the weight's tensors, by its name in the file."""
        if not self.format:
            return {self.name: self.spec}
        return self.extras | {self.keys[part]: spec for part, spec in self.parts.items()}

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.stored.values())

    def with_extras(self, specs: dict[str, Spec], names: Iterable[str]) -> "StoredWeight":
        """A copy that also owns each `<module>.<name>` which the checkpoint's `specs` list."""
        keys = (self.name.removesuffix("weight") + name for name in names)
        return replace(self, extras=self.extras | {key: specs[key] for key in keys if key in specs})


def place(weight: ModelWeight, prefix: str | None = None) -> StoredWeight:
    """Name a weight's parts in the file: `<prefix><part>`, by default `<module>.<part>`."""
    prefix = weight.name.removesuffix("weight") if prefix is None else prefix
    keys = {part: prefix + part for part in weight.parts}
    return replace(StoredWeight(**vars(weight)), keys=keys)
