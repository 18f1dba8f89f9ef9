"""Several constexprs as one kernel argument."""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property


@dataclass(frozen=True, eq=False, repr=False)
class Constants(dict[str, str]):
    """The base of a bundle of constexprs, whose fields are numbers, dtypes and jit functions.

    It is a dict only because Triton writes constexprs as JSON when a compile hook is installed, as
    vLLM and profilers do. It still hashes and compares by identity.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__, __ne__ = object.__eq__, object.__ne__

    def __post_init__(self) -> None:
        self["constants"] = type(self).__name__

    @cached_property
    def cache_key(self) -> str:
        """A digest of the fields. For a function it covers the source, callees included."""
        parts = [getattr(self, field.name) for field in fields(self)]
        text = repr([getattr(part, "cache_key", part) for part in parts])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"{type(self).__name__}_{self.cache_key}"  # part of Triton's cache key
