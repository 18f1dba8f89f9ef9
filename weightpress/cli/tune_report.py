"""What `tune` prints and writes once its sweep has ended."""

import csv
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from weightpress.cli import terminal
from weightpress.errors import WeightpressError
from weightpress.specs import dtype_name
from weightpress.sweep.results import Candidate, CaseResult, speed_ups


def print_json(results: Sequence[CaseResult]) -> None:
    rows = [{"kernel": _name(r), **asdict(row)} for r in results for row in r.candidates]
    terminal.print_json({"candidates": rows})


def print_resources(results: Sequence[CaseResult]) -> None:
    """The table of `--target`, where candidates are compiled but not timed."""
    rows = []
    for result in results:
        if result.candidates:
            used = [row.registers for row in result.candidates if row.registers]
            registers = f"{min(used)} to {max(used)}" if used else ""
            default = result.candidates[0]
            figures = map(str, (default.registers, default.spill_bytes, default.shared_bytes))
            rows.append([str(result.case), *_counts(result), registers, *figures])
    columns = ["case", "compiled", "unfit", "registers", "default: registers", "spills", "shared"]
    terminal.table(columns, rows, numbers_from=1)


def print_times(results: Sequence[CaseResult]) -> None:
    rows = []
    for result in results:
        if (best := result.best) and best.time_us:
            default_us = result.candidates[0].time_us
            gain = f"{default_us / best.time_us:.2f}" if default_us else ""
            times = [_time(default_us), _time(best.time_us), gain, _time(result.dense_us)]
            rows.append([str(result.case), _config(best), *_counts(result), *times])
    columns = ["case", "best", "tried", "dropped", "default us", "best us", "gain", "dense us"]
    terminal.table(columns, rows, numbers_from=2)
    for layer, points in speed_ups(results).items():
        if slower := [M for M, speed_up in points if speed_up < 1]:
            print(f"{layer}: dense becomes faster at M = {slower[0]}.")
        else:
            print(f"{layer}: faster than dense up to M = {points[-1][0]}, the largest tried.")


def write_csv(results: Sequence[CaseResult], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["kernel", "dtype", "N", "K", "M", *(f.name for f in fields(Candidate))])
        for result in results:
            case = result.case
            problem = [result.kernel, dtype_name(case.dtype), *case.weight.shape, case.M or ""]
            for row in result.candidates:
                writer.writerow([*problem, *(asdict(row) | {"config": _config(row)}).values()])


def conclude(results: Sequence[CaseResult]) -> None:
    """Say what is left to do, and raise if a case has no candidate that works."""
    whole = [result for result in results if result.complete]
    if len(whole) < len(results):
        terminal.say(f"The budget ran out, with {len(whole)} of {len(results)} cases complete.")
    failed = [r for r in whole if r.error or all(row.error for row in r.candidates)]
    for result in failed:
        terminal.say(f"{result.case}: {result.error or result.candidates[0].error}")
    if failed:
        raise WeightpressError(f"{len(failed)} of {len(results)} cases have no result")


def _name(result: CaseResult) -> str:
    case = result.case
    name = f"{result.kernel} {case.weight._replace(dtype=case.dtype)}"
    return f"{name} M={case.M}" if case.M else name


def _config(row: Candidate) -> str:
    return " ".join(f"{key}={value}" for key, value in row.config.items())


def _time(us: float | None) -> str:
    return f"{us:.1f}" if us else ""


def _counts(result: CaseResult) -> list[str]:
    """The cells that say how many candidates were tried, and how many were dropped."""
    rows = result.candidates
    dropped = [row for row in rows if row.error or (row.spill_bytes and not row.time_us)]
    return [f"{len(rows)} of {result.planned or '?'}", str(len(dropped))]
