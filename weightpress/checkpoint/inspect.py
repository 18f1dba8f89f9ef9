"""`inspect`: what a checkpoint holds, from its headers and config.json alone."""

from weightpress.checkpoint.io.source import Address, Location
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.checkpoint.report import Report, describe


def inspect(src: Location, *, revision: str | None = None, subfolder: str | None = None) -> Report:
    """List each tensor's shape, format and size. Weights on the Hub are not downloaded."""
    weights = open_checkpoint(Address(src, revision, subfolder), headers_only=True).weights
    return Report(tuple(map(describe, weights.values())))
