"""llama.cpp's block types, as data for their references, kernels and files.

A *block* is 32 or 256 consecutive weights of a row, with their scales, in a few bytes. A weight is

    (d * a) * q            with q signed, or a level of a table
    (d * a) * q - m * b    with q unsigned; a block of 32 has `d * q + m`

The fp16 `d` and `m` belong to the block. In a block of 256, each group of 16 or 32 weights has the
small integers `a` and `b`, its *factors*. Every product is exact in fp32.
"""

from typing import NamedTuple

from weightpress.quant.elements import E2M1, INT, IQ4, ElementType


class Plane(NamedTuple):
    """Fields of `bits` from byte `at` on, in runs of `run` bytes.

    A run holds the lowest field of each of its bytes, then the next field of each, and so on.
    """

    at: int
    bits: int
    run: int


class BlockType(NamedTuple):
    name: str  # llama.cpp's
    id: int
    size: int  # weights
    nbytes: int
    element: ElementType
    codes: tuple[Plane, ...]  # lowest bits first. Raised to be unsigned, except in 8 bits
    d: int  # where it lies. MXFP4 has an exponent of one byte there
    m: int | None = None
    group: int = 32
    factors: tuple[Plane, ...] = ()  # like `codes`: every a, then any b. Q4_K's bits are scattered

    @property
    def factor_bits(self) -> int:
        return sum(plane.bits for plane in self.factors)

    @property
    def scattered(self) -> bool:
        return len(self.factors) == 1 and self.factor_bits == 6


def _planes(*planes: tuple[int, int, int]) -> tuple[Plane, ...]:
    return tuple(Plane(*plane) for plane in planes)


_SIX_BITS = _planes((4, 6, 12))
_TYPES = (
    BlockType("Q4_0", 2, 32, 18, INT[4], _planes((2, 4, 16)), 0),
    BlockType("Q4_1", 3, 32, 20, INT[4], _planes((4, 4, 16)), 0, 2),
    BlockType("Q5_0", 6, 32, 22, INT[5], _planes((6, 4, 16), (2, 1, 1)), 0),
    BlockType("Q5_1", 7, 32, 24, INT[5], _planes((8, 4, 16), (4, 1, 1)), 0, 2),
    BlockType("Q8_0", 8, 32, 34, INT[8], _planes((2, 8, 32)), 0),
    BlockType("Q2_K", 10, 256, 84, INT[2], _planes((16, 2, 32)), 80, 82, 16, _planes((0, 4, 16))),
    BlockType(
        "Q3_K",
        11,
        256,
        110,
        INT[3],
        _planes((32, 2, 32), (0, 1, 32)),
        108,
        None,
        16,
        _planes((96, 4, 8), (104, 2, 4)),
    ),
    BlockType("Q4_K", 12, 256, 144, INT[4], _planes((16, 4, 32)), 0, 2, 32, _SIX_BITS),
    BlockType("Q5_K", 13, 256, 176, INT[5], _planes((48, 4, 32), (16, 1, 32)), 0, 2, 32, _SIX_BITS),
    BlockType(
        "Q6_K",
        14,
        256,
        210,
        INT[6],
        _planes((0, 4, 64), (128, 2, 32)),
        208,
        None,
        16,
        _planes((192, 8, 16)),
    ),
    BlockType("IQ4_NL", 20, 32, 18, IQ4, _planes((2, 4, 16)), 0),
    BlockType(
        "IQ4_XS", 23, 256, 136, IQ4, _planes((8, 4, 16)), 0, None, 32, _planes((4, 4, 1), (2, 2, 1))
    ),
    BlockType("MXFP4", 39, 32, 17, E2M1, _planes((1, 4, 16)), 0),
)
BLOCK_TYPES = {block.name: block for block in _TYPES}


def multipliers(block: BlockType) -> tuple[float, ...]:
    """What a search tries: the level that a group's extreme, or with offsets its range, maps to."""
    if block.element is IQ4:
        return (*range(-142, -111, 2), *range(104, 126, 3))
    half = 1 << block.element.bits - 1
    if block.m is None:
        other_end = (half + step / 10 for step in range(-9, 10, 2))
        return (*(-half - step / 10 for step in range(-9, 10)), *other_end)
    return tuple(2 * half - 1 + step / 10 for step in range(-9, 11))


def stretches(block: BlockType, weighted: bool) -> tuple[float, ...]:
    """What a search divides `d` and `m` by. It pays where a few columns matter most."""
    if not (weighted and block.factors):
        return (1,)
    most = (1 << block.factor_bits) - 1 if block.m else 1 << block.factor_bits - 1
    return (1, *(1 + 0.3 * step / most for step in range(-6, 7) if step))
