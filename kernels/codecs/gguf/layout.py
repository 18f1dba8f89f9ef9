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
    codes, factors = (sum(map(tuple, planes), ()) for planes in (block.codes, block.factors))
    return BlockLayout(
        SIZE=block.size,
        BYTES=block.nbytes,
        GROUP=block.group,
        BITS=block.element.bits,
        IQ4=block.element is IQ4,
        MXFP4=block.element is E2M1,
        CODES=codes,
        FACTORS=factors,
        FACTOR_BITS=block.factor_bits,
        SCATTERED=block.scattered,
        D=block.d,
        M=block.m or 0,
    )
