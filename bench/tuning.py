"""Searches a kernel's configurations, and keeps the winner."""

from typing import Any

from bench import results
from bench.steps import Row
from weightpress.autotune import gpu, lookup, store
from weightpress.autotune.search import WRONG, Checker, search
from weightpress.autotune.space import Job
from weightpress.matmul import dispatch


def tune(job: Job[Any], check: Checker, smoke: bool) -> Row:
    """Save the winner in the cache and in a table to ship. A smoke run only checks the default."""
    gpu_name = gpu.name(job.device)
    if smoke or gpu_name is None:
        return {"error": None if check(job.default_config) else WRONG}
    trials = search(job, check)
    best = trials[0]
    assert best.time_us is not None
    store.record(gpu_name, store.cache_key(job), best.config, best.time_us)
    for choices in (lookup._chosen, dispatch._plans, dispatch.runners):
        choices.clear()  # so that later steps time the winner
    entry = {"gpu": store.slug(gpu_name), store.table_key(job.problem): best.config}
    results.merge(f"table-{store.table_name(gpu_name)}", entry)
    wrong = [trial.config for trial in trials if trial.error == WRONG]
    return {
        "rule": job.default_config,
        "trials": [trial._asdict() for trial in trials],
        "error": f"{wrong[0]}: {WRONG}" if wrong else None,
    }
