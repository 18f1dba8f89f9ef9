"""One file of JSON Lines for each GPU model, to which a run adds each row as it is measured.

A line is a row of a step, a step's end (`finished`), or the stamp of what measured them
(`versions`). Each names its `run`, a digest of the source and the versions. A later call with the
same digest skips the steps that have finished.
"""

import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bench import gemlite_layers
from bench.steps import Row, Setup, Step
from weightpress.autotune import store
from weightpress.check import describe_machine

ROOT = Path(__file__).parent.parent
# The contenders that come as packages. A peer that is installed must give a row.
PEERS = {
    "Humming": "humming-kernels",
    "GemLite": "gemlite",
    "torchao": "torchao",
    "compressed-tensors": "compressed-tensors",
    "bitsandbytes": "bitsandbytes",
    "DFloat11": "dfloat11",
}
_KEPT = ROOT / "bench" / "results"


def path_of(name: str) -> Path:
    """A file in RESULTS, which starts as a copy of the repository's."""
    path = Path(os.environ.get("RESULTS") or _KEPT) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() and (_KEPT / name).exists():
        shutil.copyfile(_KEPT / name, path)
    return path


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(text)
    draft.replace(path)


def merge(name: str, entries: dict[str, Any]) -> None:
    """Add to a file that holds one JSON object."""
    path = path_of(name)
    content = json.loads(path.read_bytes()) if path.exists() else {}
    _replace(path, json.dumps(content | entries, indent=1, sort_keys=True) + "\n")


def read(path: Path) -> list[Row]:
    """The rows of a file. A last line that was cut off is left out."""
    *lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")
    return [json.loads(line) for line in lines]


def reason(error: Exception) -> str:
    """An error's first line, without this machine's paths."""
    text = str(error).strip().partition("\n")[0].partition(" (/")[0]
    return f"{type(error).__name__}: {text}"


class Log:
    def __init__(self, setup: Setup) -> None:
        versions = describe_machine(setup.device)
        for package in PEERS.values():
            if installed := next(iter(importlib.metadata.distributions(name=package)), None):
                versions[package] = installed.version
        versions["GEMLITE_AUTOTUNE"] = gemlite_layers.autotune_mode()
        self._installed = {
            name for name in PEERS if versions.get(PEERS[name], "not installed") != "not installed"
        }
        self.run = _digest({key: versions[key] for key in versions.keys() - {"platform"}})
        name = store.slug(versions.get("gpu", "no GPU"))
        self.path = path_of(f"smoke-{name}.jsonl" if setup.smoke else f"{name}.jsonl")
        self._rewrite(read(self.path))
        self.add({"commit": _commit(), "date": f"{datetime.now(UTC):%F}", "versions": versions})

    def add(self, row: Row, step: Step | None = None) -> None:
        line = {"part": step.part, **step.case, **row, "step": step.key} if step else row
        self._lines.append(line | {"run": self.run})
        with self.path.open("a") as file:
            file.write(json.dumps(self._lines[-1]) + "\n")

    def start(self, step: Step) -> None:
        """Drop the step's errors from an earlier try that was cut off."""
        self._keep([r for r in self._lines if r.get("step") != step.key or not r.get("error")])

    def finish(self, step: Step) -> None:
        """Mark the step as finished, and drop its rows from other runs."""
        self.add({"finished": True}, step)
        self._keep([r for r in self._lines if r.get("step") != step.key or r["run"] == self.run])

    def forget(self, steps: list[Step]) -> None:
        keys = {step.key for step in steps}
        self._keep([row for row in self._lines if row.get("step") not in keys])

    def _keep(self, lines: list[Row]) -> None:
        if len(lines) < len(self._lines):
            runs = {row["run"] for row in lines if "step" in row} | {self.run}
            self._rewrite([row for row in lines if row["run"] in runs])

    def _rewrite(self, lines: list[Row]) -> None:
        self._lines = lines
        _replace(self.path, "".join(json.dumps(row) + "\n" for row in lines))

    def pending(self, steps: list[Step]) -> list[Step]:
        finished = {row["step"] for row in self._rows(steps) if "finished" in row}
        return [step for step in steps if step.key not in finished]

    def _rows(self, steps: list[Step]) -> list[Row]:
        keys = {step.key for step in steps}
        return [row for row in self._lines if row["run"] == self.run and row.get("step") in keys]

    def failures(self, steps: list[Step]) -> dict[str, str]:
        """The parts in which something of ours failed, or an installed peer gave only errors."""
        rows, found = self._rows(steps), {}
        working = {(row["part"], row.get("contender")) for row in rows if not row.get("error")}
        for row in (row for row in rows if row.get("error")):
            who = row.get("contender", "weightpress")
            if who == "weightpress":
                found[row["part"]] = row["error"]
            elif who in self._installed and (row["part"], who) not in working:
                found.setdefault(row["part"], f"{who} gave no row: {row['error']}")
        return found


def _digest(versions: dict[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(versions, sort_keys=True).encode())
    folders = ("weightpress", "kernels", "formats", "autotune", "bench", "tests")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    for path in sorted([*sources, *ROOT.glob("autotune/tables/*.json")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _commit() -> str:
    if given := os.environ.get("COMMIT"):
        return given
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
