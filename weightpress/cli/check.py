"""The command `check`."""

import json
from collections.abc import Sequence

from weightpress.cli import render
from weightpress.cli.flags import DeviceFlag, JsonFlag
from weightpress.errors import WeightpressError
from weightpress.selftest import Outcome, self_test


def check(device: DeviceFlag = None, as_json: JsonFlag = False) -> None:
    """Compare every kernel with its reference here, and print versions for a bug report."""
    with render.progress("Checking") as progress:
        versions, outcomes = self_test(device, progress)
    failed = [outcome for outcome in outcomes if outcome.problem]
    if as_json:
        checks = [outcome._asdict() for outcome in outcomes]
        print(json.dumps({"ok": not failed, "versions": versions, "checks": checks}, indent=2))
    else:
        _print(versions, outcomes)
    if failed:
        raise WeightpressError(f"{len(failed)} of {len(outcomes)} checks failed")


def _print(versions: dict[str, str], outcomes: Sequence[Outcome]) -> None:
    """A format's row shows its first failure."""
    for name, version in versions.items():
        print(f"{name}: {version}")
    results = {outcome.format: "ok" for outcome in outcomes}
    for format, operation, weight, problem in outcomes:
        if problem and results[format] == "ok":
            results[format] = f"{operation} {weight}: {problem}"
    render.table(["format", "kernels against the reference"], [*map(list, results.items())])
