"""The commands `tune` and `table`."""

import csv
import importlib.util
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import torch
import typer

from weightpress.autotune.targets import TARGETS
from weightpress.backends import resolve_device
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.checkpoint.request import make_request, parse_options
from weightpress.cli import render
from weightpress.cli.flags import JsonFlag
from weightpress.errors import BackendError, InputError, WeightpressError
from weightpress.formats.base import Spec, dtype_name
from weightpress.formats.registry import make_format
from weightpress.sweep import cases, tables

if TYPE_CHECKING:
    from weightpress.sweep.run import Candidate, Outcome

FileFlag = Annotated[Path, typer.Argument(metavar="FILE")]
FilesFlag = Annotated[list[Path], typer.Argument(metavar="TABLE...")]


def _sizes(text: str, pattern: str, wanted: str) -> list[int]:
    if not re.fullmatch(pattern.replace("N", r" *[1-9]\d{0,8} *"), text.lower()):
        raise InputError(f"{wanted}, in positive integers; got {text!r}")
    return [int(size) for size in re.findall(r"\d+", text)]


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
    from weightpress.sweep import plot, run

    if (model is None) == (not shape):
        raise InputError("tune needs either a MODEL or --shape NxK")
    if budget is not None and not budget > 0:
        raise InputError(f"--budget must be a positive number of seconds, got {budget}")
    if target is not None and target not in TARGETS:
        raise InputError(f"unknown target {target!r}; there are {', '.join(TARGETS)}")
    _require_outputs(csv_file, plot_file)
    Ms = sorted(set(_sizes(batch, "N(,N)*", "--batch must be like 1,16,128")))
    options = parse_options(
        [*(option or ()), *([f"group_size={group_size}"] if group_size else [])]
    )
    if model is None:
        shapes = [
            _sizes(text, "NxN(xN)?", "--shape must be like 4096x14336") for text in shape or ()
        ]
        chosen, specs = (
            make_format(format or "int4", options),
            (Spec(tuple(s), getattr(torch, dtype or "bfloat16")) for s in shapes),
        )
        wanted = [c for spec in specs for c in cases.shape_cases(chosen, spec, Ms, activations)]
    else:
        own = not (format or options) and open_checkpoint(model, headers_only=True).config
        request = None if own else make_request(format or "int4", options, None, (), None)
        wanted = cases.model_cases(model, request, Ms, activations, fused)
    if dtype:
        wanted = [c._replace(tokens=getattr(torch, dtype)) if c.M else c for c in wanted]
    wanted = list(dict.fromkeys(case for case in wanted if only in (None, case.operation)))

    if not wanted:
        raise InputError(f"{model} has no {only} to tune")
    timers = [] if target else run.timers_of(_gpu(device), alone=device is not None)
    sweep = run.Sweep(
        TARGETS[target] if target else None,
        timers,
        budget or math.inf,
        max(c.weight.nbytes for c in wanted),
    )
    with render.progress("Compiling" if target else "Tuning") as progress:
        outcomes = sweep.run(wanted, lambda done, total: progress(int(100 * done), 100 * total))
    render.say(
        f"Compiled for {target}; nothing was timed."
        if target
        else f"Timed on {len(timers)} x {sweep.gpu}."
    )
    if as_json:
        rows = [{"kernel": _name(o), **asdict(row)} for o in outcomes for row in o.candidates]
        print(json.dumps({"candidates": rows}, indent=2))
    else:
        _print_resources(outcomes) if target else _print_times(outcomes, plot.curves(outcomes))
    if csv_file:
        _write_csv(outcomes, csv_file.expanduser())
    if plot_file:
        plot.draw(outcomes, plot_file.expanduser())
    _conclude(outcomes)


def _gpu(device: str | None) -> torch.device:
    if (chosen := resolve_device(device)).type != "cuda":
        raise BackendError(
            "timing needs a GPU. Without one, --target sm_90 compiles the candidates"
        )
    return chosen


def _require_outputs(csv_file: Path | None, plot_file: Path | None) -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendError("tune needs the triton package, which is not installed")
    for path in (path.expanduser() for path in (csv_file, plot_file) if path):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"cannot write to {path}; does its folder exist?")
    if plot_file and plot_file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot needs a .png, .svg or .pdf file, got {plot_file}")
    if plot_file and importlib.util.find_spec("matplotlib") is None:
        raise BackendError('--plot needs matplotlib: pip install "weightpress[plot]"')


