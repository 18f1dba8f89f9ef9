"""The arguments and flags that several commands take."""

from typing import Annotated

import typer

from weightpress.backends import Backend

Src = Annotated[str, typer.Argument(help="A model folder, a file of weights or a Hub id.")]
Out = Annotated[str, typer.Argument(help="A new or empty folder, or an unfinished output.")]
ShardFlag = Annotated[str, typer.Option(metavar="SIZE", help="Of the output's files.")]
BackendFlag = Annotated[Backend, typer.Option(help="auto is triton on a GPU, else torch.")]
DeviceFlag = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU, if there is one.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
