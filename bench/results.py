"""One JSON file for each GPU model, to which every part of a run adds its own section."""

import importlib.metadata
import json
import os
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from weightpress.autotune import store
from weightpress.selftest import describe_machine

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
    for peer in importlib.metadata.distributions(name="torchao"):
        versions["torchao"] = peer.version
    stamp = {"commit": _commit(), "date": f"{datetime.now(UTC):%Y-%m-%d}", "versions": versions}
    merge(folder() / file_name(device), {part: {**stamp, "rows": rows}})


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
