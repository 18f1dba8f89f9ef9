"""How the processes of one calibration talk. Each runs its own samples, and solves some layers."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

import torch

Value = TypeVar("Value")
Task = TypeVar("Task")


class Ranks:
    """A process that works alone. With several, all must make the same calls in the same order."""

    rank, size = 0, 1

    def exchange(self, value: Value) -> list[Value]:
        """Every rank's value."""
        return [value]

    def add_up(self, *tensors: torch.Tensor) -> None:
        """Replace each tensor with its sum over the ranks."""

    def ask(self, rank: int, work: Callable[[], Value]) -> Value:
        """Run `work` on one rank, and give all its result."""
        return self.exchange([work()] if rank == self.rank else [])[rank][0]

    def share(self, tasks: Iterable[Task], work: Callable[[Task], Value]) -> list[Value]:
        """The result of each task, which the ranks take in turn. Each holds one task at a time."""
        tasks, results = iter(tasks), list[Value]()
        while turn := [
            [t] if i == self.rank else [] for i, t in enumerate(islice(tasks, self.size))
        ]:
            done = [work(task) for own in turn for task in own]
            del turn
            results += [result for each in self.exchange(done) for result in each]
        return results
