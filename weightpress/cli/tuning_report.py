"""What `tune` prints and writes once its sweep has ended."""

import csv
import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from weightpress.cli import render
from weightpress.errors import WeightpressError
from weightpress.formats.base import dtype_name
from weightpress.sweep.outcomes import Candidate, Outcome, speed_ups


def print_json(outcomes: Sequence[Outcome]) -> None:
    rows = [{"kernel": _name(o), **asdict(row)} for o in outcomes for row in o.candidates]
    print(json.dumps({"candidates": rows}, indent=2))


def print_resources(outcomes: Sequence[Outcome]) -> None:
    rows = []
    for outcome in outcomes:
        if outcome.candidates:
            used = [row.registers for row in outcome.candidates if row.registers]
            registers = f"{min(used)} to {max(used)}" if used else ""
            rule = outcome.candidates[0]
            figures = map(str, (rule.registers, rule.spill_bytes, rule.shared_bytes))
            rows.append([str(outcome.case), *_counts(outcome), registers, *figures])
    columns = ["case", "compiled", "unfit", "registers", "rule: registers", "spills", "shared"]
    render.table(columns, rows, numbers_from=1)


def print_times(outcomes: Sequence[Outcome]) -> None:
    rows = []
    for outcome in outcomes:
        if (best := outcome.best) and best.time_us:
            rule_us = outcome.candidates[0].time_us
            gain = f"{rule_us / best.time_us:.2f}" if rule_us else ""
            times = [_time(rule_us), _time(best.time_us), gain, _time(outcome.dense_us)]
            rows.append([str(outcome.case), _config(best), *_counts(outcome), *times])
    columns = ["case", "best", "tried", "dropped", "rule us", "best us", "gain", "dense us"]
    render.table(columns, rows, numbers_from=2)
    for layer, points in speed_ups(outcomes).items():
        if slower := [M for M, speed_up in points if speed_up < 1]:
            print(f"{layer}: dense becomes faster at M = {slower[0]}.")
        else:
            print(f"{layer}: faster than dense up to M = {points[-1][0]}, the largest tried.")


def write_csv(outcomes: Sequence[Outcome], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["kernel", "dtype", "N", "K", "M", *(f.name for f in fields(Candidate))])
        for outcome in outcomes:
            case = outcome.case
            problem = [outcome.kernel, dtype_name(case.dtype), *case.weight.shape, case.M or ""]
            for row in outcome.candidates:
                writer.writerow([*problem, *(asdict(row) | {"config": _config(row)}).values()])


def conclude(outcomes: Sequence[Outcome]) -> None:
    """Say what is left to do, and raise if a case has no candidate that works."""
    whole = [outcome for outcome in outcomes if outcome.complete]
    if len(whole) < len(outcomes):
        render.say(f"The budget ran out, with {len(whole)} of {len(outcomes)} cases complete.")
    failed = [o for o in whole if o.error or all(row.error for row in o.candidates)]
    for outcome in failed:
        render.say(f"{outcome.case}: {outcome.error or outcome.candidates[0].error}")
    if failed:
        raise WeightpressError(f"{len(failed)} of {len(outcomes)} cases have no result")


def _name(outcome: Outcome) -> str:
    case = outcome.case
    name = f"{outcome.kernel} {case.weight._replace(dtype=case.dtype)}"
    return f"{name} M={case.M}" if case.M else name


def _config(row: Candidate) -> str:
    return " ".join(f"{key}={value}" for key, value in row.config.items())


def _time(us: float | None) -> str:
    return f"{us:.1f}" if us else ""


def _counts(outcome: Outcome) -> list[str]:
    """How many candidates were tried, and how many of those dropped."""
    rows = outcome.candidates
    dropped = [row for row in rows if row.error or (row.spill_bytes and not row.time_us)]
    return [f"{len(rows)} of {outcome.planned or '?'}", str(len(dropped))]
