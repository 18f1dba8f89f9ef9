"""Flags and output of `table`. Its work is in sweep/tables.py."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from weightpress.cli import terminal
from weightpress.sweep import tables

FileArgument = Annotated[Path, Argument(metavar="FILE")]
TablesArgument = Annotated[list[Path], Argument(metavar="TABLE...")]

app = Typer(help="Carry tuned configurations to other machines.", no_args_is_help=True)


@app.command("export")
def export_table(
    file: FileArgument,
    gpu: Annotated[str | None, Option(help="Which, if the cache holds several.")] = None,
) -> None:
    """Write the cache's winners as a table."""
    tables.export_table(file, gpu)


@app.command("merge")
def merge_tables(file: FileArgument, sources: TablesArgument) -> None:
    """Write one table with the rows of several. Later ones win."""
    tables.merge_tables(file, sources)


@app.command("import")
def import_tables(sources: TablesArgument) -> None:
    """Add tables to the cache, for every later launch on their GPU."""
    gpu, count = tables.import_tables(sources)
    terminal.say(f"Added {count} rows for {gpu}.")
