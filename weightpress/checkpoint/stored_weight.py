"""A weight together with the tensors that hold it in a checkpoint."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from weightpress.planning.plan import ModelWeight
from weightpress.specs import Spec


@dataclass(frozen=True, kw_only=True)
class StoredWeight(ModelWeight):
    keys: dict[str, str] = field(default_factory=dict)  # the file's name for each of `parts`
    extras: dict[str, Spec] = field(default_factory=dict)  # such as scales of static activations

    @property
    def stored(self) -> dict[str, Spec]:
        """Every tensor that it has in the file."""
        if not self.format:
            return {self.name: self.spec}
        return self.extras | {self.keys[part]: spec for part, spec in self.parts.items()}

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.stored.values())

    def with_extras(self, specs: dict[str, Spec], names: Iterable[str]) -> "StoredWeight":
        """Also claim those of these tensors of its module that the checkpoint has."""
        keys = (self.name.removesuffix("weight") + name for name in names)
        return replace(self, extras=self.extras | {key: specs[key] for key in keys if key in specs})


def place(weight: ModelWeight, prefix: str | None = None) -> StoredWeight:
    """Name each of a weight's parts `prefix + part`; by default in its module, as peers do."""
    prefix = weight.name.removesuffix("weight") if prefix is None else prefix
    keys = {part: prefix + part for part in weight.parts}
    return replace(StoredWeight(**vars(weight)), keys=keys)
