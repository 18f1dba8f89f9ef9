"""Writes a diffusers pipeline: some of its models anew, and the rest as copies.

Each model that is written anew is a job of its own, in the hidden folder of OUT. All are moved into
OUT at the end, model_index.json last, so a pipeline too appears whole and can be resumed.
"""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from weightpress.checkpoint.inspect import inspect_source
from weightpress.checkpoint.io.container import as_text
from weightpress.checkpoint.io.filenames import (
    CARD,
    CONFIG,
    MODEL_INDEX,
    PARTIAL,
    QUANTIZER_CONFIGS,
    without_variant,
)
from weightpress.checkpoint.io.folder import list_files
from weightpress.checkpoint.io.source import Json, Source
from weightpress.checkpoint.report import Report, join_reports
from weightpress.checkpoint.runner.journal import Journal
from weightpress.checkpoint.runner.output import Output

WriteModel = Callable[[Output, Source], Report]


def plan_pipeline(output: Output, source: Source, writers: Mapping[str, WriteModel]) -> Report:
    """The report of a dry run, whose `writers` write nothing."""
    output.account_for(source)
    reports = {
        name: write(_part_of(output, output.journal), source.components[name])
        for name, write in writers.items()
    }
    return _report(output, source, reports)


def write_pipeline(
    output: Output,
    source: Source,
    options: Json,
    writers: Mapping[str, WriteModel],
    card: Callable[[Report], str] | None,
) -> Report:
    """Write each component that has a writer, copy the others, and publish OUT."""
    copies = dict(source.side_files)
    for name in source.components.keys() - writers.keys():
        copies |= {f"{name}/{file}": p for file, p in _files_of(source.components[name]).items()}
    output.begin(replace(source, side_files=copies), options)

    sizes = {name: _dense_bytes(source.components[name]) for name in writers}
    reports: dict[str, Report] = {}
    for name, write in writers.items():
        span = sum(sizes[done] for done in reports), sizes[name], sum(sizes.values())
        reports[name] = _write_part(output, name, source.components[name], write, span)
    report = _report(output, source, reports)

    def publish() -> None:
        folders = {name: output.journal.folder / f"{name}.part" for name in writers}
        files = [(at / f, f"{name}/{f}") for name, at in folders.items() for f in list_files(at)]
        texts = {CARD: card(report)} if card else {}
        output.publish(files, texts | {MODEL_INDEX: as_text(source.config)})

    output.group.on_rank_zero(publish)
    return report


def _dense_bytes(model: Source) -> int:
    return inspect_source(model).dense_nbytes


def _files_of(model: Source) -> dict[str, Path]:
    """The one form of the weights that was opened, under the name that loaders look for."""
    assert model.folder is not None
    assert model.entry is not None
    shards = {path for path in model.paths.values() if path != model.entry}
    files = {name: path for name, path in model.side_files.items() if name not in QUANTIZER_CONFIGS}
    files |= {path.relative_to(model.folder).as_posix(): path for path in shards}
    return files | {without_variant(model.entry.name): model.entry, CONFIG: model.folder / CONFIG}


def _part_of(output: Output, journal: Journal) -> Output:
    shared = output.group, output.max_shard_bytes, output.backend, output.device, output.progress
    return Output(journal, *shared)


def _write_part(
    output: Output, name: str, model: Source, write: WriteModel, span: tuple[int, int, int]
) -> Report:
    """`span` has the bytes before this model, its own, and those of all, for the progress."""
    folder, record = output.journal.folder / f"{name}.part", f"{name}.report"

    def finished() -> Json | None:
        found: Json | None = output.journal.read(record) if folder.exists() else None
        if not found and folder.exists() and not (folder / PARTIAL).exists():
            shutil.rmtree(folder)  # it was written, but the job died before it could note that
        return found

    if earlier := output.group.on_rank_zero(finished):
        output.notes.append(f"Resumed: {name} was finished.")
        return Report.from_dict(earlier)
    part, (before, size, total) = _part_of(output, Journal(folder, overwrite=False)), span
    part.progress = lambda done, own: output.progress(before + size * done // (own or 1), total)
    output.group.gather(lambda: None)  # every rank has seen the folder before any writes to it
    keep = True  # after a failure, the pipeline's journal decides what stays
    try:
        report, keep = write(part, model), False
    finally:
        if output.group.rank == 0:
            part.journal.close(keep)
    output.group.on_rank_zero(lambda: output.journal.write(record, report.to_dict()))
    return report


def _report(output: Output, source: Source, written: Mapping[str, Report]) -> Report:
    reports = {}
    for name, model in source.components.items():
        if name not in written:
            output.warn([f"{name}: {warning}" for warning in model.warnings])
        reports[name] = written.get(name) or _report_of_copy(model)
    whole = join_reports(reports)
    notes, warnings = (*output.notes, *whole.notes), (*output.warnings, *whole.warnings)
    return replace(whole, notes=notes, warnings=warnings)


def _report_of_copy(model: Source) -> Report:
    rows = inspect_source(model).tensors
    copied = (row if row.format else replace(row, reason="copied", error=0.0) for row in rows)
    return Report(tuple(copied), notes=tuple(model.notes))
