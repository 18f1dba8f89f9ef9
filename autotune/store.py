"""Where timed configurations are kept: the user's cache, and the tables shipped for each GPU.

Neither can break a launch: an unreadable or malformed entry counts as missing.

    <cache>/<gpu>/<digest>.json    the winner for one `cache_key`
    <cache>/<gpu>/<digest>/        a sweep's trials of one case; see `TrialCache`
    <cache>/<gpu>/table.json       the imported tables, by `table_key`
    tables/<gpu>.json              the shipped table, by `table_key`
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import uuid
import warnings
from pathlib import Path
from typing import Any

from weightpress.autotune.space import Config, Job, Problem

TABLES = Path(__file__).parent / "tables"
_IMPORTED = "table.json"


def cache_folder() -> Path:
    if chosen := os.environ.get("WEIGHTPRESS_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "weightpress")


def table_name(gpu: str) -> str:
    return f"{slug(gpu)}.json"


def table_key(problem: Problem) -> str:
    """The key of a problem's row in a table. Sizes are rounded up to powers of two."""
    M, N, K = (size and 1 << (size - 1).bit_length() for size in (problem.M, problem.N, problem.K))
    return f"{problem.kernel} {str(problem.dtype).removeprefix('torch.')} M{M} N{N} K{K}"


def tabled(gpu: str, problem: Problem) -> list[Any]:
    """The problem's rows in the imported table and in the shipped one. A missing row is None."""
    tables = (_folder(gpu) / _IMPORTED, TABLES / table_name(gpu))
    return [_table(path).get(table_key(problem)) for path in tables]


def add_table(gpu: str, rows: dict[str, Any]) -> bool:
    """Add rows to the imported table, and return whether it could be written."""
    path = _folder(gpu) / _IMPORTED
    _table.cache_clear()
    return _write(path, _read(path) | rows)


def cached(gpu: str, job: Job[Any]) -> Any:
    """The configuration that a search on this machine found for exactly this job, or None."""
    return _read(_winner_file(gpu, cache_key(job))).get("config")


def record(gpu: str, key: str, config: Config, time_us: float) -> None:
    """Cache a winner. Each has a file of its own, so concurrent sweeps cannot undo each other."""
    _write(_winner_file(gpu, key), {"key": key, "config": dict(config), "time_us": time_us})


def tuned_gpus() -> list[str]:
    return sorted({path.parent.name for path in cache_folder().glob("*/*.json")})


def winners(gpu: str) -> dict[str, Any]:
    """The imported table, updated with the cached winners from the oldest to the newest."""
    rows = _read(_folder(gpu) / _IMPORTED)
    for path in sorted(_folder(gpu).glob("*.json"), key=lambda path: path.stat().st_mtime_ns):
        match _read(path):
            case {"key": str(key), "config": dict(config)}:
                rows[key.rsplit(" ", 3)[0]] = config
    return rows


class TrialCache:
    """A sweep's results for one case, with a file for each subject: a config, or a list of them."""

    def __init__(self, gpu: str, key: str) -> None:
        self._folder = _folder(gpu) / _digest(key)

    def _file(self, subject: Any) -> Path:
        return self._folder / f"{_digest(json.dumps(subject, sort_keys=True))}.json"

    def get(self, subject: Any) -> dict[str, Any]:
        return _read(self._file(subject))

    def put(self, subject: Any, row: dict[str, Any]) -> None:
        _write(self._file(subject), row)


def _write(path: Path, content: dict[str, Any]) -> bool:
    """Replace a file atomically. If that fails, warn and return False."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(content))
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        where = cache_folder()
        warnings.warn(
            f"weightpress cannot save its tuning in {where}: {error.strerror}", stacklevel=1
        )
        return False
    return True


def cache_key(job: Job[Any]) -> str:
    """The table key, then the exact shape, Triton's version and a hash of the kernels' source."""
    import triton

    # Triton's key for a function covers the source of everything that it calls.
    source = _digest(repr([getattr(part, "cache_key", part) for part in job.sources]))
    problem = job.problem
    return f"{table_key(problem)} {problem.N}x{problem.K} triton-{triton.__version__} {source}"


def _folder(gpu: str) -> Path:
    return cache_folder() / slug(gpu)


def _winner_file(gpu: str, key: str) -> Path:
    return _folder(gpu) / f"{_digest(key)}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


_table = functools.cache(_read)
