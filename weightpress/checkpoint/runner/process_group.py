"""The processes that share one job: a single one, or the ranks of `torch.distributed`."""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from weightpress.backends import resolve_device
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import BackendError, InputError, WeightpressError

RankResult = TypeVar("RankResult")

_HEARTBEAT = 0.2  # seconds
_SILENCE = timedelta(seconds=60)  # after which a rank counts as dead, though its socket is open


class _HaltedError(WeightpressError):
    """Another rank has failed."""


def launched_as_ranks() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= set(os.environ)


def is_rank_zero() -> bool:
    """Whether this process prints a command's results: rank 0, or the only one."""
    return not launched_as_ranks() or os.environ["RANK"] == "0"


class ProcessGroup:
    """Runs a step on all ranks together, so that the failure of one stops them all."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self._own = self._others = 0  # the progress of this rank, and of all the others
        self._halted = False
        hosts = self.gather(socket.gethostname)
        # The ranks on each machine.
        self.machines = [[r for r, h in enumerate(hosts) if h == x] for x in dict.fromkeys(hosts)]

    def device(self, asked: torch.device | str | None) -> torch.device:
        """This rank's device. Unless `asked` names one, a machine's ranks take its GPUs in turn."""
        if self.size > 1 and asked in (None, "auto", "cuda") and torch.cuda.is_available():
            place = next(ranks.index(self.rank) for ranks in self.machines if self.rank in ranks)
            asked = f"cuda:{place % torch.cuda.device_count()}"
        return resolve_device(asked)

    def advance(self, amount: int) -> int:
        """Add to this rank's progress, and return the sum of all. Raises if a rank has failed."""
        if self._halted:
            raise _HaltedError("another rank has failed")
        self._own += amount
        return self._own + self._others

    def on_rank_zero(self, work: Callable[[], RankResult]) -> RankResult:
        """Run `work` on rank 0, and give every rank its result."""
        results: list[Any] = self.gather(work if self.rank == 0 else lambda: None)
        result: RankResult = results[0]
        return result

    def gather(self, work: Callable[[], RankResult]) -> list[RankResult]:
        """Each rank's result of `work`. If one fails or dies, all raise."""
        self._own = self._others = 0
        if self.size == 1:
            return [work()]
        outcome: list[tuple[Any, bool]] = []  # gets this rank's (result or error, failed)
        outcomes: list[Any] = []  # gets every rank's, from the watching thread
        finished = threading.Event()
        watch = threading.Thread(
            target=self._watch, args=(finished, outcome, outcomes), daemon=True
        )
        watch.start()
        try:
            outcome.append((work(), False))
        except BaseException as error:
            halted = isinstance(error, _HaltedError)
            kind = InputError if isinstance(error, InputError) else WeightpressError
            reason = str(error) if isinstance(error, Exception) else "it was interrupted"
            outcome.append((None if halted else kind(f"rank {self.rank} failed: {reason}"), True))
            finished.set()
            watch.join(None if isinstance(error, Exception) else 5)
            if not halted:
                raise
        finished.set()
        watch.join()
        for result, failed in outcomes:
            if failed and result:
                raise result
        return [result for result, _ in outcomes]

    def _watch(self, finished: threading.Event, outcome: list[Any], outcomes: list[Any]) -> None:
        """Share progress and failures until every rank has finished, then gather the outcomes.

        A dead rank is noticed only in a collective, so an all-reduce runs at every heartbeat.
        """
        try:
            while True:
                ended, own = finished.wait(_HEARTBEAT), self._own
                # Summed over the ranks: progress, how many have ended, and how many have failed.
                sums = torch.tensor([own, ended, ended and outcome[0][1]], device="cpu")
                dist.all_reduce(sums, group=self._group)
                self._others, self._halted = int(sums[0]) - own, bool(sums[2])
                if sums[1] == self.size:
                    break
            gathered: list[Any] = [None] * self.size
            dist.all_gather_object(gathered, outcome[0], group=self._group)
            outcomes += gathered
        except RuntimeError:
            self._halted = True
            outcomes.append((WeightpressError("another rank has died or does not answer"), True))


@contextmanager
def join_process_group(distributed: bool) -> Iterator[ProcessGroup]:
    """This process alone, or with `distributed` all ranks. Starts torch's group if need be."""
    if not distributed:
        yield ProcessGroup()
        return
    if not dist.is_available():
        raise BackendError("this build of torch has no torch.distributed")
    started_here = not dist.is_initialized()
    try:
        if started_here:
            dist.init_process_group("gloo", timeout=10 * _SILENCE)
        group = dist.new_group(backend="gloo", timeout=_SILENCE)
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BackendError(f"the ranks cannot meet: {reason}") from None
    try:
        yield ProcessGroup(group)
    finally:
        with suppress(RuntimeError):
            dist.destroy_process_group(None if started_here else group)


def partition(
    batches: Sequence[Sequence[StoredWeight]], machines: Sequence[Sequence[int]], rank: int
) -> list[StoredWeight]:
    """One rank's share of the weights, balanced by size. Each batch holds the weights of a shard.

    A shard stays on one machine, whose ranks divide it, because network file systems can lose
    writes that two machines make to one page of a file.
    """
    loads = {other: 0 for ranks in machines for other in ranks}
    share = []
    for batch in batches:
        ranks = min(machines, key=lambda ranks: sum(map(loads.__getitem__, ranks)) / len(ranks))
        for weight in batch:
            chosen = min(ranks, key=loads.__getitem__)
            loads[chosen] += weight.spec.nbytes
            if chosen == rank:
                share.append(weight)
    return share
