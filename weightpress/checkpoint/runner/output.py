"""The one writer of checkpoints. OUT appears whole or not at all, and a job can be resumed."""

import hashlib
import os
import time
import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from weightpress._version import __version__
from weightpress.backends import Backend, resolve_backend
from weightpress.checkpoint.io import container
from weightpress.checkpoint.io.filenames import ANY_WEIGHTS, CARD, JOB, PARTIAL
from weightpress.checkpoint.io.gguf_file import is_gguf
from weightpress.checkpoint.io.safetensors_file import TensorLocation, refuse_lfs_pointer
from weightpress.checkpoint.io.source import Json, Location, Source, path_name
from weightpress.checkpoint.report import Progress, Report, describe
from weightpress.checkpoint.runner import io_workers
from weightpress.checkpoint.runner.io_workers import IOWorker, Work
from weightpress.checkpoint.runner.journal import Journal, sync
from weightpress.checkpoint.runner.process_group import ProcessGroup, join_process_group, partition
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError, WeightpressError

Locations = Mapping[str, TensorLocation]  # where each stored tensor belongs, by its name
# Writes one weight to its locations, and returns its relative error.
WriteWeight = Callable[[StoredWeight, IOWorker, Locations], float]
_NEEDED = (".json", ".model", ".txt", ".jinja", ".tiktoken")  # side files that loaders read


