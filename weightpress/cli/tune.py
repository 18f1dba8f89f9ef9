"""Flags of `tune`. Its work is in sweep/tune.py."""

import importlib.util
import math
import re
from pathlib import Path
from typing import Annotated, Literal

import torch
from typer import Argument, Option

from weightpress.autotune.targets import TARGETS
from weightpress.checkpoint.io.source import Address
from weightpress.cli import terminal, tune_plot, tune_report
from weightpress.cli.flags import JsonFlag, RevisionFlag, SubfolderFlag, format_options, is_writable
from weightpress.errors import BackendError, InputError
from weightpress.formats.registry import make_format
from weightpress.specs import Spec
from weightpress.sweep.cases import shape_cases
from weightpress.sweep.model_cases import model_cases
from weightpress.sweep.tables import holds_data
from weightpress.sweep.tune import Sweep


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
) -> None:
    """Find the fastest configuration of each kernel on this GPU, and keep it."""
    if (model is None) == (not shape):
        raise InputError("tune needs either a MODEL or --shape NxK")
    if model is None and (revision or subfolder):
        raise InputError("--revision and --subfolder need a MODEL")
    if budget is not None and not budget > 0:
        raise InputError(f"--budget must be a positive number of seconds, got {budget}")
    if target is not None and target not in TARGETS:
        raise InputError(f"unknown target {target!r}; there are {', '.join(TARGETS)}")
    if importlib.util.find_spec("triton") is None:
        raise BackendError("tune needs the triton package, which is not installed")
    _require_outputs(csv_file, plot_file)

    Ms = sorted(set(_sizes(batch, "N(,N)*", "--batch must be like 1,16,128")))
    options = format_options(option, group_size)
    if model is None:
        weights = [_weight(text, dtype or "bfloat16") for text in shape or ()]
        chosen = make_format(format or "int4", options)
        cases = [c for w in weights for c in shape_cases(chosen, w, Ms, activations)]
    else:
        cases = model_cases(
            Address(model, revision, subfolder), format, options, Ms, activations, fused
        )
    if dtype:
        cases = [c._replace(x_dtype=getattr(torch, dtype)) if c.M else c for c in cases]
    cases = list(dict.fromkeys(case for case in cases if only in (None, case.operation)))
    if not cases:
        raise InputError(f"{model} has no {only} to tune")

    sweep = Sweep(cases, TARGETS[target] if target else None, device, budget or math.inf)
    with terminal.progress("Compiling" if target else "Tuning") as progress:
        results = sweep.run(progress)
    if target:
        terminal.say(f"Compiled for {target}; nothing was timed.")
    else:
        terminal.say(f"Timed on {len(sweep.timers)} x {sweep.gpu}.")
    if as_json:
        tune_report.print_json(results)
    elif target:
        tune_report.print_resources(results)
    else:
        tune_report.print_times(results)
    if csv_file:
        tune_report.write_csv(results, csv_file.expanduser())
    if plot_file:
        tune_plot.draw(results, plot_file.expanduser())
    tune_report.conclude(results)


def _sizes(text: str, pattern: str, message: str) -> list[int]:
    """The numbers in `text`, which must match `pattern`. There, N stands for a positive integer."""
    if not re.fullmatch(pattern.replace("N", r" *[1-9]\d{0,8} *"), text.lower()):
        raise InputError(f"{message}, in positive integers; got {text!r}")
    return [int(size) for size in re.findall(r"\d+", text)]


def _weight(shape: str, dtype: str) -> Spec:
    sizes = _sizes(shape, "NxN(xN)?", "--shape must be like 4096x14336")
    return Spec(tuple(sizes), getattr(torch, dtype))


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
