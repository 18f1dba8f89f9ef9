"""A step is the unit that a run measures, saves and resumes: one case of a part of the run."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from weightpress.autotune.lookup import choose
from weightpress.specs import Spec
from weightpress.sweep import cases
from weightpress.sweep.precompile import DryRun

Row = dict[str, Any]
Measurement = Callable[[], Iterable[Row]]

_DRY_ROWS = 256


class Setup(NamedTuple):
    device: torch.device
    smoke: bool  # one small case of each part


class Step(NamedTuple):
    part: str
    case: Row
    measure: Measurement
    dry_runs: Sequence[DryRun] = ()
    without_peers: Measurement | None = None  # the second try, after an exception or a crash
    warm_up: Callable[[], object] | None = None  # fills the peers' caches of compiled kernels

    @property
    def key(self) -> str:
        return f"{self.part} {json.dumps(self.case, sort_keys=True)}"


def dry_runs_of(launches: Iterable[cases.Case], whole_space: bool = False) -> list[DryRun]:
    """A dry run for each bucket of M, which compiles the chosen config or the `whole_space`."""
    distinct = {case._replace(M=case.bucket): case for case in launches}
    return [partial(_launch, case, whole_space) for case in distinct.values()]


def _launch(case: cases.Case, whole_space: bool) -> None:
    N, K = case.weight.shape
    if case.operation == "matmul" or N <= _DRY_ROWS:
        job, check, _ = cases.build(case, None)
    else:  # the same kernels serve fewer rows, which a CPU encodes much sooner
        job, check, _ = cases.build(case._replace(weight=Spec((_DRY_ROWS, K), case.dtype)), None)
        job = replace(job, problem=job.problem._replace(N=N))
    for config in job.candidates() if whole_space else [choose(job, check)]:
        with suppress(Exception):  # the search reports a candidate that does not compile
            job.run(config)
