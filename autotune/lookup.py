"""Picks a job's configuration: the user's cache, then the tables, then the default config."""

import os
from typing import Any

from weightpress.autotune import gpu, store
from weightpress.autotune.search import Checker, search
from weightpress.autotune.space import Config, Job

# The choices made so far. None stands for the default config, which is not kept because it may
# depend on more than the problem says, such as strides.
_chosen: dict[tuple[Any, ...], Config | None] = {}


def choose(job: Job[Any], check: Checker) -> Config:
    """The configuration to run. On a miss, it benchmarks only with WEIGHTPRESS_AUTOTUNE=1."""
    gpu_name = gpu.name(job.device)
    if gpu_name is None:
        return job.default_config
    key = (gpu_name, job.problem, *(getattr(part, "cache_key", part) for part in job.sources))
    if key not in _chosen:
        recorded = (store.cached(gpu_name, job), *store.tabled(gpu_name, job.problem))
        # A record counts only while it is in the search space: a stale config must never launch.
        candidates = job.candidates()
        _chosen[key] = next((c for r in recorded for c in candidates if c == r), None)
    searching = os.environ.get("WEIGHTPRESS_AUTOTUNE") == "1"
    if _chosen[key] is None and searching and not gpu.capturing():
        best = search(job, check)[0]
        assert best.time_us is not None
        store.record(gpu_name, store.cache_key(job), best.config, best.time_us)
        _chosen[key] = best.config
    return _chosen[key] or job.default_config
