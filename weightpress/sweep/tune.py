"""`weightpress tune`: compiles, checks and times every candidate, and caches the winners.

Each GPU takes whole cases in turn, and all share one pool of compilers. Every timing is cached as
it is made, so a sweep that is cut short goes on where it stopped.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from weightpress.autotune import store
from weightpress.autotune.search import WRONG
from weightpress.autotune.space import Config
from weightpress.autotune.targets import Target
from weightpress.backends import resolve_device
from weightpress.errors import BackendError
from weightpress.specs import dtype_name
from weightpress.sweep.cases import Case, largest_of_each_bucket
from weightpress.sweep.processes import CompilePool, WorkerError, WorkerProcess
from weightpress.sweep.results import Candidate, CaseResult, config_text
from weightpress.sweep.workers import TimingWorker

_FINALISTS = 3  # the fastest candidates, which are timed again


def timing_workers(device: str | None) -> list[TimingWorker]:
    """A worker for `device`, or by default for every GPU of the current one's model."""
    if (first := resolve_device(device)).type != "cuda":
        raise BackendError(
            "timing needs a GPU. Without one, --target sm_90 compiles the candidates"
        )
    name = torch.cuda.get_device_name
    others = [] if device else [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    return [TimingWorker(d) for d in dict.fromkeys([first, *others]) if name(d) == name(first)]


class Sweep:
    """One run of `tune`, of about `budget` seconds. With a `target` it only compiles."""

    def __init__(
        self,
        cases: Sequence[Case],
        target: Target | None,
        device: str | None,
        budget: float,
        code_folder: Path | None = None,
    ) -> None:
        self._code_folder = code_folder
        self.timers = [] if target else [WorkerProcess(w) for w in timing_workers(device)]
        self._deadline, self._lock = time.monotonic() + budget, threading.Lock()
        self.gpu = ""
        if target is None:
            self.gpu, target = self.timers[0].call("identify")
            if not self.gpu:
                raise BackendError("only a real GPU can time kernels; unset TRITON_INTERPRET")
        self._target: Target = target
        self._results = [CaseResult(case) for case in cases]
        self._deciding = largest_of_each_bucket(cases)
        weight_bytes = max(case.weight.nbytes for case in cases)
        self._compilers = CompilePool(target, weight_bytes, busy_cores=len(self.timers))

    def run(self, progress: Callable[[int, int], object]) -> list[CaseResult]:
        self._progress, waiting = progress, self._results[::-1]
        timers: Sequence[WorkerProcess | None] = self.timers or [None]

        def take_cases(timer: WorkerProcess | None) -> None:
            while True:
                with self._lock:
                    left = self._deadline - time.monotonic()
                    if not waiting or left <= 0:
                        return
                    share = left * min(len(timers) / len(waiting), 1)
                    result = waiting.pop()
                try:
                    self._sweep_case(result, timer, time.monotonic() + share)
                except WorkerError as error:
                    result.error = str(error)

        self._report_progress()
        with ThreadPoolExecutor(len(timers)) as threads:
            try:
                list(threads.map(take_cases, timers))
            finally:  # after an error or Ctrl-C, this also makes the other threads return
                self._deadline = 0
                self._compilers.close()
                for timer in self.timers:
                    timer.close()
        return self._results

    def _report_progress(self) -> None:
        results = self._results
        done = (len(r.candidates) / r.planned if r.planned else bool(r.error) for r in results)
        self._progress(int(100 * sum(done)), 100 * len(results))

    def _sweep_case(self, result: CaseResult, timer: WorkerProcess | None, deadline: float) -> None:
        """Fill in `result`. Candidates compile ahead, while the GPU times them in order."""
        case = result.case
        problem, key, configs = self._compilers.call("describe", case)
        # A table's choice is tried early, and no winner is cached over it before it has been tried.
        tabled = store.tabled(self.gpu, problem) if timer else []
        configs[1:] = sorted(configs[1:], key=lambda config: config not in tabled)
        result.kernel, result.planned = problem.kernel, len(configs)
        cache = store.TrialCache(self.gpu, f"{key} M={case.M}")
        cached = [_parse_candidate(cache.get(c), c) if timer else None for c in configs]
        compiles = [
            None if candidate else self._compilers.submit("compile", case, config)
            for candidate, config in zip(cached, configs, strict=True)
        ]
        tried = False  # one new candidate is always tried, so that every run gets further
        for config, candidate, compiled in zip(configs, cached, compiles, strict=True):
            if compiled and tried and time.monotonic() > min(deadline, self._deadline):
                for later in filter(None, compiles):
                    later.cancel()
            elif compiled:
                tried = True
                candidate, final = self._try(result, config, compiled, timer)
                if timer and final:
                    cache.put(config, asdict(candidate))
            if candidate:
                result.candidates.append(candidate)
                if self._code_folder and candidate.registers is not None:
                    self._save_code(self._code_folder, case, config)
            self._report_progress()
        if timer:
            _choose_best(result, timer, cache)
            seen = [candidate.config for candidate in result.candidates]
            tables_tried = all(config in seen for config in configs if config in tabled)
            if case in self._deciding and tables_tried and result.best and result.best.time_us:
                store.record(self.gpu, key, result.best.config, result.best.time_us)

    def _save_code(self, root: Path, case: Case, config: Config) -> None:
        """Write a candidate's assembly to `root`/CASE/CONFIG/."""
        options = (f"{k}={v}" for k, v in case.format.plain_options.items() if v is not None)
        name = [str(case), dtype_name(case.dtype), *options, case.activations]
        words = " ".join(filter(None, name)), config_text(config)
        folder = root.joinpath(*(re.sub(r"[^\w=.+-]+", "_", part) for part in words))
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in self._compilers.call("machine_code", case, config).items():
            (folder / file).write_text(text, "utf-8")

    def _try(
        self, result: CaseResult, config: Config, compiled: Future[Any], timer: WorkerProcess | None
    ) -> tuple[Candidate, bool]:
        """The candidate's figures, and whether they are final: a transient error is not."""
        case, is_default = result.case, not result.candidates
        try:
            candidate = Candidate(config, **compiled.result())
        except WorkerError as error:
            return Candidate(config, error=str(error)), not error.transient
        if (candidate.shared_bytes or 0) > self._target.shared:
            candidate.error = f"it needs more than the {self._target.shared} bytes of shared memory"
        elif timer and candidate.spill_bytes and not is_default:
            # The default config is timed even if it spills, because it is what runs untuned.
            candidate.error = "it spills registers"
        elif timer:
            timer.call("load", case)  # a failure here is the whole case's
            try:
                candidate.time_us = timer.call("time", case, config)
                candidate.error = WRONG if candidate.time_us is None else None
            except WorkerError as error:
                candidate.error = str(error)
                return candidate, not error.transient
        return candidate, True


def _choose_best(result: CaseResult, timer: WorkerProcess, cache: store.TrialCache) -> None:
    """Re-benchmark the fastest candidates and the default config, and pick the winner."""
    timed = [candidate for candidate in result.candidates if candidate.time_us]
    if not timed:
        return
    finalists = sorted(timed, key=lambda candidate: candidate.time_us or 0)[:_FINALISTS]
    default = result.candidates[0]
    if default in timed and default not in finalists:
        finalists.append(default)
    configs = [candidate.config for candidate in finalists]
    entry = cache.get(configs)
    if not _holds_medians(entry, len(configs)):
        times, dense_us = timer.call("rebenchmark", result.case, configs)
        entry = {"times": times, "dense": dense_us}
        cache.put(configs, entry)
    for candidate, median in zip(finalists, entry["times"], strict=True):
        candidate.time_us = median
    result.best = min(finalists, key=lambda candidate: candidate.time_us or 0)
    result.dense_us = entry["dense"]


def _holds_medians(entry: dict[str, Any], count: int) -> bool:
    """Whether an entry of the cache is a well-formed re-benchmark of `count` candidates."""
    match entry:
        case {"times": [*times], "dense": float() | None}:
            return len(times) == count and all(map(_is_time, times))
    return False


def _is_time(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < math.inf


def _parse_candidate(entry: dict[str, Any], config: Config) -> Candidate | None:
    """The candidate in an entry of the cache, or None if the entry is missing or malformed."""
    if entry.keys() != asdict(Candidate(config)).keys() or entry["config"] != config:
        return None
    counts = (entry["registers"], entry["spill_bytes"], entry["shared_bytes"])
    counted = all(isinstance(count, int | None) for count in counts)
    counted &= isinstance(entry["occupancy"], float | None)
    timed = _is_time(entry["time_us"]) and entry["error"] is None
    failed = isinstance(entry["error"], str) and entry["time_us"] is None
    return replace(Candidate(**entry), config=config) if counted and (timed or failed) else None
