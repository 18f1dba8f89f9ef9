"""Searches a kernel's configurations as the benchmarks time them, and keeps the winner."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from bench import results, timing
from bench.steps import Row
from weightpress.autotune import gpu, lookup, store
from weightpress.autotune.search import WRONG, Checker, search
from weightpress.autotune.space import Config, Job
from weightpress.matmul import dispatch

_FINALISTS = 3  # the fastest candidates, which are timed again beside the default
_WORTH_A_ROW = 0.985  # of the default's time. A smaller gain is noise


def tune(jobs: Sequence[Job[Any]], check: Checker, smoke: bool) -> Row:
    """Save the winner in the cache and in a table to ship. A smoke run only checks the default.

    `jobs` are the same job on enough copies of its weight to push each other out of L2.
    """
    job, gpu_name = jobs[0], gpu.name(jobs[0].device)
    if smoke or gpu_name is None:
        return {"error": None if check(job.default_config) else WRONG}

    def clock(configs: Sequence[Config], rounds: int) -> list[float]:
        calls = {str(c): [partial(copy.run, c) for copy in jobs] for c in configs}
        return list(timing.medians(timing.measure(calls, False, rounds)).values())

    trials = search(job, check, lambda config: clock([config], 1)[0])
    fastest = [trial.config for trial in trials[:_FINALISTS] if trial.time_us]
    default = job.default_config
    finalists = [default, *(config for config in fastest if config != default)]
    times = clock(finalists, 5)
    best = times.index(min(times)) if min(times) < _WORTH_A_ROW * times[0] else 0

    store.record(gpu_name, store.cache_key(job), finalists[best], times[best])
    for choices in (lookup._chosen, dispatch._plans, dispatch.runners):
        choices.clear()  # so that later steps time the winner
    # The default is a row too, so that the table still holds when the heuristic changes.
    entry = {"gpu": store.slug(gpu_name), store.table_key(job.problem): finalists[best]}
    results.merge(f"table-{store.table_name(gpu_name)}", entry)
    wrong = [trial.config for trial in trials if trial.error == WRONG]
    return {
        "default_us": times[0],
        "best_us": times[best],
        "best": finalists[best],
        "trials": trials,
        "error": f"{wrong[0]}: {WRONG}" if wrong else None,
    }
