"""What the codes and scales that torch has no arithmetic for are worth, in fp32."""

import torch

from weightpress.quant.nf4_levels import LEVELS

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def e2m1_values(codes: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
    return table.to(codes.device)[codes.int()]


def nf4_values(codes: torch.Tensor) -> torch.Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32, device=codes.device)[codes.int()]


def scale_values(scales: torch.Tensor, kind: str) -> torch.Tensor:
    """`kind` is "e8m0" or "e4m3" for bytes, and empty for floats. In e8m0, 255 is infinity."""
    if kind == "e8m0":
        return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return (scales.view(torch.float8_e4m3fn) if kind else scales).float()
