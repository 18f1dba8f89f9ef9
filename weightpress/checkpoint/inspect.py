"""`inspect`: what a checkpoint holds, from its headers and config.json alone."""

from weightpress.checkpoint.io.source import Address, Location
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.checkpoint.report import Report, describe


def inspect(src: Location, *, revision: str | None = None, subfolder: str | None = None) -> Report:
    """List each tensor's shape, format and size. Weights on the Hub are not downloaded."""
    checkpoint = open_checkpoint(Address(src, revision, subfolder), headers_only=True)
    rows = map(describe, checkpoint.weights.values())
    return Report(tuple(rows), notes=tuple(checkpoint.source.caveats))
