"""Runs a sweep. Each GPU takes whole cases in turn, and all share the compilers."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import torch

from weightpress.autotune import store
from weightpress.autotune.search import WRONG
from weightpress.autotune.space import Config
from weightpress.autotune.targets import Target
from weightpress.errors import BackendError
from weightpress.sweep.cases import Case, leading
from weightpress.sweep.desks import Compiler, Timer
from weightpress.sweep.outcomes import Candidate, Outcome
from weightpress.sweep.workers import SECONDS, CallError, Worker, compiler_count

_LEADERS = 3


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
        self._timers = [Worker(timer) for timer in timers]
        self.gpu = ""
        if target is None:
            self.gpu, target = self._timers[0].call(SECONDS["load"], "identify")
            if not self.gpu:
                raise BackendError("only a real GPU can time kernels; unset TRITON_INTERPRET")
        self.target: Target = target
        count = compiler_count(len(timers), largest)
        self._compilers = [Worker(Compiler(target)) for _ in range(count)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for compiler in self._compilers:
            self._idle.put(compiler)
        self._pool = ThreadPoolExecutor(len(self._compilers))

    def run(self, cases: Sequence[Case], progress: Callable[[float, int], object]) -> list[Outcome]:
        outcomes, kept = [Outcome(case) for case in cases], leading(cases)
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
                    share = left * min(len(lanes) / len(waiting), 1)
                    outcome = waiting.pop()
                until = time.monotonic() + share
                try:
                    self._sweep(outcome, timer, until, outcome.case in kept, advance)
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
        outcome.kernel, outcome.planned = problem.kernel, len(configs)
        rows = store.Rows(self.gpu, f"{key} M={case.M}")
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
                tried = True
                row, lasting = self._try(case, config, compiled, timer, config == configs[0])
                if timer and lasting:
                    rows.put(config, asdict(row))
            if row:
                outcome.candidates.append(row)
            advance()
        if timer:
            self._decide(outcome, timer, rows)
            seen = [row.config for row in outcome.candidates]
            keep &= all(config in seen for config in configs if config in tabled)
            if keep and outcome.best and outcome.best.time_us:
                store.record(self.gpu, key, outcome.best.config, outcome.best.time_us)

    def _try(
        self,
        case: Case,
        config: Config,
        compiled: Future[dict[str, int]],
        timer: Worker | None,
        is_rule: bool,
    ) -> tuple[Candidate, bool]:
        """The candidate, and whether another try would end alike."""
        try:
            resources: dict[str, Any] = compiled.result()
        except CallError as error:
            return Candidate(config, error=str(error)), error.lasting
        row = Candidate(config, **resources)
        row.error = self._unfit(row, strict=bool(timer) and not is_rule)
        if timer and not row.error:
            timer.call(SECONDS["load"], "load", case)  # a failure here is the whole case's
            try:
                row.time_us = timer.call(SECONDS["time"], "time", case, config)
                row.error = WRONG if row.time_us is None else None
            except CallError as error:
                row.error = str(error)
                return row, error.lasting
        return row, True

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
        leaders = sorted(timed, key=lambda row: row.time_us or 0)[:_LEADERS]
        rule = outcome.candidates[0]
        if rule in timed and rule not in leaders:
            leaders.append(rule)
        configs = [row.config for row in leaders]
        race = rows.get(configs)
        if not _is_race(race, len(leaders)):
            times, dense = timer.call(SECONDS["load"], "race", outcome.case, configs)
            race = {"times": times, "dense": dense}
            rows.put(configs, race)
        for row, median in zip(leaders, race["times"], strict=True):
            row.time_us = median
        outcome.best = min(leaders, key=lambda row: row.time_us or 0)
        outcome.dense_us = race["dense"]


def _is_time(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < float("inf")


def _is_race(row: dict[str, Any], count: int) -> bool:
    match row:
        case {"times": [*times], "dense": float() | None}:
            return len(times) == count and all(map(_is_time, times))
    return False


def _recalled(row: dict[str, Any], config: Config) -> Candidate | None:
    """What is malformed was never recorded."""
    if row.keys() != asdict(Candidate(config)).keys() or row["config"] != config:
        return None
    counts = (row["registers"], row["spill_bytes"], row["shared_bytes"])
    counted = all(isinstance(count, int | None) for count in counts)
    timed = _is_time(row["time_us"]) and row["error"] is None
    failed = isinstance(row["error"], str) and row["time_us"] is None
    return Candidate(**row) if counted and (timed or failed) else None
