"""`weightpress table`: exports the cached winners as a table, merges tables, and imports them.

A table is a JSON object with the name of its GPU under "gpu", and a row for each
`store.table_key`, whose value is a config.
"""

import json
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from weightpress.autotune import store
from weightpress.autotune.space import Config
from weightpress.autotune.targets import TARGETS
from weightpress.checkpoint.io.source import read_json
from weightpress.errors import InputError, WeightpressError
from weightpress.sweep.processes import CompilePool


def export_table(path: Path, gpu: str | None) -> None:
    """Write the cached winners. Where shapes share a bucket, the shape tuned last serves it."""
    names = [store.slug(gpu)] if gpu else store.tuned_gpus()
    if len(names) > 1:
        raise InputError(f"the cache holds several GPUs; give --gpu {' or '.join(names)}")
    if not names or not (rows := store.winners(names[0])):
        raise InputError(
            f"{store.cache_folder()} holds no timings; run `weightpress tune` on a GPU"
        )
    if path.resolve().is_relative_to(store.cache_folder().resolve()):
        raise InputError(f"{path} lies in the cache that is being exported; name a file outside it")
    _existing_table(path)
    _save(path, names[0], rows)


def merge_tables(path: Path, sources: Sequence[Path]) -> None:
    """Write the rows of several tables. A later table's rows replace an earlier one's.

    `path` may hold an earlier result of the merge. A table with other rows is more likely an input
    that was named in the place of the output.
    """
    gpu, rows = _load(sources)
    if path.exists() and any(map(path.samefile, sources)):
        raise InputError(f"{path} is one of the tables to merge; name a new file first")
    if earlier := _existing_table(path):
        lost = dict(earlier[1]).keys() - dict(rows).keys()
        if lost or earlier[0] != gpu:
            raise InputError(
                f"{path} is the output, and the table in it would be lost; name a new file first"
            )
    _save(path, gpu, dict(rows))


def import_tables(sources: Sequence[Path]) -> tuple[str, int]:
    """Add tables to the cache, and return their GPU and the number of rows added.

    A row that this version cannot use is left out with a warning, so it replaces no usable row.
    """
    gpu, rows = _load(sources)
    # The catalog needs a Triton driver. A compile worker has one, and any target will do.
    with closing(CompilePool(TARGETS["sm_90"])) as pool:
        catalog = pool.call("catalog")
    problems = [catalog.problem_with(*row) for row in rows]
    for problem, count in Counter(filter(None, problems)).items():
        warnings.warn(f"skipped {count} of the {len(rows)} rows: {problem}", stacklevel=1)
    usable = dict(row for row, problem in zip(rows, problems, strict=True) if not problem)
    if not store.add_table(gpu, usable):
        raise WeightpressError(f"cannot write to {store.cache_folder()}; set WEIGHTPRESS_CACHE")
    return gpu, len(usable)


def _load(paths: Sequence[Path]) -> tuple[str, Sequence[tuple[str, Config]]]:
    """The GPU that the tables share, and all their rows in order."""
    first, rows = "", []
    for path in paths:
        table = read_json(path)
        gpu = table.pop("gpu", None)
        for key, config in table.items():
            if not (isinstance(config, dict) and all(type(v) is int for v in config.values())):
                raise InputError(f"{path} is not a tuned table: {key} is no configuration")
            rows.append((key, config))
        if not isinstance(gpu, str) or not store.slug(gpu):
            raise InputError(f"{path} is not a tuned table: it names no gpu")
        if (first := first or store.slug(gpu)) != store.slug(gpu):
            raise InputError(f"{path} is for {gpu}, and the tables before it for {first}")
    return first, rows


def holds_data(path: Path) -> bool:
    """Whether writing to `path` would destroy anything, as it does not in a pipe or a new file."""
    return path.is_file() and path.stat().st_size > 0


def _existing_table(path: Path) -> tuple[str, Sequence[tuple[str, Config]]] | None:
    """The table that writing to `path` would replace. Raises if it holds anything else."""
    try:
        return _load([path]) if holds_data(path) else None
    except InputError:
        raise InputError(f"{path} exists and is not a tuned table; name a new file") from None


def _save(path: Path, gpu: str, rows: dict[str, Config]) -> None:
    path.write_text(json.dumps({"gpu": gpu, **rows}, indent=1, sort_keys=True) + "\n")
