"""Paddle's rounding of weights to codes. Ties go away from zero.

Paddle's implementations scale a weight in different ways, which give different codes:

    METHOD          Paddle computes         where
    "scale"         w / scale               on the CPU
    "divide"        w / scale               on the CPU, with the fp32 scales of layout "plain"
    "reciprocal"    w * (1 / scale)         in CUDA, for 4 bits in layout "sm70"
    "absmax"        w / absmax * QMAX       in CUDA otherwise

Only "divide" needs a division for each weight. The others multiply by factors computed per row.
"""

import triton
import triton.language as tl

from weightpress.kernels.codecs.paddle.layout import PaddleParams
from weightpress.kernels.common.numerics import nearest_integer, widen


def rounding_method(params: PaddleParams, rounding: str) -> str:
    """The METHOD for the option `rounding`, which is "cpu" or "cuda"."""
    if rounding == "cpu":
        return "divide" if params.layout == "plain" else "scale"
    return "reciprocal" if (params.layout, params.bits) == ("sm70", 4) else "absmax"


@triton.jit
def row_factors(
    absmax: tl.tensor, scale: tl.tensor, METHOD: tl.constexpr, BITS: tl.constexpr
) -> tl.tuple:
    """What `quantize_chunk` needs for each row, as columns [rows, 1].

    For "divide" that is `(scale,)`. Otherwise it is `(boost, nudge, factor)`, and the code is
    `(w * boost + nudge) * factor`, clamped and rounded.
    """
    if METHOD == "divide":
        factors: tl.tuple = (scale[:, None],)
    elif METHOD == "reciprocal":
        # Two finite factors stand in for an infinite one, so that a weight of 0 gives code 0.
        factor = tl.math.div_rn(1.0, scale)[:, None]
        finite = factor < float("inf")
        factors = (tl.where(finite, 1.0, 2.0**64), 0.0, tl.where(finite, factor, 2.0**88))
    else:
        # With 11-bit significands, w / scale and w * QMAX / absmax are either exact ties or at a
        # relative distance of 2**-19 or more from a tie. Paddle's own roundings move no tie, and
        # the errors here add up to 2**-22. So a factor that is too large by 2**-21 sends ties away
        # from zero and changes nothing else.
        QMAX: tl.constexpr = (1 << (BITS - 1)) - 1
        divisor = scale if METHOD == "scale" else absmax
        boost = tl.where(divisor < 2.0**-64, 2.0**64, 1.0)  # keeps the factor finite
        DIVIDEND: tl.constexpr = (1 + 2.0**-21) * (1 if METHOD == "scale" else QMAX)
        factor = tl.math.div_rn(DIVIDEND, divisor * boost)
        # With a divisor of 0, a nonzero weight saturates, and the nudge gives 0 / 0 Paddle's code.
        factor = tl.where(divisor == 0, 2.0**88, factor)
        if BITS == 8:
            nudge = tl.where(divisor == 0, 2.0**-80, 0.0)
        elif METHOD == "scale":
            nudge = tl.where(divisor == 0, -1.0, 0.0)
            boost = tl.where(divisor == 0, 0.0, boost)
        else:
            nudge = tl.zeros_like(divisor)
        factors = (boost[:, None], nudge[:, None], factor[:, None])
    return factors


@triton.jit
def quantize_chunk(
    chunk: tl.tuple, factors: tl.tuple, METHOD: tl.constexpr, BITS: tl.constexpr, BIAS: tl.constexpr
) -> tl.tuple:
    """The stored fields for `chunk`, one int32 tile for each way."""
    QMAX: tl.constexpr = (1 << (BITS - 1)) - 1.0
    fields: tl.tuple = ()
    for way in tl.static_range(len(chunk)):
        w = widen(chunk[way])
        if METHOD == "divide":
            ratio = tl.where(factors[0] == 0, QMAX, tl.math.div_rn(w, factors[0]))
        else:
            ratio = tl.fma(w, factors[0], factors[1]) * factors[2]
        ratio = tl.clamp(ratio, -QMAX, QMAX)
        if METHOD == "divide" or METHOD == "reciprocal":
            # Setting the last bit moves a tie away from zero, and no other number past a tie.
            ratio = (ratio.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
        code = nearest_integer(ratio)
        fields += (code + BIAS if BIAS > 0 else code & ((1 << BITS) - 1),)
    return fields
