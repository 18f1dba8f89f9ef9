"""What identifies a compute layout: the contract between `layouts/` and the matmuls.

This module does not import Triton.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from weightpress.errors import InputError
from weightpress.quant.elements import ELEMENTS, ElementType

# The scale types that take one byte, each with the bytes that e2m1's fast path accepts: e8m0 up to
# 2.0, and e4m3 that is a number above 0. Nearly every real weight keeps to those ranges.
BYTE_SCALES = {"e8m0": range(0x81), "e4m3": range(0x01, 0x7F)}

# The tensors that a layout may have, in the order of the kernels' arguments. All are integers, so
# that casting a module cannot touch them. The modules named are those of `layouts/tensor_core/`.
#   codes, masks, starts  see `interleave`, `bitmask` and `lossless`
#   outliers              see `lossless`
#   scales, zeros         see `scales` and `block_scales`
#   global_scale          a float32 for each row, packed like scales. It divides e4m3 scales
#   row_map               int32 [N]: the row number of each stored row, then of each pruned row
#   perm                  int32 [128 * k_tiles]: the number of each stored column, or K for padding
TENSOR_NAMES = (
    "codes",
    "masks",
    "starts",
    "outliers",
    "scales",
    "zeros",
    "global_scale",
    "row_map",
    "perm",
)

# A matmul that is ready to run. It takes x, the bias, a layout's tensors, and the experts' ends.
Runner = Callable[[torch.Tensor, torch.Tensor | None, list[torch.Tensor], Any], torch.Tensor]


class ComputeLayout(NamedTuple):
    """All that the matmul needs to know of a weight, apart from its tensors."""

    storage: str  # "plain", "2:4", "bitmask" or "lossless"
    element: str  # a key of ELEMENTS
    group_size: int  # the stored columns that share a scale, 8 to 128; or 0 for whole rows
    scale_type: str  # the name of a float dtype, a key of BYTE_SCALES, or "" without scales
    has_zeros: bool  # zero points
    permuted: bool  # whether columns are reordered, to bring each group together
    N: int
    K: int
    stored: int  # the rows that are stored. The others were pruned, and are zeros
    k_tiles: int
    fast_scales: bool  # whether this is e2m1 whose scales all lie in their range in BYTE_SCALES
    narrow_bits: int = 0  # those of an integer that is narrower than its element: 2, 3, 5, 6 or 7
    cpu_rows: int = 0  # the rows in a block of one of `layouts/cpu/`; 0 for the tensor cores
    has_offsets: bool = False  # this and factors make *block scales*; see `block_scales`
    factor_bits: int = 0  # of all factors of a group: 0, 8 or 16
    block_size: int = 0  # the stored columns that share an fp16 of those: 128, or `group_size`

    @property
    def key(self) -> str:
        """The layout as an argument of a torch operator. `parse` is the inverse."""
        return json.dumps(self)

    @property
    def element_type(self) -> ElementType:
        return ELEMENTS[self.element]

    @property
    def bits(self) -> int:
        """Of a stored code."""
        return self.narrow_bits or self.element_type.bits

    @property
    def block_rows(self) -> int:
        return self.cpu_rows or 16

    @property
    def codes_name(self) -> str:
        return f"int{self.narrow_bits}" if self.narrow_bits else self.element

    @property
    def scale_words(self) -> int:
        """Those of a block in `scales`, or 0 for whole rows."""
        bits = 8 if self.byte_scales else 32 if self.scale_type == "float32" else 16
        if not self.block_size:
            return self.group_size and 64 * bits // self.group_size
        floats = 64 * bits * (1 + self.has_offsets) // self.block_size
        return floats + 64 * self.factor_bits // self.group_size

    @property
    def zero_bits(self) -> int:
        """Of a stored zero point. Beside int2's codes, a byte would be too much."""
        return 4 if self.bits < 4 else 8

    @property
    def byte_scales(self) -> str:
        """The type of the scales if they are bytes, else the empty string."""
        return self.scale_type if self.scale_type in BYTE_SCALES else ""

    @property
    def names(self) -> list[str]:
        """The TENSOR_NAMES that this layout has. Its tensors travel as a list in this order."""
        has: tuple[object, ...] = (True, self.storage != "plain")
        has += (self.storage in ("bitmask", "lossless"), self.storage == "lossless")
        has += (self.scale_type, self.has_zeros, self.scale_type == "e4m3")
        has += (self.stored < self.N, self.permuted)
        return [name for name, present in zip(TENSOR_NAMES, has, strict=True) if present]

    def named(self, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return dict(zip(self.names, tensors, strict=True))

    def __str__(self) -> str:
        group = f"g{self.group_size}" if self.group_size else ""
        extras = self.byte_scales, "offsets" * self.has_offsets, "factors" * bool(self.factor_bits)
        return ".".join(filter(None, (self.storage, self.codes_name, group, *extras)))


@functools.cache
def parse(key: str) -> ComputeLayout:
    if not key:  # that of a `Placeholder`
        raise InputError("the layer was built on the meta device; load a state dict into it first")
    return ComputeLayout(*json.loads(key))
