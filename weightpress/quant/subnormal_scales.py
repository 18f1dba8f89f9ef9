"""fp16 scales of so few bits that rounding them to nearest would clip or wipe their groups.

Every peer rounds a scale to nearest. A scale of 1.4 ulps then clips its group by 30%, and one under
half an ulp loses the group altogether. In bf16 and fp32 that takes weights below 1e-36.
"""

import torch

FP16_ULP = 2.0**-24  # the smallest subnormal


def raise_if_clipped(scales: torch.Tensor, extents: torch.Tensor, steps: float) -> torch.Tensor:
    """`scales`, which are `extents / steps` as stored, with the next fp16 for each too small."""
    if scales.dtype != torch.float16:
        return scales
    tolerated = max(4, steps / 16)  # clipping by fewer steps costs less than a coarser scale
    clipped = extents.float() > scales.float() * (steps + tolerated)
    return torch.where(clipped, scales + FP16_ULP, scales)
