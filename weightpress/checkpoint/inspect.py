"""`inspect`: what a checkpoint holds, from its headers and config.json alone."""

from weightpress.checkpoint.io.source import Address, Location, Source
from weightpress.checkpoint.reader import checkpoint_of, open_any
from weightpress.checkpoint.report import Report, describe, join_reports


def inspect(src: Location, *, revision: str | None = None, subfolder: str | None = None) -> Report:
    """List each tensor's shape, format and size. Weights on the Hub are not downloaded."""
    return inspect_source(open_any(Address(src, revision, subfolder, pipeline=True), True))


def inspect_source(source: Source) -> Report:
    if source.components:
        return join_reports({name: inspect_source(s) for name, s in source.components.items()})
    rows = map(describe, checkpoint_of(source).weights.values())
    return Report(tuple(rows), notes=tuple(source.caveats))
