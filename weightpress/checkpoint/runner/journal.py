"""The hidden folder in OUT that holds an unfinished job, so that the job can go on.

job.json      the command, its options and the state of the source's files
sizes.json    what planning learnt from the weights
samples.json  the calibration samples that the model wrote
samples.key   a digest of the samples, wherever they came from
losses.json   what the model loses by each group of layers, for a size to fit
*.solved      a weight that calibration has changed
*.block       a block whose weights are all solved
*.draft       the shards
*.done        weights that have reached the disk, with their errors
*.part/       a component of a pipeline, as an OUT of its own
*.report      the report of a component that is finished
publishing    the files are being moved into OUT

When all are there, job.json moves into OUT under a hidden name, and is deleted last. So a job that
is killed at any point leaves a file that says whose OUT is.
"""

import json
import os
import shutil
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock

from weightpress.checkpoint.io.container import MODEL_FILES
from weightpress.checkpoint.io.filenames import FINISHED, JOB, PARTIAL
from weightpress.checkpoint.io.source import Json, Location, path_name
from weightpress.errors import InputError, WeightpressError

_LOCK, _PUBLISHING = "lock", "publishing"
_RECORDS = ("*.done", "*.block", "samples.json", "*.report", f"*.part/{PARTIAL}/*.done")
_LITTER = ("lost+found", ".DS_Store")  # which systems put into empty folders


def _resolve(out: Location) -> Path:
    if not path_name(out, "the output"):
        raise InputError("the output needs a name, got an empty one")
    path = Path(os.path.realpath(os.path.expanduser(out)))
    if path.exists() and not path.is_dir():
        raise InputError(f"output {out} exists and is not a folder")
    return path


def _require_empty(path: Path) -> None:
    """Nothing may be there but an empty folder or an unfinished job."""
    if all((path / PARTIAL / name).exists() for name in (JOB, _PUBLISHING)):
        return
    if path.is_dir() and (held := sorted(set(os.listdir(path)) - {PARTIAL, FINISHED, *_LITTER})):
        more = f" and {len(held) - 3} more" if len(held) > 3 else ""
        raise InputError(
            f"output {path} is not empty: it holds {', '.join(held[:3])}{more}. "
            "Move that away, or name a new or empty folder"
        )


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


class Journal:
    """Any rank may read it and add records. One opens, publishes and closes it."""

    def __init__(self, out: Location, overwrite: bool) -> None:
        self.out, self.overwrite = _resolve(out), overwrite
        self.folder = self.out / PARTIAL
        self._finished = self.out / FINISHED
        if not (self.folder.exists() or self._finished.exists()):  # else `open` looks, when locked
            self._require_free()
        self._made = [path for path in (self.out, *self.out.parents) if not path.exists()]
        self._lock = filelock.FileLock(self.folder / _LOCK)
        self.ours = self.resumed = self._published = False

    def _require_free(self) -> None:
        if not self.overwrite:
            _require_empty(self.out)

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def write(self, name: str, content: Any) -> None:
        draft = self.folder / f"{uuid.uuid4().hex}.tmp"
        draft.write_text(json.dumps(content))
        sync(draft)
        draft.replace(self.folder / name)

    @property
    def has_progress(self) -> bool:
        """Whether the hidden folder holds finished work, which must outlive a failure."""
        return self._has_records() or (self.folder / _PUBLISHING).exists()

    def outlives(self, error: BaseException) -> bool:
        """Whether to keep the finished work. Bad input in a new job leaves nothing behind."""
        return self.has_progress and (self.resumed or not isinstance(error, InputError))

    def _has_records(self) -> bool:
        return any(any(self.folder.glob(pattern)) for pattern in _RECORDS)

    def open(self, job: Json) -> None:
        """Take OUT for this job, and keep what an earlier run of the same one has finished."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise WeightpressError(f"another job is writing to {self.out}") from None
        earlier, job = self.read(JOB), json.loads(json.dumps(job))
        if isinstance(earlier, dict) and earlier != job and self._has_records():
            raise InputError(
                f"{self.out} holds an unfinished job, and {_change(earlier, job)}. "
                f"To start again, delete {self.out}"
            )
        self.ours = earlier != job  # finished work is not ours to discard while OUT may be refused
        if earlier != job:
            self._clear()
        if self.read(f"../{FINISHED}") == job:  # OUT is this job's, but its records may be gone
            self.write(JOB, job)
            self.write(_PUBLISHING, True)
            self._finished.unlink()
        self._require_free()
        self.ours, self.resumed = True, self.has_progress
        self.write(JOB, job)

    def record(self, draft: Path, end: int, errors: dict[str, float]) -> None:
        """Note that the weights named in `errors` are on disk, before byte `end` of the draft."""
        sync(draft)
        self.write(f"{uuid.uuid4().hex}.done", {"draft": draft.name, "end": end, "errors": errors})

    def finished(self, drafts: dict[Path, str]) -> dict[str, float]:
        """The error of each recorded weight whose draft is still whole, or already lies in OUT."""
        sizes = {}
        for draft, name in drafts.items():
            there = [path for path in (draft, self.out / name) if path.exists()]
            sizes[draft.name] = there[0].stat().st_size if there else -1
        records = {path: self.read(path.name) for path in self.folder.glob("*.done")}
        lost = {r["draft"] for r in records.values() if r and sizes.get(r["draft"], -1) < r["end"]}
        errors: dict[str, float] = {}
        for path, record in records.items():
            if record and record["draft"] not in lost:
                errors |= record["errors"]
            else:
                path.unlink()
        return errors

    def publish(self, files: Sequence[tuple[Path, str]]) -> None:
        """Move each file to its name in OUT, in this order. An earlier run may have moved some."""
        try:
            self._require_free()
        except InputError as error:  # which would discard the finished work
            raise WeightpressError(str(error)) from None
        self.write(_PUBLISHING, True)
        if self.overwrite:  # config.json first, so that a mix of two models is never a model
            for name in sorted(filter(MODEL_FILES.fullmatch, os.listdir(self.out))):
                (self.out / name).unlink()
        for path, name in files:
            if path.exists():
                (self.out / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self.out / name)
        self._made, self._published = [], True

    def close(self, keep: bool) -> None:
        if keep or not self.ours:
            self._lock.release()
            return
        with ExitStack() as stack, suppress(OSError):
            stack.callback(self._lock.release)
            if self._published:
                (self.folder / JOB).replace(self._finished)
            self._clear()
            (self.folder / _LOCK).unlink()
        for path in (self.folder, *self._made):
            with suppress(OSError):
                path.rmdir()
        if self._published and not self.folder.exists():
            self._finished.unlink(missing_ok=True)

    def _clear(self) -> None:
        (self.folder / JOB).unlink(missing_ok=True)  # first: without it, the rest means nothing
        for path in sorted(self.folder.iterdir()):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()


def _change(earlier: Json, job: Json) -> str:
    key = next(key for key in (*job, *earlier) if earlier.get(key) != job.get(key))
    if key == "source":
        before, now = earlier.get(key) or {}, job[key]
        file = next(name for name in (*now, *before) if before.get(name) != now.get(name))
        return f"the source has changed since ({file})"
    return f"its options differ: {key} was {earlier.get(key)}, and is now {job.get(key)}"
