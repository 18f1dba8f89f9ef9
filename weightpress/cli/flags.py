"""The arguments and flags that several commands take."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from weightpress.backends import Backend
from weightpress.calibration.settings import Calibration
from weightpress.errors import InputError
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


CalibrateFlag = Annotated[
    bool, Option("--calibrate", help="Fit the codes to text that the model writes itself.")
]
CalibrationDataFlag = Annotated[
    str | None,
    Option(metavar="SOURCE", help="Fit them to a text file, JSON Lines or a Hub data set."),
]
SamplesFlag = Annotated[int | None, Option(metavar="N", help="128 by default.")]
SampleLengthFlag = Annotated[int | None, Option(metavar="N", help="2048 tokens by default.")]
SeedFlag = Annotated[
    int | None, Option(metavar="N", help="For its own text, or the order of rows.")
]
NoSmoothingFlag = Annotated[
    bool, Option("--no-smoothing", help="Keep the norms as they are, for the original's LoRAs.")
]


def calibration_of(
    calibrate: bool,
    data: str | None,
    samples: int | None,
    length: int | None,
    seed: int | None,
    no_smoothing: bool,
) -> Calibration | None:
    asked = {"samples": samples, "length": length, "seed": seed}
    settings: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
    if calibrate or data is not None:
        return Calibration(data, smooth=not no_smoothing, **settings)
    if settings or no_smoothing:
        raise InputError("the flags for samples need --calibrate or --calibration-data")
    return None
