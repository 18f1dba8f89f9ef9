"""Fills Triton's cache on every core, so that one process need not compile kernel after kernel."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from weightpress.autotune import gpu
from weightpress.autotune.targets import Target
from weightpress.backends import launching_on
from weightpress.errors import WeightpressError
from weightpress.sweep.desks import Compiler
from weightpress.sweep.workers import SECONDS, Worker, compiler_count

# A picklable call that launches kernels on CPU tensors. Its results will be junk.
Rehearsal = Callable[[], object]


class Compiled(NamedTuple):
    kernels: set[str]  # their hashes; some may have been in the cache
    cpu_seconds: float
    errors: list[str]  # of the rehearsals whose kernels are left to their real launch


def precompile(
    rehearsals: Sequence[Rehearsal],
    where: torch.device | Target,
    largest: int = 0,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Compiled:
    """`largest` is the bytes of the largest weight."""
    from weightpress.kernels.common import launch, offline

    if isinstance(where, Target):
        model, target = None, where
    elif launch.describe_driver() == "interpreter":
        return Compiled(set(), 0.0, [])
    else:
        with launching_on(where):
            model, target = gpu.name(where), offline.current_target()
    workers = [Worker(Compiler(target)) for _ in range(compiler_count(0, largest))]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def rehearse(call: Rehearsal) -> Compiled:
        worker = idle.get()
        try:
            kernels, seconds = worker.call(SECONDS["compile"], "rehearse", call, model)
            return Compiled(kernels, seconds, [])
        except WeightpressError as error:
            return Compiled(set(), 0.0, [str(error)])
        finally:
            idle.put(worker)

    done = []
    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            for compiled in threads.map(rehearse, rehearsals):
                done.append(compiled)
                progress(len(done), len(rehearsals))
        finally:
            for worker in workers:
                worker.close()
    return Compiled(
        {kernel for part in done for kernel in part.kernels},
        sum(part.cpu_seconds for part in done),
        [error for part in done for error in part.errors],
    )
