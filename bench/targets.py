"""The shapes that are measured, and the speed that each kernel aims at."""

from weightpress.formats.base import Format
from weightpress.formats.stacked import Stacked

# The first is the one that the targets are set for.
SHAPES = [(8192, 28672), (4096, 4096), (14336, 4096), (4096, 14336)]

_FIXED_SIZE = {"encode": 0.88, "decode": 0.90}
_SHARES = {name: {"encode": 0.55, "decode": 0.80} for name in ("bitmask", "csr")}


def target_share(format: Format, operation: str) -> float | None:
    """The aim, as a share of a copy's bandwidth, counting each input and output byte once."""
    if isinstance(format, Stacked):
        return None  # two formats in turn, with dense codes in between
    if operation == "encode" and format.options.get("strategy") == "tensor":
        return 0.50  # the weight must be read twice
    return _SHARES.get(format.name, _FIXED_SIZE)[operation]
