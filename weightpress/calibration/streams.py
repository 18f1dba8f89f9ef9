"""Runs a model's own `forward` on every batch, stopping before each block.

Each call of the model is a greenlet, so whatever the model does between its blocks, or shares among
them, works with no tracing. A batch runs twice: as the original, and as compressed so far.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from weightpress.calibration.settings import Call
from weightpress.calibration.tape import Tape
from weightpress.errors import WeightpressError, foreign_errors
from weightpress.planning.names import key_of

Overrides = Mapping[str, torch.Tensor]  # other values for some of a model's parameters, by name
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)


def find_blocks(model: torch.nn.Module, layers: Iterable[str] = ()) -> list[str]:
    """The members of the outermost lists of modules, and each of `layers` that is in none."""
    loose, blocks = set(layers), []

    def visit(name: str, module: torch.nn.Module, listed: bool) -> None:
        if name in loose or (listed and not isinstance(module, _CONTAINERS)):
            blocks.append(name)
            return
        for part, child in module.named_children():
            visit(key_of(name, part), child, listed or isinstance(module, torch.nn.ModuleList))

    visit("", model, False)
    return blocks


@contextmanager
def overriding(model: torch.nn.Module, overrides: Overrides) -> Iterator[None]:
    with ExitStack() as stack:
        for name, tensor in overrides.items():
            owner, _, key = name.rpartition(".")
            held: Any = model.get_submodule(owner)._parameters
            stack.callback(held.__setitem__, key, held[key])
            held[key] = tensor
        yield


@contextmanager
def watching(
    modules: Mapping[str, torch.nn.Module], see: Callable[[str, Call], object]
) -> Iterator[None]:
    """Show `see` each call of these modules. Unlike a hook, this also sees a direct `forward`."""

    def watched(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        see(name, Call(args, kwargs))
        return forward(*args, **kwargs)

    with ExitStack() as stack:
        for name, module in modules.items():
            own = vars(module)
            if "forward" in own:
                stack.callback(own.__setitem__, "forward", own["forward"])
            else:
                stack.callback(own.pop, "forward")
            own["forward"] = partial(watched, name, module.forward)
        yield


def replay(block: torch.nn.Module, call: Call) -> Any:
    """Run a block on copies of its arguments, since it may write to them."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, call)
    return block.forward(*args, **kwargs)


class Stream:
    """One call of the model. `block` and `call` tell where it waits, and `output` how it ended."""

    def __init__(self, model: torch.nn.Module, batch: Call) -> None:
        from greenlet import greenlet

        self.block: str | None = None
        self.call, self.output = batch, None
        self.tape = Tape()  # of the block that it waits at
        self._model, self._greenlet = model, greenlet(self._run)
        self._greenlet.stream = self

    def _run(self) -> None:
        self.output = self._model(*self.call.args, **self.call.kwargs)

    def advance(self, overrides: Overrides) -> None:
        """Go on to the next block that is still to do, or to the end."""
        self.block, tape = None, self.tape.rewind(None)
        with overriding(self._model, overrides), model_errors(self._model), tape:
            self._greenlet.switch()

    def close(self) -> None:
        self._greenlet.throw()


@contextmanager
def model_errors(model: torch.nn.Module) -> Iterator[None]:
    with foreign_errors(f"{type(model).__name__} fails on the calibration data"):
        try:
            yield
        except RuntimeError as error:  # these are no bad input, which would discard finished work
            if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise WeightpressError("calibration ran out of memory") from error
            if "CUDA error" in str(error):
                raise WeightpressError(f"the GPU failed during calibration: {error}") from error
            raise


@contextmanager
def stopping_at(model: torch.nn.Module, pending: dict[str, Any]) -> Iterator[None]:
    """Make every `Stream` wait at the blocks whose names are still in `pending`."""
    from greenlet import getcurrent

    def wait(name: str, call: Call) -> None:
        if name in pending and (stream := getattr(getcurrent(), "stream", None)):
            stream.block, stream.call = name, call
            getcurrent().parent.switch()
            stream.call = Call((), {})

    with watching({name: model.get_submodule(name) for name in pending}, wait):
        yield
