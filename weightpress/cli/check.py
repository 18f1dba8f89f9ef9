"""Flags and output of `check`. Its work is in weightpress/check.py."""

from collections.abc import Sequence

from weightpress.check import Comparison, check_kernels
from weightpress.cli import terminal
from weightpress.cli.flags import DeviceFlag, JsonFlag
from weightpress.errors import WeightpressError


def check(device: DeviceFlag = None, as_json: JsonFlag = False) -> None:
    """Compare every kernel with its reference here, and print versions for a bug report."""
    with terminal.progress("Checking") as progress:
        versions, comparisons = check_kernels(device, progress)
    failed = [comparison for comparison in comparisons if comparison.problem]
    if as_json:
        checks = [comparison._asdict() for comparison in comparisons]
        terminal.print_json({"ok": not failed, "versions": versions, "checks": checks})
    else:
        _print(versions, comparisons)
    if failed:
        raise WeightpressError(f"{len(failed)} of {len(comparisons)} checks failed")


def _print(versions: dict[str, str], comparisons: Sequence[Comparison]) -> None:
    """The versions, then a row for each format with its first failure, if it has one."""
    for name, version in versions.items():
        print(f"{name}: {version}")
    results = {comparison.format: "ok" for comparison in comparisons}
    for format, operation, weight, problem in comparisons:
        if problem and results[format] == "ok":
            results[format] = f"{operation} {weight}: {problem}"
    terminal.table(["format", "kernels against the reference"], [*map(list, results.items())])
