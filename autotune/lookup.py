"""Picks a job's configuration: the user's cache, then the tables, then the rule."""

import os
from typing import Any

from weightpress.autotune import gpu, store
from weightpress.autotune.search import Checker, search
from weightpress.autotune.space import Config, Job

# None stands for the rule, which may depend on more than the problem says, such as strides.
_chosen: dict[tuple[Any, ...], Config | None] = {}


def choose(job: Job[Any], check: Checker) -> Config:
    """The configuration to run. Only WEIGHTPRESS_AUTOTUNE=1 makes it benchmark, on a miss."""
    model = gpu.name(job.device)
    if model is None:
        return job.default_config
    key = (model, job.problem, *(getattr(part, "cache_key", part) for part in job.sources))
    if key not in _chosen:
        recorded = (store.cached(model, job), *store.tabled(model, job.problem))
        # A record counts only while it is in the search space: a stale one must never launch.
        candidates = job.candidates()
        _chosen[key] = next((c for r in recorded for c in candidates if c == r), None)
    searching = os.environ.get("WEIGHTPRESS_AUTOTUNE") == "1"
    if _chosen[key] is None and searching and not gpu.capturing():
        best = search(job, check)[0]
        assert best.time_us is not None
        store.record(model, store.cache_key(job), best.config, best.time_us)
        _chosen[key] = best.config
    return _chosen[key] or job.default_config
