"""Checks and times every candidate of a job."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from weightpress.autotune import gpu
from weightpress.autotune.space import Config, Job
from weightpress.errors import BackendError, InputError

# Runs the job under a configuration and says whether the output is right.
Checker = Callable[[Config], bool]

WRONG = "its output differs from the reference"
_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class JunkAllocations(TorchFunctionMode):
    """Fills new tensors with junk. Recycled memory often still holds the right answer."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATORS and result.numel():
            result.untyped_storage().fill_(0xA5)
        return result


class Trial(NamedTuple):
    config: Config
    time_us: float | None
    error: str | None


def search(job: Job[Any], check: Checker) -> list[Trial]:
    """Every candidate's outcome, fastest first. Only those with the right output are timed."""
    trials = [_try(job, check, config) for config in job.candidates()]
    if all(trial.error for trial in trials):
        raise BackendError(f"no configuration of {job.problem.kernel} works: {trials[0].error}")
    return sorted(trials, key=lambda trial: (trial.time_us is None, trial.time_us))


def attempt(job: Job[Any], check: Checker, config: Config) -> float | None:
    """Its time, or None if its output is wrong."""
    with JunkAllocations():
        if not check(config):
            return None
    return gpu.time_us(lambda: job.run(config))


def _try(job: Job[Any], check: Checker, config: Config) -> Trial:
    try:
        time_us = attempt(job, check, config)
    except InputError:
        raise
    except Exception as error:  # a candidate may fail to compile, or not fit this GPU
        return Trial(config, None, f"{type(error).__name__}: {error}")
    return Trial(config, time_us, WRONG if time_us is None else None)
