"""The methods that a sweep calls in its child processes: compiling, checking and timing."""

import os
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch

from weightpress.autotune import gpu, store
from weightpress.autotune.search import check_and_time
from weightpress.autotune.space import Config, Problem
from weightpress.autotune.targets import Target, occupancy
from weightpress.sweep.cases import Case, CaseJob, build
from weightpress.sweep.catalog import Catalog

_ROUNDS = 5


class Worker:
    """Lives in a child process. It keeps the last case's job, since candidates come in a row."""

    device: torch.device | None = None
    _last: tuple[Case, CaseJob] | None = None

    def start(self) -> None:
        """Set up the new process, before any other call."""
        os.environ.pop("WEIGHTPRESS_AUTOTUNE", None)

    def _build(self, case: Case) -> CaseJob:
        if self._last is None or self._last[0] != case:
            self._last = None  # free the last case's tensors before allocating the next
            self._last = case, build(case, self.device)
        return self._last[1]


class CompileWorker(Worker):
    """Compiles for a target, without a GPU. The code reaches other processes by Triton's cache."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def start(self) -> None:
        super().start()
        os.environ.pop("TRITON_INTERPRET", None)
        torch.set_num_threads(1)

    def describe(self, case: Case) -> tuple[Problem, str, list[Config]]:
        """The case's problem, its key in the tuning cache, and its candidates."""
        from weightpress.kernels.common import offline

        with offline.compiling(self.target):
            job = self._build(case).job
            return job.problem, store.cache_key(job), job.candidates()

    def compile(self, case: Case, config: Config) -> dict[str, float | None]:
        """A candidate's use of the GPU: for each figure, the worst among its kernels."""
        from weightpress.kernels.common import offline

        with offline.compiling(self.target) as kernels:
            self._build(case).job.run(config)
        used = [offline.resources(kernel) for kernel in kernels]
        filled = (
            occupancy(self.target, kernel.metadata.num_warps, own.registers, own.shared_bytes)
            for kernel, own in zip(kernels, used, strict=True)
        )
        worst = zip(offline.Resources._fields, map(max, zip(*used, strict=True)), strict=True)
        return {**dict(worst), "occupancy": min((f for f in filled if f is not None), default=None)}

    def machine_code(self, case: Case, config: Config) -> dict[str, str]:
        """The assembly of each kernel that a candidate launches, by a name for its file."""
        from weightpress.kernels.common import offline

        with offline.compiling(self.target) as kernels:
            self._build(case).job.run(config)
        return {
            f"{number}-{kernel.name.strip('_')}.{suffix}": text
            for number, kernel in enumerate(kernels)
            for suffix, text in offline.machine_code(kernel).items()
        }

    def precompile(self, run: Callable[[], object], gpu_name: str | None) -> tuple[set[str], float]:
        """Compile what `run` would launch on that GPU. Returns kernel hashes and CPU seconds."""
        from weightpress.kernels.common import offline

        gpu.compiling_for, before = gpu_name, sum(os.times()[:4])
        with offline.compiling(self.target) as kernels:
            run()
        for kernel in kernels:
            offline.build_launcher(kernel)
        return {kernel.hash for kernel in kernels}, sum(os.times()[:4]) - before

    def catalog(self) -> Catalog:
        from weightpress.kernels.common import offline

        with offline.compiling(self.target):
            return Catalog()


class TimingWorker(Worker):
    """Checks and times candidates on one GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def start(self) -> None:
        super().start()
        torch.cuda.set_device(self.device)

    def identify(self) -> tuple[str | None, Target]:
        """The GPU's name, and the target to compile for."""
        from weightpress.kernels.common import offline

        assert self.device is not None
        return gpu.name(self.device), offline.current_target()

    def load(self, case: Case) -> None:
        """Make the case's tensors, so that doing so is not charged to its first candidate."""
        self._build(case)

    def time(self, case: Case, config: Config) -> float | None:
        """A candidate's microseconds, or None if its output is wrong."""
        job, check, _ = self._build(case)
        return check_and_time(job, check, config)

    def rebenchmark(
        self, case: Case, configs: Sequence[Config]
    ) -> tuple[list[float], float | None]:
        """Time the configs and the dense matmul in alternating rounds, and return the medians."""
        job, _, dense = self._build(case)
        calls: list[Callable[[], object]] = [partial(job.run, config) for config in configs]
        if dense:
            with suppress(RuntimeError):  # torch has no grouped matmul for some GPUs and dtypes
                dense()
                calls.append(dense)
        rounds = [[gpu.time_us(call) for call in calls] for _ in range(_ROUNDS)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        return medians[: len(configs)], medians[-1] if len(calls) > len(configs) else None
