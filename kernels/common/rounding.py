"""Rounds fp32 numbers to the nearest value of an element type, and leaves them in fp32."""

import triton
import triton.language as tl

from weightpress.quant.elements import IQ4, ElementType, IntegerType
from weightpress.quant.nf4_levels import LEVELS

_SHIFTER = tl.constexpr(1.5 * 2**23)  # adding it leaves no bit below 1


def constants(element: ElementType) -> dict[str, object]:
    """The constexprs by which `nearest` knows an element type."""
    kind = "int" if isinstance(element, IntegerType) else element.name
    return {"KIND": kind, "LOW": float(element.min), "HIGH": float(element.max)}


@triton.constexpr_function
def _level(kind: str, index: int) -> float:
    return (LEVELS if kind == "nf4" else IQ4.levels)[index]


@triton.jit
def table_index(x: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """The index of the nearest of 16 ascending levels whose midpoints fp32 holds."""
    index = tl.zeros(x.shape, tl.int32)
    for i in tl.static_range(15):
        index += (x > (LEVELS[i] + LEVELS[i + 1]) / 2).to(tl.int32)
    return index


@triton.jit
def nearest(x: tl.tensor, KIND: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Saturates, and breaks ties as `ElementType.to_codes` does."""
    x = tl.minimum(tl.maximum(x, LOW), HIGH)
    if KIND == "nf4" or KIND == "iq4":
        level = tl.full(x.shape, LOW, tl.float32)
        for i in tl.static_range(15):
            below, above = tl.full((), _level(KIND, i), tl.float32), _level(KIND, i + 1)
            level = tl.where(x > (below + above) * 0.5, above, level)
    elif KIND == "int":
        level = x + _SHIFTER - _SHIFTER
    else:
        # A small float's spacing follows x's exponent, down to that of its subnormals.
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        if KIND == "e2m1":
            shifter = tl.maximum(power, 1.0) * (_SHIFTER / 2)
        else:
            shifter = tl.maximum(power, 2.0**-6) * (_SHIFTER / 8)
        level = x + shifter - shifter
    return level
