"""Writes OUT. It is no model until it is whole, and an interrupted job goes on where it stopped."""

import hashlib
import json
import shutil
import time
import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from weightpress._version import __version__
from weightpress.backends import Backend, resolve_backend
from weightpress.checkpoint.dialects import gptq_awq
from weightpress.checkpoint.io import shards, tensorfile
from weightpress.checkpoint.io.filenames import CONFIG, WEIGHTS_INDEX
from weightpress.checkpoint.io.source import Json, Location, Source
from weightpress.checkpoint.io.tensorfile import TensorLocation
from weightpress.checkpoint.report import Progress, Report, describe
from weightpress.checkpoint.runner import pipeline
from weightpress.checkpoint.runner.journal import Journal, sync
from weightpress.checkpoint.runner.pipeline import IOWorker
from weightpress.checkpoint.runner.process_group import ProcessGroup, join_process_group
from weightpress.checkpoint.weights import StoredWeight
from weightpress.errors import InputError, WeightpressError

Result = TypeVar("Result")
# Fills the slots of one weight, and returns its error.
Work = Callable[[StoredWeight, IOWorker, Mapping[str, TensorLocation]], float]


class Output:
    """Every rank calls `begin`, then `survey` if it needs to, then `write`."""

    source: Source

    def __init__(
        self,
        out: Location,
        group: ProcessGroup,
        limit: int,
        backend: Backend,
        device: torch.device | str | None,
        progress: Progress | None,
    ) -> None:
        self.journal, self.group, self._limit = Journal(out), group, limit
        self.device = group.device(device)
        self.backend = resolve_backend(backend, self.device)
        self._notes: list[str] = []
        self._warnings: list[str] = []
        self._progress = progress or (lambda done, total: None)

    def begin(self, source: Source, options: Json) -> None:
        """`options` are all that the bytes depend on, beside the source and the shard size."""
        for name, path in source.side_files.items():
            if name.endswith((".json", ".model", ".txt", ".jinja", ".tiktoken")):
                tensorfile.refuse_pointer(path)
        self.source, self._stamps = source, source.stamps()
        options = {"version": __version__, **options, "max_shard_size": self._limit}

        def start() -> str:
            self.journal.open({**options, "source": self._stamps})
            self.journal.write(mark := f"{uuid.uuid4().hex}.mark", True)
            return mark

        mark = self.group.lead(start)
        self.group.gather(lambda: self._require_shared(mark))
        self._agree([options, source.config, source.specs])

    def warn(self, remarks: Sequence[str]) -> None:
        self._warnings += remarks
        if self.group.rank == 0:
            for remark in remarks:
                warnings.warn(remark, stacklevel=3)

    def report(
        self,
        weights: Sequence[StoredWeight],
        errors: Mapping[str, float],
        notes: Sequence[str] = (),
    ) -> Report:
        rows = tuple(describe(weight, errors.get(weight.name)) for weight in weights)
        where = self.backend, str(self.device)
        return Report(rows, *where, (*notes, *self._notes), tuple(self._warnings))

    def _require_shared(self, mark: str) -> None:
        for _ in range(100):  # a network file system may be late
            if any(self.journal.folder.glob(mark)):
                return
            time.sleep(0.1)
        raise WeightpressError(f"{self.journal.out} is not the folder that rank 0 writes to")

    def _agree(self, facts: Any) -> str:
        digest = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        if len(set(self.group.gather(lambda: digest))) > 1:
            raise WeightpressError("the ranks differ in their options, source or weightpress")
        return digest

    def _stream(
        self,
        ours: Sequence[StoredWeight],
        work: Callable[[StoredWeight, IOWorker], Result],
        done: int,
        total: int,
    ) -> Generator[tuple[StoredWeight, Result], None, None]:
        self._progress(done, total)
        with closing(pipeline.stream(ours, work, self.device, self.backend)) as results:
            for weight, result in results:
                yield weight, result
                self._progress(done + self.group.advance(weight.spec.nbytes), total)

    def survey(
        self, weights: Sequence[StoredWeight], look: Callable[[StoredWeight, IOWorker], Any]
    ) -> Json:
        """What `look` finds in each weight, as JSON. A job looks only once."""
        found: Json | None = self.group.lead(lambda: self.journal.read("sizes.json"))
        if found is None:
            ours = shards.partition([weights], [range(self.group.size)], self.group.rank)
            total = sum(weight.spec.nbytes for weight in weights)
            parts = self.group.gather(
                lambda: {w.name: result for w, result in self._stream(ours, look, 0, total)}
            )
            found = {name: result for part in parts for name, result in part.items()}
            self.group.lead(lambda: self.journal.write("sizes.json", found))
        return found

    def write(self, weights: Sequence[StoredWeight], config: Json, work: Work) -> dict[str, float]:
        """Run `work` on each weight that is not yet on disk, publish OUT, and give the errors."""
        cut = shards.cut(weights, self._limit)
        # With this in their names, the drafts are safe from the stragglers of another job.
        digest = self._agree([config, self.group.lead(lambda: self._stamps), cut])
        drafts = {self.journal.folder / f"{digest}-{i}.draft": s for i, s in enumerate(cut)}
        names = {draft: shard.name for draft, shard in drafts.items()}
        errors = self.group.lead(lambda: self.journal.finished(names))
        if self.group.size > 1:
            self._notes.append(f"{self.group.size} ranks shared the work.")
        if errors:
            self._notes.append(f"Resumed: {len(errors)} of {len(weights)} tensors were finished.")
        parts = self.group.gather(lambda: self._fill(drafts, errors, work))
        total = sum(weight.spec.nbytes for weight in weights)
        self._progress(total, total)
        self.group.lead(lambda: self._publish(drafts, config))
        return errors | {name: error for part in parts for name, error in part.items()}

    def _fill(
        self, drafts: dict[Path, shards.Shard], finished: dict[str, float], work: Work
    ) -> dict[str, float]:
        homes = {w.name: draft for draft, shard in drafts.items() for w in shard.weights}
        left = [[w for w in s.weights if w.name not in finished] for s in drafts.values()]
        ours = shards.partition(left, self.group.machines, self.group.rank)
        open_weights = Counter(homes[weight.name] for weight in ours)
        locations: dict[str, TensorLocation] = {}
        for draft in open_weights:
            locations |= tensorfile.create(draft, drafts[draft].specs)

        total = sum(weight.spec.nbytes for shard in drafts.values() for weight in shard.weights)
        done = total - sum(weight.spec.nbytes for batch in left for weight in batch)
        errors: dict[Path, dict[str, float]] = defaultdict(dict)
        ends: dict[Path, int] = defaultdict(int)
        with closing(
            self._stream(ours, lambda w, worker: work(w, worker, locations), done, total)
        ) as run:
            for weight, error in run:
                draft = homes[weight.name]
                errors[draft][weight.name] = error
                filled = (locations[key] for key, spec in weight.stored.items() if spec.nbytes)
                ends[draft] = max([ends[draft], *(s.offset + s.spec.nbytes for s in filled)])
                if len(errors[draft]) == open_weights[draft]:
                    self.journal.record(draft, ends[draft], errors[draft])
        now = self.source.stamps()  # a chmod or a new link changes only the last of a file's three
        if any(now[name][:2] != stamp[:2] for name, stamp in self._stamps.items()):
            raise InputError(f"{self.source.name} changed while it was being read")
        return {name: error for part in errors.values() for name, error in part.items()}

    def _publish(self, drafts: dict[Path, shards.Shard], config: Json) -> None:
        """Loaders look for the index and config.json, so those come last."""
        folder, files, cut = self.journal.folder, [], list(drafts.values())
        for number, (name, path) in enumerate(self.source.side_files.items()):
            if name not in gptq_awq.SIDE_FILES:  # those describe the source's weights
                files.append((shutil.copyfile(path, folder / f"{number}.copy"), name))
        files += [(draft, shard.name) for draft, shard in drafts.items()]
        texts = {WEIGHTS_INDEX: len(cut) > 1 and shards.index(cut), CONFIG: config}
        for number, (name, content) in enumerate(texts.items()):
            if content:
                path = folder / f"{number}.text"
                path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")
                files.append((path, name))
        for path, _ in files:
            if path not in drafts:
                sync(path)
        self.journal.publish(files)


@contextmanager
def open_output(
    out: Location,
    *,
    max_shard_size: int | str,
    distributed: bool,
    backend: Backend,
    device: torch.device | str | None,
    progress: Progress | None,
) -> Iterator[Output]:
    """Bad input leaves nothing behind. Any other failure keeps the finished shards."""
    limit = shards.parse_size(max_shard_size)
    with join_process_group(distributed) as group:
        output, keep = Output(out, group, limit, backend, device, progress), False
        try:
            yield output
        except BaseException as error:
            keep = not isinstance(error, InputError) and output.journal.has_progress
            if keep and output.journal.ours:
                output.warn([f"The finished shards are kept; the same command completes {out}."])
            if isinstance(error, OSError) and hasattr(output, "source"):
                raise WeightpressError(f"cannot write {out}: {error}") from error
            raise
        finally:
            if group.rank == 0:
                output.journal.close(keep)
