"""What identifies a compute layout, and which tensors it has."""

import functools
import json
from typing import NamedTuple

import torch

from weightpress.layouts.tensor_core.interleave import Interleave, interleaves

# The dtype that holds one code of each element.
ELEMENTS = {
    "int4": torch.int8,
    "e2m1": torch.uint8,
    "nf4": torch.uint8,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}

# Two slots of these make one 16-bit entry of a table. The matmul has a shorter path for the bytes
# that nearly every weight keeps to: e8m0 up to 2, and e4m3 that is a number above 0.
BYTE_SCALES = {"e8m0": range(0x81), "e4m3": range(0x01, 0x7F)}

# A layout's tensors. All are integers, so that casting a module cannot touch them.
#   codes, masks, starts  see `weave`, `compact` and `window`
#   exceptions            see `window`
#   scales, zeros         see `tables`
#   divisors              float32 for each row, as a table: they go with scales in e4m3
#   places                int32 [N]: the stored rows' numbers, then those of the rows of zeros
#   order                 int32 [128 * steps]: each stored column's number, or K for padding
PARTS = (
    "codes",
    "masks",
    "starts",
    "outliers",
    "scales",
    "zeros",
    "global_scale",
    "places",
    "perm",
)


def bits_of(element: str) -> int:
    return 4 if element in ("int4", "e2m1", "nf4") else 8 * ELEMENTS[element].itemsize


class ComputeLayout(NamedTuple):
    storage: str  # "plain", "2:4", "bitmask" or "lossless"
    element: str  # one of ELEMENTS
    group: int  # the stored columns that share a scale, 8 to 128; or 0 for whole rows
    scale: str  # the scales' dtype, "e8m0" or "e4m3"; empty if there are none
    zeros: bool
    permuted: bool  # whether columns are moved, to bring each group together
    N: int
    K: int
    stored: int  # the rows that are not left out as zeros
    steps: int  # of 128 stored columns
    fast_scales: bool  # whether this is e2m1 whose scales all lie in their range in BYTE_SCALES

    @property
    def key(self) -> str:
        """The layout as an argument of a torch operator."""
        return json.dumps(self)

    @property
    def interleaves(self) -> tuple[Interleave, ...]:
        return interleaves(self.storage, self.element, bits_of(self.element))

    @property
    def names(self) -> list[str]:
        """Those of PARTS that it has."""
        has: tuple[object, ...] = (True, self.storage != "plain")
        has += (self.storage in ("bitmask", "lossless"), self.storage == "lossless")
        has += (self.scale, self.zeros, self.scale == "e4m3", self.stored < self.N, self.permuted)
        return [name for name, present in zip(PARTS, has, strict=True) if present]

    def __str__(self) -> str:
        byte = f".{self.scale}" if self.scale in BYTE_SCALES else ""
        return f"{self.storage}.{self.element}" + (f".g{self.group}" if self.group else "") + byte


@functools.cache
def parse(key: str) -> ComputeLayout:
    return ComputeLayout(*json.loads(key))
