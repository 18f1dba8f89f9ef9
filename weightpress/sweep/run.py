"""Runs a sweep. Each GPU takes whole cases in turn, and all share the compilers."""

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from weightpress.autotune import store
from weightpress.autotune.search import WRONG
from weightpress.autotune.space import Config
from weightpress.autotune.targets import Target
from weightpress.errors import BackendError
from weightpress.sweep.cases import Case, leading
from weightpress.sweep.desks import Compiler, Timer
from weightpress.sweep.workers import CallError, Worker

SECONDS = {"compile": 300.0, "load": 600.0, "time": 60.0}  # after which a call has hung
_LEADERS = 3


@dataclass
class Candidate:
    config: Config
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    time_us: float | None = None
    error: str | None = None


@dataclass
class Outcome:
    """The rule is the first candidate. Some are missing if the budget ran out."""

    case: Case
    kernel: str = ""
    planned: int = 0
    candidates: list[Candidate] = field(default_factory=list)
    best: Candidate | None = None
    dense_us: float | None = None
    error: str | None = None


def timers_of(device: torch.device, alone: bool) -> list[Timer]:
    """Every GPU of this one's model, unless it is to work `alone`."""
    name = torch.cuda.get_device_name
    others = [] if alone else [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    return [Timer(d) for d in dict.fromkeys([device, *others]) if name(d) == name(device)]


class Sweep:
    """With a `target` it only compiles, and keeps nothing. `largest` is a weight's bytes."""

    def __init__(
        self, target: Target | None, timers: Sequence[Timer], budget: float, largest: int
    ) -> None:
        self._deadline, self._lock = time.monotonic() + budget, threading.Lock()
        self._timers, self._compilers = [Worker(timer) for timer in timers], list[Worker]()
        self.gpu = ""
        if target is None:
            self.gpu, target = self._timers[0].call(SECONDS["load"], "identify")
            if not self.gpu:
                raise BackendError("only a real GPU can time kernels; unset TRITON_INTERPRET")
        self.target: Target = target
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (8 * largest + 10**9)
        for _ in range(max(min(max(cores - len(timers), 2), 16, room), 1)):
            self._compilers.append(Worker(Compiler(target)))
            self._idle.put(self._compilers[-1])
        self._pool = ThreadPoolExecutor(len(self._compilers))

    def run(self, cases: Sequence[Case], progress: Callable[[float, int], object]) -> list[Outcome]:
        outcomes, kept = [Outcome(case) for case in cases], set(leading(cases))
        waiting = outcomes[::-1]
        lanes: Sequence[Worker | None] = self._timers or [None]

        def advance() -> None:
            done = (len(o.candidates) / o.planned if o.planned else bool(o.error) for o in outcomes)
            progress(sum(done), len(outcomes))

        def work(timer: Worker | None) -> None:
            while True:
                with self._lock:
                    left = self._deadline - time.monotonic()
                    if not waiting or left <= 0:
                        return
                    share, outcome = left * min(len(lanes) / len(waiting), 1), waiting.pop()
                try:
                    self._sweep(
                        outcome, timer, time.monotonic() + share, outcome.case in kept, advance
                    )
                except CallError as error:
                    outcome.error = str(error)

        advance()
        with ThreadPoolExecutor(len(lanes)) as threads:
            try:
                for lane in [threads.submit(work, timer) for timer in lanes]:
                    lane.result()
            finally:
                self._deadline = 0
                for worker in (*self._timers, *self._compilers):
                    worker.close()
        self._pool.shutdown(cancel_futures=True)
        return outcomes

    def _compiler(self, method: str, *arguments: Any) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(SECONDS["compile"], method, *arguments)
        finally:
            self._idle.put(worker)

    def _sweep(
        self,
        outcome: Outcome,
        timer: Worker | None,
        until: float,
        keep: bool,
        advance: Callable[[], None],
    ) -> None:
        case = outcome.case
        problem, key, configs = self._compiler("describe", case)
        # What a table has chosen comes early, and no winner replaces it unless it has been tried.
        tabled = store.tabled(self.gpu, problem) if timer else []
        configs[1:] = sorted(configs[1:], key=lambda config: config not in tabled)
        outcome.kernel, chosen = problem.kernel, [config for config in configs if config in tabled]
        outcome.planned, rows = len(configs), store.Rows(self.gpu, f"{key} M={case.M}")
        known = [_recalled(rows.get(config), config) if timer else None for config in configs]
        compiles = [
            None if row else self._pool.submit(self._compiler, "compile", case, config)
            for row, config in zip(known, configs, strict=True)
        ]
        tried = False  # so that every run gets further, whatever the budget
        for config, row, compiled in zip(configs, known, compiles, strict=True):
            if compiled and tried and time.monotonic() > min(until, self._deadline):
                for later in filter(None, compiles):
                    later.cancel()
            elif compiled:
                tried, row, lasting = True, Candidate(config), True
                try:
                    vars(row).update(compiled.result())
                    row.error = self._unfit(row, bool(timer) and config != configs[0])
                except CallError as error:
                    row.error, lasting = str(error), error.lasting
                if timer and not row.error:
                    timer.call(SECONDS["load"], "load", case)
                    try:
                        row.time_us = timer.call(SECONDS["time"], "time", case, config)
                        row.error = WRONG if row.time_us is None else None
                    except CallError as error:
                        row.error, lasting = str(error), error.lasting
                if timer and lasting:
                    rows.put(config, asdict(row))
            outcome.candidates += [row] if row else []
            advance()
        if timer:
            self._decide(outcome, timer, rows)
            keep &= all(config in [row.config for row in outcome.candidates] for config in chosen)
            if keep and outcome.best and outcome.best.time_us:
                store.record(self.gpu, key, outcome.best.config, outcome.best.time_us)

    def _unfit(self, row: Candidate, strict: bool) -> str | None:
        """The rule is timed even if it spills, because it is what would run otherwise."""
        if (row.shared_bytes or 0) > self.target.shared:
            return f"it needs more than the {self.target.shared} bytes of shared memory"
        return "it spills registers" if strict and row.spill_bytes else None

    def _decide(self, outcome: Outcome, timer: Worker, rows: store.Rows) -> None:
        """The leaders, and the rule, are timed again in alternation."""
        timed = [row for row in outcome.candidates if row.time_us]
        if not timed:
            return
        field = sorted(timed, key=lambda row: row.time_us or 0)[:_LEADERS]
        field += [row for row in outcome.candidates[:1] if row in timed and row not in field]
        configs = [row.config for row in field]
        match rows.get(configs):
            case {"times": [*times], "dense": float() | None as dense} if len(times) == len(
                field
            ) and all(map(_is_time, times)):
                pass
            case _:
                times, dense = timer.call(SECONDS["load"], "race", outcome.case, configs)
                rows.put(configs, {"times": times, "dense": dense})
        for row, median in zip(field, times, strict=True):
            row.time_us = median
        outcome.best, outcome.dense_us = field[times.index(min(times))], dense


def _is_time(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < float("inf")


def _recalled(row: dict[str, Any], config: Config) -> Candidate | None:
    """What is malformed was never recorded."""
    if row.keys() != asdict(Candidate(config)).keys() or row["config"] != config:
        return None
    counts = all(
        isinstance(row[k], int | None) for k in ("registers", "spill_bytes", "shared_bytes")
    )
    timed = _is_time(row["time_us"]) and row["error"] is None
    failed = isinstance(row["error"], str) and row["time_us"] is None
    return Candidate(**row) if counts and (timed or failed) else None
