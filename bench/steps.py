"""A step is what a run measures, saves and resumes as one: a case of a part."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from weightpress.autotune.lookup import choose
from weightpress.sweep import cases
from weightpress.sweep.precompile import DryRun

Row = dict[str, Any]
Measurement = Callable[[], Iterable[Row]]


class Setup(NamedTuple):
    device: torch.device
    smoke: bool  # one small case of each part


class Step(NamedTuple):
    part: str
    case: Row
    measure: Measurement
    dry_runs: Sequence[DryRun] = ()
    without_peers: Measurement | None = None  # for a second try, after a crash

    @property
    def key(self) -> str:
        return f"{self.part} {json.dumps(self.case, sort_keys=True)}"


def dry_runs_of(launches: Iterable[cases.Case], whole_space: bool = False) -> list[DryRun]:
    """One for each bucket of M."""
    distinct = {case._replace(M=case.bucket): case for case in launches}
    return [partial(_launch, case, whole_space) for case in distinct.values()]


def _launch(case: cases.Case, whole_space: bool) -> None:
    job, check, _ = cases.build(case, None)
    for config in job.candidates() if whole_space else [choose(job, check)]:
        with suppress(Exception):  # the search reports a candidate that does not compile
            job.run(config)
