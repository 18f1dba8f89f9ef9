"""The command `tune`."""

import importlib.util
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from weightpress.autotune.targets import TARGETS
from weightpress.backends import resolve_device
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.cli import render, tuning_report
from weightpress.cli.flags import JsonFlag, format_options, is_writable
from weightpress.errors import BackendError, InputError
from weightpress.formats.base import Spec
from weightpress.formats.registry import make_format
from weightpress.planning.request import Request, make_request
from weightpress.sweep import cases, plot, run
from weightpress.sweep.outcomes import Outcome


def tune(
    model: Annotated[str | None, typer.Argument(help="A model folder or a Hub id.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NxK", help="A weight's shape, or ExNxK for experts; repeatable."),
    ] = None,
    format: Annotated[str | None, typer.Option(help="By default the model's own, or int4.")] = None,
    group_size: Annotated[str | None, typer.Option(metavar="N", help="As for compress.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="As for compress.")
    ] = None,
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        typer.Option(help="Of the activations; with --shape, of the weight too."),
    ] = None,
    activations: Annotated[
        Literal["int8", "fp8", "fp8-block"] | None, typer.Option(help="8-bit activations.")
    ] = None,
    batch: Annotated[str, typer.Option(metavar="M,...", help="Tokens in a call.")] = "1,16,128",
    only: Annotated[
        Literal["encode", "decode", "matmul"] | None, typer.Option(help="Sweep one operation.")
    ] = None,
    fused: Annotated[
        bool, typer.Option("--fused", help="Join q/k/v and gate/up, as vLLM does.")
    ] = False,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop then; a rerun goes on.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help=f"Only compile, for one of {', '.join(TARGETS)}.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="One GPU. By default all take part.")] = None,
    as_json: JsonFlag = False,
    csv_file: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write every candidate.")
    ] = None,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw a PNG, SVG or PDF.")
    ] = None,
) -> None:
    """Find the fastest configuration of each kernel on this GPU, and keep it."""
    if (model is None) == (not shape):
        raise InputError("tune needs either a MODEL or --shape NxK")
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
        wanted = [c for w in weights for c in cases.shape_cases(chosen, w, Ms, activations)]
    else:
        wanted = cases.model_cases(model, _request(model, format, options), Ms, activations, fused)
    if dtype:
        wanted = [c._replace(tokens=getattr(torch, dtype)) if c.M else c for c in wanted]
    wanted = list(dict.fromkeys(case for case in wanted if only in (None, case.operation)))
    if not wanted:
        raise InputError(f"{model} has no {only} to tune")

    outcomes = _sweep(wanted, target, device, budget or math.inf)
    if as_json:
        tuning_report.print_json(outcomes)
    elif target:
        tuning_report.print_resources(outcomes)
    else:
        tuning_report.print_times(outcomes)
    if csv_file:
        tuning_report.write_csv(outcomes, csv_file.expanduser())
    if plot_file:
        plot.draw(outcomes, plot_file.expanduser())
    tuning_report.conclude(outcomes)


def _sizes(text: str, pattern: str, wanted: str) -> list[int]:
    """The numbers in `text`. In the pattern, N stands for one."""
    if not re.fullmatch(pattern.replace("N", r" *[1-9]\d{0,8} *"), text.lower()):
        raise InputError(f"{wanted}, in positive integers; got {text!r}")
    return [int(size) for size in re.findall(r"\d+", text)]


def _weight(shape: str, dtype: str) -> Spec:
    sizes = _sizes(shape, "NxN(xN)?", "--shape must be like 4096x14336")
    return Spec(tuple(sizes), getattr(torch, dtype))


def _request(model: str, format: str | None, options: dict[str, Any]) -> Request | None:
    """None if the model is compressed, and no flag asks for other formats than its own."""
    if not (format or options) and open_checkpoint(model, headers_only=True).config:
        return None
    return make_request(format or "int4", options, None, (), None)


def _sweep(
    wanted: list[cases.Case], target: str | None, device: str | None, budget: float
) -> list[Outcome]:
    timers = [] if target else run.timers_of(_gpu(device), alone=device is not None)
    largest = max(case.weight.nbytes for case in wanted)
    sweep = run.Sweep(TARGETS[target] if target else None, timers, budget, largest)
    with render.progress("Compiling" if target else "Tuning") as progress:
        outcomes = sweep.run(wanted, lambda done, total: progress(int(100 * done), 100 * total))
    if target:
        render.say(f"Compiled for {target}; nothing was timed.")
    else:
        render.say(f"Timed on {len(timers)} x {sweep.gpu}.")
    return outcomes


def _gpu(device: str | None) -> torch.device:
    if (chosen := resolve_device(device)).type != "cuda":
        raise BackendError(
            "timing needs a GPU. Without one, --target sm_90 compiles the candidates"
        )
    return chosen


def _require_outputs(csv_file: Path | None, plot_file: Path | None) -> None:
    for path in (path.expanduser() for path in (csv_file, plot_file) if path):
        if not is_writable(path):
            raise InputError(f"cannot write to {path}; does its folder exist?")
    if plot_file and plot_file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot needs a .png, .svg or .pdf file, got {plot_file}")
    if plot_file and importlib.util.find_spec("matplotlib") is None:
        raise BackendError('--plot needs matplotlib: pip install "weightpress[plot]"')
