"""A block type as the kernels take it."""

import functools
from dataclasses import dataclass
from typing import Any

from weightpress.kernels.common.constants import Constants
from weightpress.quant.elements import E2M1, IQ4
from weightpress.quant.gguf_blocks import BlockType


@dataclass(frozen=True, eq=False, repr=False)
class BlockLayout(Constants):
    SIZE: int
    BYTES: int
    GROUP: int
    BITS: int
    IQ4: bool  # these two say that a code is an index into a table
    MXFP4: bool
    CODES: Any  # each plane's (at, bits, run), in one flat tuple
    FACTORS: Any
    FACTOR_BITS: int
    SCATTERED: bool
    D: int
    M: int  # 0 without offsets


@functools.cache
def layout_of(block: BlockType) -> BlockLayout:
    sizes = block.size, block.nbytes, block.group, block.element.bits
    codes, factors = (sum(map(tuple, planes), ()) for planes in (block.codes, block.factors))
    tables = block.element is IQ4, block.element is E2M1
    rest = block.factor_bits, block.scattered, block.d, block.m or 0
    return BlockLayout(*sizes, *tables, codes, factors, *rest)
