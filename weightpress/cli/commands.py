"""The list of commands."""

from typing import Annotated

import typer

import weightpress as wp
from weightpress.cli import check, checkpoints, inference, tables, tuning

app = typer.Typer(
    help="Compress model weights with Triton kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"weightpress {wp.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(checkpoints.compress)
app.command()(checkpoints.decompress)
app.command()(checkpoints.convert)
app.command()(checkpoints.inspect)
app.command()(checkpoints.verify)
app.command()(inference.generate)
app.command("eval")(inference.evaluate)
app.command()(tuning.tune)
app.command()(check.check)
app.add_typer(tables.table, name="table")
