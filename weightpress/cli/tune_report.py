"""What `tune` prints and writes once its sweep has ended."""

import csv
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from weightpress.cli import terminal
from weightpress.errors import WeightpressError
from weightpress.specs import dtype_name
from weightpress.sweep.results import Candidate, CaseResult, TuneReport, config_text, speed_ups


def print_resources(results: Sequence[CaseResult]) -> None:
    """The table of `--target`, where candidates are compiled but not timed."""
    rows = []
    for result in results:
        if result.candidates:
            used = [row.registers for row in result.candidates if row.registers]
            registers = f"{min(used)} to {max(used)}" if used else ""
            default = result.candidates[0]
            figures = map(str, (default.registers, default.spill_bytes, default.shared_bytes))
            cells = [str(result.case), config_text(default.config), *figures, _occupancy(default)]
            rows.append([*cells, *_counts(result), registers])
    columns = ["case", "default", "registers", "spills", "shared", "occupancy"]
    terminal.table([*columns, "compiled", "unfit", "their registers"], rows, numbers_from=2)


def print_legend(report: TuneReport) -> None:
    occupancy = "the share of a multiprocessor's warp slots that the kernel can fill"
    print()
    terminal.table(
        ["name", "meaning"], [*map(list, report.legend.items()), ["occupancy", occupancy]]
    )


def print_times(results: Sequence[CaseResult]) -> None:
    rows = []
    for result in results:
        if (best := result.best) and best.time_us:
            default_us = result.candidates[0].time_us
            gain = f"{default_us / best.time_us:.2f}" if default_us else ""
            times = [_time(default_us), _time(best.time_us), gain, _time(result.dense_us)]
            rows.append(
                [
                    str(result.case),
                    config_text(best.config),
                    *_counts(result),
                    *times,
                    _occupancy(best),
                ]
            )
    columns = ["case", "best", "tried", "dropped", "default us", "best us", "gain", "dense us"]
    terminal.table([*columns, "occupancy"], rows, numbers_from=2)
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
                cells = asdict(row) | {"config": config_text(row.config)}
                writer.writerow([*problem, *cells.values()])


def conclude(results: Sequence[CaseResult]) -> None:
    """Say what is left to do, and raise if a case has no candidate that works."""
    whole = [result for result in results if result.complete]
    if len(whole) < len(results):
        terminal.say(f"The budget ran out, with {len(whole)} of {len(results)} cases complete.")
    failed = [result for result in results if result.problem]
    for result in failed:
        terminal.say(f"{result.case}: {result.problem}")
    if failed:
        raise WeightpressError(f"{len(failed)} of {len(results)} cases have no result")


def _occupancy(row: Candidate) -> str:
    return "" if row.occupancy is None else f"{row.occupancy:.0%}"


def _time(us: float | None) -> str:
    return f"{us:.1f}" if us else ""


def _counts(result: CaseResult) -> list[str]:
    """The cells that say how many candidates were tried, and how many were dropped."""
    rows = result.candidates
    dropped = [row for row in rows if row.error or (row.spill_bytes and not row.time_us)]
    return [f"{len(rows)} of {result.planned or '?'}", str(len(dropped))]