@dataclass
class Output:
    """A checkpoint in the making. Every rank calls `begin`, `measure` if needed, then `write`."""

    journal: Journal
    group: ProcessGroup
    max_shard_bytes: int
    backend: Backend
    device: torch.device
    progress: Progress
    notes: list[str] = field(default_factory=list)  # for the report
    file: Path | None = None  # OUT, if that is a GGUF file. The journal's folder lies beside it
    warnings: list[str] = field(default_factory=list)
    # Gives the text of the model card, from the error of each weight.
    card: Callable[[Mapping[str, float]], str] | None = None
    source: Source = field(init=False)  # set by `begin`

    def begin(self, source: Source, options: Json) -> None:
        """Claim OUT, or resume the job in it.

        `options` must hold all that the bytes depend on, beside the source and the shard size.
        """
        for name, path in source.side_files.items():
            if not os.access(path, os.R_OK):
                raise InputError(f"cannot read {path}: permission denied")
            if name.endswith(_NEEDED) or ANY_WEIGHTS.search(name):
                refuse_lfs_pointer(path)
        self.source, self._fingerprints = source, source.fingerprints()
        options = {"version": __version__, **options, "max_shard_size": self.max_shard_bytes}

        def start() -> str:
            self.journal.open({**options, "source": self._fingerprints})
            self.journal.write(mark := f"{uuid.uuid4().hex}.mark", True)
            return mark

        mark = self.group.on_rank_zero(start)
        self.group.gather(lambda: self._require_shared_folder(mark))
        self._require_agreement([options, source.config, source.specs])
        self.account_for(source)

    def account_for(self, source: Source) -> None:
        """Tell in the report what becomes of the files beside the source's weights."""
        self.notes += source.caveats + ([] if self.file else source.notes)
        self.warn(source.warnings)

    def warn(self, remarks: Sequence[str]) -> None:
        self.warnings += remarks
        if self.group.rank == 0:
            for remark in remarks:
                warnings.warn(remark, stacklevel=3)

    def report(self, weights: Sequence[StoredWeight], errors: Mapping[str, float]) -> Report:
        rows = tuple(describe(weight, errors.get(weight.name)) for weight in weights)
        return Report(rows, self.backend, str(self.device), tuple(self.notes), tuple(self.warnings))

    def _require_shared_folder(self, mark: str) -> None:
        """Raise unless this rank sees the file `mark`, which rank 0 has written to the journal."""
        for _ in range(100):  # a network file system may be late
            if any(self.journal.folder.glob(mark)):
                return
            time.sleep(0.1)
        raise WeightpressError(f"{self.journal.out} is not the folder that rank 0 writes to")

    def _require_agreement(self, facts: Any) -> str:
        """Return a digest of `facts`. Raises unless every rank has the same."""
        digest = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        if len(set(self.group.gather(lambda: digest))) > 1:
            raise WeightpressError("the ranks differ in their options, source or weightpress")
        return digest

    def _stream(
        self, share: Sequence[StoredWeight], work: Work[Any], done: int, total: int
    ) -> Generator[tuple[StoredWeight, Any], None, None]:
        """Run `work` on this rank's weights, and report the progress of all ranks."""
        self.progress(done, total)
        with closing(io_workers.stream(share, work, self.device, self.backend)) as results:
            for weight, result in results:
                yield weight, result
                self.progress(done + self.group.advance(weight.spec.nbytes), total)

    def measure(self, weights: Sequence[StoredWeight], work: Work[Any]) -> Json:
        """The JSON result of `work` for each weight. A resumed job reads them from the journal."""
        found: Json | None = self.group.on_rank_zero(lambda: self.journal.read("sizes.json"))
        if found is None:
            share = partition([weights], [range(self.group.size)], self.group.rank)
            total = sum(weight.spec.nbytes for weight in weights)
            parts = self.group.gather(
                lambda: {w.name: result for w, result in self._stream(share, work, 0, total)}
            )
            found = {name: result for part in parts for name, result in part.items()}
            self.group.on_rank_zero(lambda: self.journal.write("sizes.json", found))
        return found

    def write(
        self, weights: Sequence[StoredWeight], config: Json, work: WriteWeight
    ) -> dict[str, float]:
        """Run `work` on each weight that is not yet on disk, publish OUT, and give the errors."""
        shards = container.split_into_shards(weights, config, self.max_shard_bytes)
        return self._write(shards, config, work)

    def write_file(self, shard: container.Shard, work: WriteWeight) -> dict[str, float]:
        """As `write`, for an OUT that is one file."""
        assert self.file is not None
        return self._write([shard._replace(name=f"../{self.file.name}")], {}, work)

    def _write(
        self, shards: list[container.Shard], config: Json, work: WriteWeight
    ) -> dict[str, float]:
        weights = [weight for shard in shards for weight in shard.weights]
        # The digest names the drafts, so that a surviving rank of another job cannot write to them.
        fingerprints = self.group.on_rank_zero(lambda: self._fingerprints)
        digest = self._require_agreement([config, fingerprints, [shard[:2] for shard in shards]])
        drafts = {self.journal.folder / f"{digest}-{i}.draft": s for i, s in enumerate(shards)}
        names = {draft: shard.name for draft, shard in drafts.items()}
        errors = self.group.on_rank_zero(lambda: self.journal.finished(names))
        if self.group.size > 1:
            self.notes.append(f"{self.group.size} ranks shared the work.")
        if errors:
            self.notes.append(f"Resumed: {len(errors)} of {len(weights)} tensors were finished.")
        parts = self.group.gather(lambda: self._fill(drafts, errors, work))
        total = sum(weight.spec.nbytes for weight in weights)
        self.progress(total, total)
        errors |= {name: error for part in parts for name, error in part.items()}
        texts = {CARD: self.card(errors)} if self.card else {}
        texts |= container.descriptions(shards, config)
        self.group.on_rank_zero(lambda: self.publish([*names.items()], texts))
        return errors

    def _fill(
        self, drafts: dict[Path, container.Shard], finished: dict[str, float], work: WriteWeight
    ) -> dict[str, float]:
        """Write this rank's share of the unfinished weights, and return their errors.

        A draft is recorded in the journal as soon as this rank has written its last weight there.
        """
        draft_of = {w.name: draft for draft, shard in drafts.items() for w in shard.weights}
        left = [[w for w in s.weights if w.name not in finished] for s in drafts.values()]
        share = partition(left, self.group.machines, self.group.rank)
        counts = Counter(draft_of[weight.name] for weight in share)
        locations: dict[str, TensorLocation] = {}
        for draft in counts:
            locations |= drafts[draft].allocate(draft)

        total = sum(weight.spec.nbytes for shard in drafts.values() for weight in shard.weights)
        done = total - sum(weight.spec.nbytes for batch in left for weight in batch)
        errors: dict[Path, dict[str, float]] = defaultdict(dict)
        ends: dict[Path, int] = defaultdict(int)
        results = self._stream(share, lambda w, worker: work(w, worker, locations), done, total)
        with closing(results):
            for weight, error in results:
                draft = draft_of[weight.name]
                errors[draft][weight.name] = error
                filled = (locations[key] for key, spec in weight.stored.items() if spec.nbytes)
                ends[draft] = max([ends[draft], *(s.offset + s.spec.nbytes for s in filled)])
                if len(errors[draft]) == counts[draft] and not self.journal.overwrite:
                    self.journal.record(draft, ends[draft], errors[draft])
        # Compare size and mtime, but not ctime: a chmod or a new link is harmless.
        now = self.source.fingerprints()
        if any(now[name][:2] != before[:2] for name, before in self._fingerprints.items()):
            raise InputError(f"{self.source.name} changed while it was being read")
        return {name: error for part in errors.values() for name, error in part.items()}

    def publish(self, files: list[tuple[Path, str]], texts: Mapping[str, str]) -> None:
        """On rank 0: move the side files, then `files`, then `texts` to their names in OUT."""
        if self.file and self.file.exists() and all(path.exists() for path, _ in files):
            raise WeightpressError(f"output {self.file} has appeared meanwhile; move it away")
        if not self.file:
            files = container.stage(self.journal.folder, self.source.side_files, files, texts)
        for path, _ in files:
            if path.exists():  # else an earlier run has already published it
                sync(path)
        self.journal.publish(files)


