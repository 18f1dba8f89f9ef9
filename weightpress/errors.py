"""The exceptions that weightpress raises on purpose."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class WeightpressError(Exception):
    """The base of every error that weightpress raises on purpose."""


class InputError(WeightpressError, ValueError):
    """An argument, a tensor or a file is not what was needed."""


class NotSparseError(InputError):
    """A weight has nonzeros where its format has no room for them."""


class NothingToCompressError(InputError):
    """A model has no weight that the format can take."""


class BackendError(WeightpressError, RuntimeError):
    """The chosen backend or device cannot run here."""


def refuse_tensors(kind: str, keys: Iterable[str], why: str = "") -> None:
    """Raise if there are any `keys`, and name the first few."""
    if names := sorted(keys):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise InputError(f"{kind} tensor {', '.join(names[:5])}{more}{why}")


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Prefix each `InputError` with the tensor or file that it is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {error}") from None


@contextmanager
def foreign_errors(failure: str) -> Iterator[None]:
    """Turn whatever another library raises at a user's model or files into an `InputError`."""
    try:
        yield
    except (WeightpressError, MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{failure}: {reason}") from error
