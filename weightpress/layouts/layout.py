"""What identifies a compute layout, and which tensors it has."""

import functools
import json
from typing import NamedTuple

import torch

from weightpress.layouts.weave import Weave, weaves

# The dtype that holds one code of each element.
ELEMENTS = {
    "int4": torch.int8,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}

# A layout's tensors. All are integers, so that casting a module cannot touch them.
#   codes, masks, starts  see `weave` and `compact`
#   scales, zeros         see `tables`
#   places                int32 [N]: the stored rows' numbers, then those of the rows of zeros
#   order                 int32 [128 * steps]: each stored column's number, or K for padding
PARTS = ("codes", "masks", "starts", "scales", "zeros", "places", "order")


def bits_of(element: str) -> int:
    return 4 if element == "int4" else 8 * ELEMENTS[element].itemsize


class Layout(NamedTuple):
    storage: str  # "plain", "2:4" or "bitmask"
    element: str  # one of ELEMENTS
    group: int  # the stored columns that share a scale, 8 to 128; or 0 for whole rows
    scale: str  # the scales' dtype; empty if there are none
    zeros: bool
    ordered: bool  # whether columns are moved, to bring each group together
    N: int
    K: int
    stored: int  # the rows that are not left out as zeros
    steps: int  # of 128 stored columns

    @property
    def key(self) -> str:
        """The layout as an argument of a torch operator."""
        return json.dumps(self)

    @property
    def weaves(self) -> tuple[Weave, ...]:
        return weaves(self.storage, bits_of(self.element))

    @property
    def names(self) -> list[str]:
        """Those of PARTS that it has."""
        sparse, bitmask = self.storage != "plain", self.storage == "bitmask"
        has = (True, sparse, bitmask, self.scale, self.zeros, self.stored < self.N, self.ordered)
        return [name for name, present in zip(PARTS, has, strict=True) if present]

    def __str__(self) -> str:
        return f"{self.storage}.{self.element}" + (f".g{self.group}" if self.group else "")


@functools.cache
def parse(key: str) -> Layout:
    return Layout(*json.loads(key))
