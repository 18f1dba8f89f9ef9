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
# Gives a configuration's microseconds, in place of `gpu.time_us`.
Clock = Callable[[Config], float]

WRONG = "its output differs from the reference"
_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class JunkAllocations(TorchFunctionMode):
    """Fills uninitialized tensors with junk, so that a kernel which skips elements fails its check.

    Without it, recycled memory often still holds the previous candidate's right answer.
    """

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


def search(job: Job[Any], check: Checker, clock: Clock | None = None) -> list[Trial]:
    """A trial of every candidate, fastest first. A candidate with wrong output is not timed."""
    trials = [_try(job, check, config, clock) for config in job.candidates()]
    if all(trial.error for trial in trials):
        raise BackendError(f"no configuration of {job.problem.kernel} works: {trials[0].error}")
    return sorted(trials, key=lambda trial: (trial.time_us is None, trial.time_us))


def check_and_time(
    job: Job[Any], check: Checker, config: Config, clock: Clock | None = None
) -> float | None:
    """A candidate's microseconds, or None if its output is wrong."""
    with JunkAllocations():
        if not check(config):
            return None
    return clock(config) if clock else gpu.time_us(lambda: job.run(config))


def _try(job: Job[Any], check: Checker, config: Config, clock: Clock | None) -> Trial:
    try:
        time_us = check_and_time(job, check, config, clock)
    except InputError:
        raise
    except Exception as error:  # a candidate may fail to compile, or not fit this GPU
        return Trial(config, None, f"{type(error).__name__}: {error}")
    return Trial(config, time_us, WRONG if time_us is None else None)
