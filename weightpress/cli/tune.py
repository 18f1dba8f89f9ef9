"""Flags of `tune`. Its work is in sweep/api.py."""

import importlib.util
import re
from pathlib import Path
from typing import Annotated, Literal

import torch
from typer import Argument, Option

import weightpress as wp
from weightpress.autotune.targets import TARGETS
from weightpress.cli import terminal, tune_plot, tune_report
from weightpress.cli.flags import JsonFlag, RevisionFlag, SubfolderFlag, format_options, is_writable
from weightpress.errors import BackendError, InputError
from weightpress.formats.registry import make_format
from weightpress.sweep.tables import holds_data


def tune(
    model: Annotated[str | None, Argument(help="A model folder or a Hub id.")] = None,
    revision: RevisionFlag = None,
    subfolder: SubfolderFlag = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="NxK", help="A weight's shape, or ExNxK for experts; repeatable."),
    ] = None,
    format: Annotated[str | None, Option(help="By default the model's own, or int4.")] = None,
    group_size: Annotated[str | None, Option(metavar="N", help="As for compress.")] = None,
    option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="As for compress.")
    ] = None,
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        Option(help="Of the activations; with --shape, of the weight too."),
    ] = None,
    activations: Annotated[
        Literal["int8", "fp8", "fp8-block"] | None, Option(help="8-bit activations.")
    ] = None,
    batch: Annotated[str, Option(metavar="M,...", help="Tokens in a call.")] = "1,16,128",
    only: Annotated[
        Literal["encode", "decode", "matmul"] | None, Option(help="Sweep one operation.")
    ] = None,
    fused: Annotated[bool, Option("--fused", help="Join q/k/v and gate/up, as vLLM does.")] = False,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop then; a rerun goes on.")
    ] = None,
    target: Annotated[
        str | None, Option(help=f"Only compile, for one of {', '.join(TARGETS)}.")
    ] = None,
    device: Annotated[str | None, Option(help="One GPU. By default all take part.")] = None,
    as_json: JsonFlag = False,
    csv_file: Annotated[
        Path | None, Option("--csv", metavar="FILE", help="Write every candidate.")
    ] = None,
    plot_file: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Draw a PNG, SVG or PDF.")
    ] = None,
    save_code: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write each candidate's PTX and SASS.")
    ] = None,
) -> None:
    """Find the fastest configuration of each kernel on this GPU, and keep it."""
    if (model is None) == (not shape):
        raise InputError("tune needs either a MODEL or --shape NxK")
    if model is None and (revision or subfolder):
        raise InputError("--revision and --subfolder need a MODEL")
    _require_outputs(csv_file, plot_file)
    shapes = [_sizes(text, "NxN(xN)?", "--shape must be like 4096x14336") for text in shape or ()]
    options = format_options(option, group_size)
    make_format(format or "int4", options)  # rejects an option such as budget=, which `tune` takes
    with terminal.progress("Compiling" if target else "Tuning") as progress:
        report = wp.tune(
            shapes if model is None else model,
            format,
            revision=revision,
            subfolder=subfolder,
            dtype=getattr(torch, dtype) if dtype else None,
            activations=activations,
            batch=_sizes(batch, "N(,N)*", "--batch must be like 1,16,128"),
            only=only,
            fused=fused,
            budget=budget,
            target=target,
            device=device,
            save_code=save_code,
            progress=progress,
            **options,
        )
    if target:
        terminal.say(f"Compiled for {target}; nothing was timed.")
    else:
        terminal.say(f"Timed on {report.gpus} x {report.gpu}.")
    if as_json:
        terminal.print_json(report.to_dict())
    else:
        (tune_report.print_resources if target else tune_report.print_times)(report.cases)
        tune_report.print_legend(report)
    if csv_file:
        tune_report.write_csv(report.cases, csv_file.expanduser())
    if plot_file:
        tune_plot.draw(report.cases, plot_file.expanduser())
    tune_report.conclude(report.cases)


def _sizes(text: str, pattern: str, message: str) -> list[int]:
    """The numbers in `text`, which must match `pattern`. There, N stands for a positive integer."""
    if not re.fullmatch(pattern.replace("N", r" *[1-9]\d{0,8} *"), text.lower()):
        raise InputError(f"{message}, in positive integers; got {text!r}")
    return [int(size) for size in re.findall(r"\d+", text)]


def _require_outputs(csv_file: Path | None, plot_file: Path | None) -> None:
    """Refuse a bad --csv or --plot before the sweep, so that its time is not wasted."""
    for path in (path.expanduser() for path in (csv_file, plot_file) if path):
        if not is_writable(path):
            raise InputError(f"cannot write to {path}; does its folder exist?")
    if csv_file and csv_file.suffix.lower() != ".csv" and holds_data(csv_file.expanduser()):
        raise InputError(f"--csv would overwrite {csv_file}, which is no .csv file")
    if plot_file and plot_file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot needs a .png, .svg or .pdf file, got {plot_file}")
    if plot_file and importlib.util.find_spec("matplotlib") is None:
        raise BackendError('--plot needs matplotlib: pip install "weightpress[plot]"')
