"""`inspect`: what a checkpoint holds, from its headers and config.json alone."""

from weightpress.checkpoint.io.source import Location
from weightpress.checkpoint.reader import open_checkpoint
from weightpress.checkpoint.report import Report, describe


def inspect(src: Location) -> Report:
    """List each tensor's shape, format and size. Weights on the Hub are not downloaded."""
    weights = open_checkpoint(src, headers_only=True).weights
    return Report(tuple(map(describe, weights.values())))
