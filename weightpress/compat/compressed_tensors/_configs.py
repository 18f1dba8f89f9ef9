"""The `sparsity_config` entry of a checkpoint's config.json, as dataclasses."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self


@dataclasses.dataclass(kw_only=True)
class SparsityConfig:
    registry_requires_subclass: bool = False  # unused, but present in every config.json
    format: str
    targets: list[str] | None = None
    ignore: list[str] | None = None
    global_sparsity: float | None = 0.0
    sparsity_structure: str | None = "unstructured"

    @classmethod
    def model_validate(cls, obj: Mapping[str, Any]) -> Self:
        """From a `sparsity_config` object. Unknown keys are ignored."""
        return cls(**{f.name: obj[f.name] for f in dataclasses.fields(cls) if f.name in obj})

    def model_dump(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(kw_only=True)
class BitmaskConfig(SparsityConfig):
    """The `sparsity_config` of a `sparse-bitmask` checkpoint."""

    format: str = "sparse-bitmask"


@dataclasses.dataclass(kw_only=True)
class Sparse24BitMaskConfig(SparsityConfig):
    """The `sparsity_config` of a `sparse-24-bitmask` checkpoint."""

    format: str = "sparse-24-bitmask"
    sparsity_structure: str | None = "2:4"
