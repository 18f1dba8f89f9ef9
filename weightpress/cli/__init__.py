"""The `weightpress` command. This package parses flags and prints results; the work is elsewhere.

compress, decompress, convert, inspect, verify    checkpoint/, in the module of that name
generate, eval, compare                           engines/: generate.py, evaluate.py, compare.py
tune, table                                       sweep/api.py, sweep/tables.py
check                                             check.py
"""

import signal
import sys
import warnings
from typing import Annotated

import torch
import typer

from weightpress._version import __version__
from weightpress.cli import check, checkpoint_commands, compare, generate_and_eval, table, tune
from weightpress.cli.terminal import say
from weightpress.errors import WeightpressError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(checkpoint_commands.compress)
app.command()(checkpoint_commands.decompress)
app.command()(checkpoint_commands.convert)
app.command()(checkpoint_commands.inspect)
app.command()(checkpoint_commands.verify)
app.command()(generate_and_eval.generate)
app.command("eval")(generate_and_eval.evaluate)
app.command()(compare.compare)
app.command()(tune.tune)
app.command()(check.check)
app.add_typer(table.app, name="table")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"weightpress {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compress model weights with Triton kernels."""


def main() -> None:
    """Run a command. An error that the user can mend ends in one message, not a traceback."""
    # SIGTERM unwinds the stack, so that a running job can clean up or leave its output resumable.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            app(prog_name="weightpress")
    except (WeightpressError, OSError, torch.OutOfMemoryError) as error:
        say(f"error: {error}")
        sys.exit(1)
    except MemoryError:
        say("error: out of memory")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
