"""What a kernel tells the tuner: its problem, its search space and its default config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Generic, NamedTuple, TypeVar

import torch

Config = Mapping[str, int]
Result = TypeVar("Result")


class Problem(NamedTuple):
    """Everything about a call that the best configuration may depend on."""

    kernel: str  # with the options that change its code, such as "int4.encode.g128"
    dtype: torch.dtype
    N: int
    K: int
    M: int = 0  # rows of activations; codecs have none


@dataclass(frozen=True)
class Job(Generic[Result]):
    """One call, ready to run under any configuration of its search space."""

    problem: Problem
    device: torch.device
    default_config: Config  # the default heuristic's choice, for when no timing is on record
    space: Callable[[], Sequence[Config]]
    run: Callable[[Config], Result]
    sources: Sequence[Any]  # its jit functions; editing one makes the cached timings stale

    def candidates(self) -> list[Config]:
        """The search space, with the default config first."""
        others = [config for config in self.space() if config != self.default_config]
        return [self.default_config, *others]


def combinations(**values: Sequence[int]) -> list[Config]:
    """Every way to pick one value for each name."""
    return [dict(zip(values, picked, strict=True)) for picked in product(*values.values())]


def chain(
    first: Job[Any], second: Job[Any], run: Callable[[Config, Config], Result]
) -> Job[Result]:
    """Two jobs as one, run by `run`. The search space varies one job's config at a time.

    A joint config has the first job's keys as "0.KEY", and the second's as "1.KEY".
    """

    def join(*configs: Config) -> Config:
        return {f"{i}.{key}": value for i, c in enumerate(configs) for key, value in c.items()}

    def split(config: Config, i: int) -> Config:
        return {key[2:]: value for key, value in config.items() if key.startswith(f"{i}.")}

    def space() -> list[Config]:
        varied = [join(config, second.default_config) for config in first.space()]
        return varied + [join(first.default_config, config) for config in second.space()]

    wider = max(first.problem, second.problem, key=lambda problem: problem.dtype.itemsize)
    return Job(
        wider._replace(kernel=f"{first.problem.kernel}+{second.problem.kernel}"),
        first.device,
        join(first.default_config, second.default_config),
        space,
        lambda config: run(split(config, 0), split(config, 1)),
        [*first.sources, *second.sources],
    )
