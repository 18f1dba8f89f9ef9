"""The command `table`."""

from pathlib import Path
from typing import Annotated

import typer

from weightpress.cli import render
from weightpress.sweep import tables

File = Annotated[Path, typer.Argument(metavar="FILE")]
Sources = Annotated[list[Path], typer.Argument(metavar="TABLE...")]

table = typer.Typer(help="Carry tuned configurations to other machines.", no_args_is_help=True)


@table.command("export")
def export_table(
    file: File,
    gpu: Annotated[str | None, typer.Option(help="Which, if the cache holds several.")] = None,
) -> None:
    """Write the cache's winners as a table."""
    tables.save(tables.export(gpu), file)


@table.command("merge")
def merge_tables(file: File, sources: Sources) -> None:
    """Write one table with the rows of several. Later ones win."""
    tables.save(tables.merge(sources), file)


@table.command("import")
def import_tables(sources: Sources) -> None:
    """Add tables to the cache, for every later launch on their GPU."""
    added = tables.install(sources)
    render.say(f"Added {len(added) - 1} rows for {added['gpu']}.")
