"""One JSON file for each GPU model, to which every part of a run adds its own section."""

import importlib.metadata
import json
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from weightpress.autotune import gpu, store
from weightpress.autotune.search import Checker, search
from weightpress.autotune.space import Job
from weightpress.selftest import describe_machine

Row = dict[str, Any]

_ROOT = Path(__file__).parent.parent


def folder() -> Path:
    path = Path(os.environ.get("RESULTS") or _ROOT / "bench" / "results")
    path.mkdir(parents=True, exist_ok=True)
    return path


def file_name(device: torch.device) -> str:
    return store.table_name(
        torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    )


def merge(path: Path, entries: dict[str, Any]) -> None:
    content = json.loads(path.read_bytes()) if path.exists() else {}
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(content | entries, indent=1, sort_keys=True) + "\n")
    draft.replace(path)


def save(device: torch.device, part: str, rows: list[dict[str, Any]]) -> None:
    """Replace one part's rows, stamped with what measured them."""
    versions = describe_machine(device)
    for name in ("torchao", "humming-kernels", "gemlite", "bitsandbytes", "dfloat11"):
        for peer in importlib.metadata.distributions(name=name):
            versions[name] = peer.version
    stamp = {"commit": _commit(), "date": f"{datetime.now(UTC):%Y-%m-%d}", "versions": versions}
    merge(folder() / file_name(device), {part: {**stamp, "rows": rows}})


def reason(error: Exception) -> str:
    """An error's first line, without this machine's paths."""
    text = str(error).strip().partition("\n")[0].partition(" (/")[0]
    return f"{type(error).__name__}: {text}"


def record(
    device: torch.device, part: str, cases: Iterable[tuple[Row, Callable[[], Iterable[Row]]]]
) -> int:
    """Run, print and save each case. The result is 1 if anything of ours failed."""
    rows: list[Row] = []
    for case, run in cases:
        try:
            for row in run():
                rows.append(case | row)
                print(rows[-1], flush=True)
        except Exception as error:  # the remaining cases may still work
            rows.append(case | {"error": reason(error)})
            print(rows[-1], flush=True)
        save(device, part, rows)
    ours = [row for row in rows if row.get("contender", "weightpress") == "weightpress"]
    return int(any(row.get("error") for row in ours))


def tune(job: Job[Any], check: Checker) -> Iterator[Row]:
    """Search, and put the winner in the cache and in a table ready to ship."""
    model = gpu.name(job.device)
    if model is None:
        yield {"error": None if check(job.rule) else "wrong output"}
        return
    trials = search(job, check)
    best = trials[0]
    assert best.time_us is not None
    store.record(model, store.cache_key(job), best.config, best.time_us)
    merge(
        folder() / f"table-{store.table_name(model)}",
        {"gpu": store.slug(model), store.table_key(job.problem): best.config},
    )
    for trial in trials:
        yield {"rule": trial.config == job.rule, **trial._asdict()}


def _commit() -> str:
    if given := os.environ.get("COMMIT"):
        return given
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=_ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
