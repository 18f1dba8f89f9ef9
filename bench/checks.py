"""The steps that check results and time nothing: `weightpress check`, and the kernels' tests."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from bench.results import ROOT
from bench.steps import Row, Setup, Step
from weightpress.check import Check, all_checks


def _compare(check: Check, setup: Setup) -> Iterator[Row]:
    comparisons = check.run(setup.device)
    problems = [f"{c.format} {c.operation}: {c.problem}" for c in comparisons if c.problem]
    yield {"comparisons": len(comparisons), "error": "; ".join(problems) or None}


def check_steps(setup: Setup, default: bool) -> list[Step]:
    """The checks of the formats with their default options, or if not `default` all the others."""
    checks = [check for check in all_checks() if check.default == default]
    return [
        Step("check", {"subject": check.subject}, partial(_compare, check, setup), [check.dry_run])
        for check in (checks[:1] if setup.smoke else checks)
    ]


def _pytest(*arguments: str) -> Iterator[Row]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    run = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if run.returncode:
        print(run.stdout)
    yield {"error" if run.returncode else "summary": run.stdout.strip().rpartition("\n")[2] or "?"}


def stress_steps(setup: Setup) -> list[Step]:
    """The tests of split-K under streams and CUDA graphs, where a data race would show."""
    path = "tests/matmul/test_streams.py"
    return [Step("stress", {"file": path}, partial(_pytest, path))]


def test_steps(setup: Setup, part: str, folder: str) -> list[Step]:
    flags = ["-n", "auto", "--maxprocesses", "14"] if importlib.util.find_spec("xdist") else []
    flags = ["--collect-only"] if setup.smoke else flags
    return [Step(part, {"file": folder}, partial(_pytest, folder, *flags))]
