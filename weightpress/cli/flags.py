"""The arguments and flags that several commands take."""

from typing import Annotated

import typer

from weightpress.backends import Backend

Src = Annotated[str, typer.Argument(help="A model folder, a safetensors file or a Hub id.")]
Out = Annotated[str, typer.Argument(help="A new or empty folder.")]
BackendFlag = Annotated[Backend, typer.Option(help="auto is triton on a GPU, else torch.")]
DeviceFlag = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU, if there is one.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
