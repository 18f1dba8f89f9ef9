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
_WARPS_PER_SM = {"sm_86": 48, "sm_87": 48, "sm_89": 48, "sm_120": 48, "sm_121": 48}  # else 64


def occupancy(target: Target, warps: int, registers: int, shared: int) -> float | None:
    """The share of an SM's warp slots that a kernel can fill. None on AMD.

    `registers` are those of a thread, and `shared` the bytes of a program.
    """
    if not target.name.startswith("sm_"):
        return None
    slots = _WARPS_PER_SM.get(target.name, 64)
    # Each quarter of an SM has 512 registers for a lane, and gives them out by eights.
    by_registers = 4 * (512 // (8 * -(-max(registers, 1) // 8))) // warps
    by_shared = (target.shared + 1024) // (128 * -(-shared // 128) + 1024)  # 1 KB is the driver's
    most_programs = 32 if slots == 64 else 16 if target.name in ("sm_86", "sm_87") else 24
    return min(slots // warps, by_registers, by_shared, most_programs) * warps / slots
