"""The arguments and flags that several commands take."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from weightpress.backends import Backend
from weightpress.planning.request import parse_options

BackendFlag = Annotated[Backend, Option(help="auto is triton on a GPU, else torch.")]
DeviceFlag = Annotated[
    str | None, Option(help="Such as cpu or cuda:1. By default a GPU, if there is one.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print the report as JSON.")]
RevisionFlag = Annotated[
    str | None, Option(metavar="R", help="A branch, tag or commit of the model on the Hub.")
]
SubfolderFlag = Annotated[
    str | None, Option(metavar="S", help="The folder within the source that holds the model.")
]


def format_options(option: list[str] | None, group_size: str | None) -> dict[str, Any]:
    """A format's options, from `--option` and `--group-size` together."""
    sized = [] if group_size is None else [f"group_size={group_size}"]
    return parse_options([*(option or ()), *sized])


def is_writable(file: Path) -> bool:
    return not file.is_dir() and os.access(file if file.exists() else file.parent, os.W_OK)
