"""What runs inside a sweep's worker processes."""

import os
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch

from weightpress.autotune import gpu, store
from weightpress.autotune.search import attempt
from weightpress.autotune.space import Config, Problem
from weightpress.autotune.targets import Target
from weightpress.sweep.cases import Built, Case, build

_ROUNDS = 5


class Desk:
    """The calls that a worker serves. It keeps the last case, whose candidates come in a row."""

    device: torch.device | None = None
    _last: tuple[Case, Built] | None = None

    def enter(self) -> None:
        """The first call in the new process."""

    def _built(self, case: Case) -> Built:
        if self._last is None or self._last[0] != case:
            self._last = None  # so that two are never in memory
            self._last = case, build(case, self.device)
        return self._last[1]


class Compiler(Desk):
    def __init__(self, target: Target) -> None:
        self.target = target

    def enter(self) -> None:
        os.environ.pop("TRITON_INTERPRET", None)
        torch.set_num_threads(1)

    def describe(self, case: Case) -> tuple[Problem, str, list[Config]]:
        """The problem, its key in the cache, and its candidates."""
        from weightpress.kernels.common import offline

        with offline.compiling(self.target):
            job = self._built(case).job
            return job.problem, store.cache_key(job), job.candidates()

    def compile(self, case: Case, config: Config) -> dict[str, int]:
        """The most that any kernel of the job needs. Triton's cache passes the code on."""
        from weightpress.kernels.common import offline

        with offline.compiling(self.target) as kernels:
            self._built(case).job.run(config)
        columns = zip(*map(offline.resources, kernels), strict=True)
        return dict(zip(offline.Resources._fields, map(max, columns), strict=True))

    def rehearse(self, call: Callable[[], object], model: str | None) -> tuple[set[str], float]:
        """Compile what `call` would launch on that GPU. Gives their hashes, and CPU seconds."""
        from weightpress.kernels.common import offline

        os.environ.pop("WEIGHTPRESS_AUTOTUNE", None)
        gpu.compiling_for, before = model, sum(os.times()[:4])
        with offline.compiling(self.target) as kernels:
            call()
        for kernel in kernels:
            offline.build_launcher(kernel)
        return {kernel.hash for kernel in kernels}, sum(os.times()[:4]) - before


class Timer(Desk):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def enter(self) -> None:
        os.environ.pop("WEIGHTPRESS_AUTOTUNE", None)
        torch.cuda.set_device(self.device)

    def identify(self) -> tuple[str | None, Target]:
        from weightpress.kernels.common import offline

        assert self.device is not None
        return gpu.name(self.device), offline.current_target()

    def load(self, case: Case) -> None:
        self._built(case)

    def time(self, case: Case, config: Config) -> float | None:
        """None if its output is wrong."""
        job, check, _ = self._built(case)
        return attempt(job, check, config)

    def race(self, case: Case, configs: Sequence[Config]) -> tuple[list[float], float | None]:
        """Their medians over rounds in alternation, and that of the dense matmul."""
        job, _, dense = self._built(case)
        calls: list[Callable[[], object]] = [partial(job.run, config) for config in configs]
        if dense:
            with suppress(RuntimeError):  # torch has no grouped matmul for some GPUs and dtypes
                dense()
                calls.append(dense)
        rounds = [[gpu.time_us(call) for call in calls] for _ in range(_ROUNDS)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        return medians[: len(configs)], medians[-1] if len(calls) > len(configs) else None
