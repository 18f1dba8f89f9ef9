"""Searches a kernel's configurations, and keeps the winner."""

from typing import Any

from bench import results
from bench.steps import Row
from weightpress.autotune import gpu, lookup, store
from weightpress.autotune.search import WRONG, Checker, search
from weightpress.autotune.space import Job
from weightpress.matmul import dispatch


def tune(job: Job[Any], check: Checker, smoke: bool) -> Row:
    """The winner goes to the cache, and to a table ready to ship. A smoke run checks the rule."""
    model = gpu.name(job.device)
    if smoke or model is None:
        return {"error": None if check(job.default_config) else WRONG}
    trials = search(job, check)
    best = trials[0]
    assert best.time_us is not None
    store.record(model, store.cache_key(job), best.config, best.time_us)
    for choices in (lookup._chosen, dispatch._plans, dispatch.runners):
        choices.clear()  # so that later steps time the winner
    entry = {"gpu": store.slug(model), store.table_key(job.problem): best.config}
    results.merge(f"table-{store.table_name(model)}", entry)
    wrong = [trial.config for trial in trials if trial.error == WRONG]
    return {
        "rule": job.default_config,
        "trials": [trial._asdict() for trial in trials],
        "error": f"{wrong[0]}: {WRONG}" if wrong else None,
    }
