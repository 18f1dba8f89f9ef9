"""Several constexprs as one kernel argument."""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property


@dataclass(frozen=True, eq=False, repr=False)
class Constants:
    """A subclass's fields are numbers, dtypes and jit functions."""

    @cached_property
    def cache_key(self) -> str:
        """A digest of the fields. For a function it covers the source, callees included."""
        parts = [getattr(self, field.name) for field in fields(self)]
        text = repr([getattr(part, "cache_key", part) for part in parts])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"{type(self).__name__}_{self.cache_key}"  # Triton files kernels under this
