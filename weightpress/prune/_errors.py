"""Input errors that also subclass what torch raises, so that `except` clauses keep matching."""

from weightpress.errors import InputError


class InputAssertionError(InputError, AssertionError):
    """Raised where torch's sparsifier uses `assert`."""


class InputTypeError(InputError, TypeError):
    """Raised for a scheduler without a sparsifier."""


class InputRuntimeError(InputError, RuntimeError):
    """Raised for bad arguments to `rowwise_prune`."""


class UnsupportedDtypeError(InputError, NotImplementedError):
    """Raised for a dtype that `rowwise_prune` does not take."""
