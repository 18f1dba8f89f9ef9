"""The GPUs that kernels can be compiled for without having one."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    processors: int  # SMs, or on AMD compute units
    shared: int  # bytes of shared memory that one program may use


# An A100, A10, L40S, H100, B200, RTX 5090 and MI300X.
TARGETS = {
    name: Target(name, processors, shared << 10)
    for name, processors, shared in [
        ("sm_80", 108, 163),
        ("sm_86", 72, 99),
        ("sm_89", 142, 99),
        ("sm_90", 132, 227),
        ("sm_100", 148, 227),
        ("sm_120", 170, 99),
        ("gfx942", 304, 64),
    ]
}