def _name(outcome: "Outcome") -> str:
    case = outcome.case
    return (
        f"{outcome.kernel} {case.weight._replace(dtype=case.tokens or case.weight.dtype)}"
        + f" M={case.M}" * bool(case.M)
    )


def _config(row: "Candidate") -> str:
    return " ".join(f"{key}={value}" for key, value in row.config.items())


def _tried(outcome: "Outcome") -> list[str]:
    dropped = sum(
        bool(row.error or (row.spill_bytes and not row.time_us)) for row in outcome.candidates
    )
    return [
        str(outcome.case),
        f"{len(outcome.candidates)} of {outcome.planned or '?'}",
        str(dropped),
    ]


def _print_resources(outcomes: Sequence["Outcome"]) -> None:
    rows = []
    for outcome in (outcome for outcome in outcomes if outcome.candidates):
        rule, used = (
            outcome.candidates[0],
            [row.registers for row in outcome.candidates if row.registers],
        )
        figures = map(str, (rule.registers, rule.spill_bytes, rule.shared_bytes))
        rows.append([*_tried(outcome), f"{min(used)} to {max(used)}" if used else "", *figures])
    columns = ["case", "compiled", "unfit", "registers", "rule: registers", "spills", "shared"]
    render.table(columns, rows, numbers_from=1)


def _print_times(outcomes: Sequence["Outcome"], layers: dict[str, list[tuple[int, float]]]) -> None:
    rows = []
    for outcome in outcomes:
        if (best := outcome.best) and best.time_us:
            times = (outcome.candidates[0].time_us, best.time_us, outcome.dense_us)
            rule, fastest, dense = (f"{time:.1f}" if time else "" for time in times)
            gain = f"{times[0] / best.time_us:.2f}" if times[0] else ""
            case, *counts = _tried(outcome)
            rows.append([case, _config(best), *counts, rule, fastest, gain, dense])
    columns = ["case", "best", "tried", "dropped", "rule us", "best us", "gain", "dense us"]
    render.table(columns, rows, numbers_from=2)
    for layer, points in layers.items():
        if slower := [M for M, speed_up in points if speed_up < 1]:
            print(f"{layer}: dense becomes faster at M = {slower[0]}.")
        else:
            print(f"{layer}: faster than dense up to M = {points[-1][0]}, the largest tried.")


def _write_csv(outcomes: Sequence["Outcome"], path: Path) -> None:
    from weightpress.sweep.run import Candidate

    with path.open("w", newline="", encoding="utf-8") as file:
        columns = ["kernel", "dtype", "N", "K", "M", *(field.name for field in fields(Candidate))]
        (writer := csv.writer(file)).writerow(columns)
        for outcome in outcomes:
            (N, K), dtype = (
                outcome.case.weight.shape,
                dtype_name(outcome.case.tokens or outcome.case.weight.dtype),
            )
            for row in outcome.candidates:
                cells = (asdict(row) | {"config": _config(row)}).values()
                writer.writerow([outcome.kernel, dtype, N, K, outcome.case.M or "", *cells])


def _conclude(outcomes: Sequence["Outcome"]) -> None:
    whole = [o for o in outcomes if o.error or 0 < o.planned == len(o.candidates)]
    if len(whole) < len(outcomes):
        render.say(f"The budget ran out, with {len(whole)} of {len(outcomes)} cases complete.")
    failed = [o for o in whole if o.error or all(row.error for row in o.candidates)]
    for outcome in failed:
        render.say(f"{outcome.case}: {outcome.error or outcome.candidates[0].error}")
    if failed:
        raise WeightpressError(f"{len(failed)} of {len(outcomes)} cases have no result")


table = typer.Typer(help="Carry tuned configurations to other machines.", no_args_is_help=True)


@table.command("export")
def export_table(
    file: FileFlag,
    gpu: Annotated[str | None, typer.Option(help="Which, if the cache holds several.")] = None,
) -> None:
    """Write the cache's winners as a table."""
    tables.save(tables.export(gpu), file)


@table.command("merge")
def merge_tables(file: FileFlag, sources: FilesFlag) -> None:
    """Write one table with the rows of several. Later ones win."""
    tables.save(tables.merge(sources), file)


@table.command("import")
def import_tables(sources: FilesFlag) -> None:
    """Add tables to the cache, for every later launch on their GPU."""
    added = tables.install(sources)
    render.say(f"Added {len(added) - 1} rows for {added['gpu']}.")
