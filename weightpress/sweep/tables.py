"""Tuned tables as files: exporting the cache's winners, merging, and taking them in."""

import json
from collections.abc import Sequence
from pathlib import Path

from weightpress.autotune import store
from weightpress.checkpoint.io.source import Json, read_json
from weightpress.errors import InputError, WeightpressError


def export(gpu: str | None) -> Json:
    """Where shapes share a bucket, the one that was tuned last serves it."""
    names = [store.slug(gpu)] if gpu else store.tuned_gpus()
    if len(names) > 1:
        raise InputError(f"the cache holds several GPUs; give --gpu {' or '.join(names)}")
    if not names or not (rows := store.winners(names[0])):
        raise InputError(
            f"{store.cache_folder()} holds no timings; run `weightpress tune` on a GPU"
        )
    return {"gpu": names[0], **rows}


def merge(paths: Sequence[Path]) -> Json:
    """A later table's rows replace an earlier one's."""
    merged: Json = {}
    for path in paths:
        table = read_json(path)
        gpu = table.pop("gpu", None)
        for key, config in table.items():
            if not (isinstance(config, dict) and all(type(v) is int for v in config.values())):
                raise InputError(f"{path} is not a tuned table: {key} is no configuration")
        if not isinstance(gpu, str) or not store.slug(gpu):
            raise InputError(f"{path} is not a tuned table: it names no gpu")
        if merged.setdefault("gpu", store.slug(gpu)) != store.slug(gpu):
            raise InputError(f"{path} is for {gpu}, and the tables before it for {merged['gpu']}")
        merged |= table
    return merged


def save(table: Json, path: Path) -> None:
    path.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


def install(paths: Sequence[Path]) -> Json:
    table = merge(paths)
    if not store.add_table(table["gpu"], table):
        raise WeightpressError(f"cannot write to {store.cache_folder()}; set WEIGHTPRESS_CACHE")
    return table
