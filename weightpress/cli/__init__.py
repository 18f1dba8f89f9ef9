"""The `weightpress` command."""

import atexit
import gc
import signal
import sys
import warnings
from typing import Any

import torch

from weightpress.cli.commands import app
from weightpress.cli.render import say
from weightpress.errors import WeightpressError


def _hasten_exit() -> None:
    """Spare the exit a walk through all of torch's objects."""
    if "triton" not in sys.modules:  # whose bindings would list what is left as leaks
        gc.freeze()


def main() -> None:
    """Run a command. Whatever the user can mend ends in one message, not a traceback."""

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        say(f"warning: {message}")

    atexit.register(_hasten_exit)
    # Unwinding, unlike the default action, lets a job put its output in order.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            app(prog_name="weightpress")
    except (WeightpressError, OSError, torch.OutOfMemoryError) as error:
        say(f"error: {error}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
