"""Where timed configurations are kept: the user's cache, and the tables shipped for each GPU.

Neither can break a call. What is missing, unreadable or malformed counts as not recorded.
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


def cache_folder() -> Path:
    if chosen := os.environ.get("WEIGHTPRESS_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "weightpress")


def table_name(gpu: str) -> str:
    return f"{_slug(gpu)}.json"


def table_key(problem: Problem) -> str:
    """A row of a shipped table. Sizes are rounded up to powers of two."""
    M, N, K = (size and 1 << (size - 1).bit_length() for size in (problem.M, problem.N, problem.K))
    return f"{problem.kernel} {str(problem.dtype).removeprefix('torch.')} M{M} N{N} K{K}"


def shipped(gpu: str, problem: Problem) -> Any:
    """The shipped configuration for this GPU and bucket, or None."""
    return _table(TABLES / table_name(gpu)).get(table_key(problem))


def cached(gpu: str, job: Job[Any]) -> Any:
    """The configuration that a search on this machine found for exactly this job, or None."""
    return _read(_cache_file(gpu, _cache_key(job))).get("config")


def record(gpu: str, job: Job[Any], config: Config, time_us: float) -> None:
    """Add a winner to the cache. Each has its own file, so writers cannot undo each other."""
    key = _cache_key(job)
    path = _cache_file(gpu, key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"key": key, "config": dict(config), "time_us": time_us}))
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(f"weightpress cannot save its tuning: {error}", stacklevel=2)


def _cache_key(job: Job[Any]) -> str:
    import triton

    # Triton's key for a function covers the source of everything that it calls.
    source = _digest(repr([getattr(part, "cache_key", part) for part in job.sources]))
    problem = job.problem
    return f"{table_key(problem)} {problem.N}x{problem.K} triton-{triton.__version__} {source}"


def _cache_file(gpu: str, key: str) -> Path:
    return cache_folder() / _slug(gpu) / f"{_digest(key)}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


_table = functools.cache(_read)
