"""Fills Triton's cache on every core, so that one process need not compile kernel after kernel."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import torch

from weightpress.autotune import gpu
from weightpress.autotune.targets import Target
from weightpress.backends import launching_on
from weightpress.errors import WeightpressError
from weightpress.sweep.processes import CompilePool

# A picklable call that launches kernels on CPU tensors. Its launches only compile, so its results
# are junk.
DryRun = Callable[[], object]


class Precompiled(NamedTuple):
    kernels: set[str]  # their hashes, including those that Triton's cache already had
    cpu_seconds: float
    errors: list[str]  # of the dry runs that failed; their kernels compile at the real launch


def precompile(
    dry_runs: Sequence[DryRun],
    where: torch.device | Target,
    weight_bytes: int = 0,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Precompiled:
    """Compile the kernels of each dry run. `weight_bytes` is the size of the largest weight."""
    from weightpress.kernels.common import launch, offline

    if isinstance(where, Target):
        gpu_name, target = None, where
    elif launch.describe_driver() == "interpreter":
        return Precompiled(set(), 0.0, [])
    else:
        with launching_on(where):
            gpu_name, target = gpu.name(where), offline.current_target()
    kernels, cpu_seconds, errors = set(), 0.0, []
    with closing(CompilePool(target, weight_bytes)) as pool:
        futures = [pool.submit("precompile", run, gpu_name) for run in dry_runs]
        for done, future in enumerate(futures, 1):
            try:
                hashes, seconds = future.result()
                kernels |= hashes
                cpu_seconds += seconds
            except WeightpressError as error:
                errors.append(str(error))
            progress(done, len(futures))
    return Precompiled(kernels, cpu_seconds, errors)
