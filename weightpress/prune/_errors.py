"""Input errors that are also what torch raises, so that existing `except` clauses keep working."""

from weightpress.errors import InputError


class InputAssertionError(InputError, AssertionError):
    pass


class InputTypeError(InputError, TypeError):
    pass


class InputRuntimeError(InputError, RuntimeError):
    pass


class UnsupportedDtypeError(InputError, NotImplementedError):
    pass