@contextmanager
def open_output(
    out: Location,
    max_shard_size: int | str,
    distributed: bool = False,
    backend: Backend = "torch",
    device: torch.device | str | None = "cpu",
    progress: Progress | None = None,
    overwrite: bool = False,
    takes_gguf: bool = False,
) -> Iterator[Output]:
    """Open OUT for writing.

    Bad input in a new job leaves nothing behind. Any other failure keeps the finished work.
    With `overwrite`, OUT may hold files. A model among them stays until the new one is whole, and
    the job is not resumable.
    """
    limit = container.parse_size(max_shard_size)
    progress = progress or (lambda done, total: None)
    file = _gguf_output(out, limit, takes_gguf)
    folder = file.with_name(f".{file.name}.unfinished") if file else None
    if file and folder and file.exists() and not (folder / PARTIAL / JOB).exists():
        raise InputError(f"output {file} exists. Move it away, or name a new file")
    with join_process_group(distributed) as group:
        try:
            journal, device = Journal(folder or out, overwrite), group.device(device)
        except OSError as error:
            raise InputError(f"cannot write {out}: {error}") from error
        backend = resolve_backend(backend, device)
        output = Output(journal, group, limit, backend, device, progress, file=file)
        keep = False
        try:
            yield output
        except BaseException as error:
            keep = journal.outlives(error)
            if keep and journal.ours:
                output.warn([f"The finished work is kept; the same command completes {out}."])
            if isinstance(error, OSError) and hasattr(output, "source"):
                raise WeightpressError(f"cannot write {out}: {error}") from error
            raise
        finally:
            if group.rank == 0:
                journal.close(keep)
            if group.rank == 0 and folder:
                with suppress(OSError):
                    folder.rmdir()


def _gguf_output(out: Location, limit: int, allowed: bool) -> Path | None:
    if not is_gguf(out):
        return None
    if not allowed:
        raise InputError(f"{out} names a GGUF file, which only compress and convert write")
    if limit != container.parse_size(container.DEFAULT_SHARD_SIZE):
        raise InputError("a GGUF file is written in one piece; llama-gguf-split can cut it")
    return Path(os.path.realpath(os.path.expanduser(path_name(out, "the output"))))
