"""The shapes that are measured, and the speed that each kernel aims at."""

from weightpress.formats.base import Format

# The first is the one that the targets are set for.
SHAPES = [(8192, 28672), (4096, 4096), (14336, 4096), (4096, 14336)]

_FIXED_SIZE = {"encode": 0.88, "decode": 0.90}
_SHARES = {"bitmask": {"encode": 0.55, "decode": 0.80}}


def target_share(format: Format, operation: str) -> float:
    """The aim, as a share of a copy's bandwidth, counting each input and output byte once."""
    if operation == "encode" and format.options.get("strategy") == "tensor":
        return 0.50  # the weight must be read twice
    return _SHARES.get(format.name, _FIXED_SIZE)[operation]
