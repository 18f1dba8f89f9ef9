"""fp16 scales of so few bits that rounding them to nearest would clip or wipe their groups."""

import triton
import triton.language as tl

FP16_ULP = tl.constexpr(2.0**-24)  # the smallest subnormal


@triton.constexpr_function
def _reach(steps: float) -> float:
    """Clipping a group of up to this many steps costs less than a coarser scale."""
    return steps + max(4.0, steps / 16)


@triton.jit
def raise_if_clipped(
    scale: tl.tensor, extent: tl.tensor, STEPS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`scale`, which is `extent / STEPS` rounded to DTYPE, or the next fp16 if it is too small."""
    if tl.float16 == DTYPE:
        clipped = extent > scale * _reach(STEPS)
        scale = tl.where(clipped, scale + FP16_ULP, scale)
    return scale
