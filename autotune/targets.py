"""GPUs to compile for."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    processors: int
    shared: int  # bytes of shared memory for one program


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
