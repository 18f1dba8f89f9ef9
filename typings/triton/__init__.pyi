# Triton ships no py.typed. With this stub mypy checks launchers and leaves kernels to the tests.
from collections.abc import Callable, Sequence
from typing import overload

from _typeshed import Incomplete

@overload
def jit(fn: Callable[..., object]) -> Incomplete: ...
@overload
def jit(
    *, do_not_specialize: Sequence[str], do_not_specialize_on_alignment: Sequence[str] = ()
) -> Callable[[Callable[..., object]], Incomplete]: ...
def constexpr_function(fn: Callable[..., object]) -> Incomplete: ...
def __getattr__(name: str) -> Incomplete: ...
