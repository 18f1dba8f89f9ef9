"""Counts what the compiled kernels execute, and fails where that would rule out their targets.

This runs under ptxrun, an emulator of PTX that is not part of this repository:
python -m ptxrun -m bench.counts codecs|matmul [FORMAT...]. It prints a Markdown table.
Counts are not timings.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import ptxrun
import torch

import weightpress as wp
from bench.targets import activation_kinds, target_share, target_speed_up
from weightpress.bits import same_bits, same_tensors
from weightpress.checkpoint.report import relative_error
from weightpress.formats.base import Format, Spec
from weightpress.formats.registry import all_variants
from weightpress.matmul.reference import round_activations
from weightpress.ops import decode, encode_as

_BYTES_PER_US = 3.0e6  # an H100's copy bandwidth
_SECTORS_PER_US = 4 * 132 * 1980  # what its L1 caches serve: four per SM and clock
_ROOM = 0.8  # arithmetic may take this share of the time that the target allows


def assess(
    launches: list[Any], allowed_us: float, weights: int, bound_memory: bool = True
) -> tuple[list[str], bool]:
    """One call's cells of the table, and whether it is within every limit."""
    floors: dict[str, float] = defaultdict(float)
    for launch in launches:
        for resource, floor in launch.floors_us.items():
            floors[resource] += floor
        floors["L1"] += launch.sectors_requested / _SECTORS_PER_US
    memory = floors.pop("memory") / allowed_us
    busiest = max(floors, key=floors.__getitem__)
    main = max(launches, key=lambda launch: launch.sass_instructions)
    fills = main.programs >= 128 and main.programs * main.warps >= 1024
    spills = any(launch.spill_bytes for launch in launches)
    cells = [
        f"{32 * sum(launch.sass_instructions for launch in launches) / weights:.1f}",
        str(max(launch.registers for launch in launches)) + (" and spills" if spills else ""),
        f"{floors[busiest] / allowed_us:.0%} {busiest}",
        f"{memory:.0%}",
    ]
    room = floors[busiest] < _ROOM * allowed_us and (memory <= 1 or not bound_memory)
    return cells, fills and not spills and room


def count_codec(format: Format, spec: Spec) -> bool:
    weight = format.example(spec, torch.Generator().manual_seed(0))
    packed = encode_as(format, weight, "torch")
    calls: dict[str, Callable[[], bool]] = {
        "encode": lambda: same_tensors(encode_as(format, weight, "triton").tensors, packed.tensors),
        "decode": lambda: same_bits(decode(packed, backend="triton"), decode(packed)),
    }
    row, passed = [str(format)], True
    for operation, call in calls.items():
        with ptxrun.profile() as launches:
            right = call()
        bandwidth = _BYTES_PER_US * (target_share(format, operation) or 1)
        cells, within = assess(
            launches, (weight.nbytes + packed.nbytes) / bandwidth, weight.numel()
        )
        row += cells
        passed = passed and right and within
    print("|", " | ".join(row), "|" if passed else "| FAILS", flush=True)
    return passed


def count_matmul(format: Format, activations: str | None, spec: Spec) -> bool:
    generator = torch.Generator().manual_seed(0)
    packed = encode_as(format, format.example(spec, generator), "torch")
    prepared = wp.prepare(packed)
    row, passed = [str(format) + (f", {activations} activations" if activations else "")], True
    for M in (1, 16):
        x = torch.randn(M, spec.shape[1], generator=generator).to(spec.dtype)
        with ptxrun.profile() as launches:
            y = wp.linear(x, prepared, activations=activations, backend="triton")
        seen = round_activations(x, activations) if activations else x
        right = relative_error(y, seen.float() @ decode(packed).float().T) < 5e-3
        allowed_us = spec.nbytes / _BYTES_PER_US / (target_speed_up(format, activations, M) or 1)
        cells, within = assess(launches, allowed_us, spec.numel, M == 1)
        row += cells
        passed = passed and right and within
    print("|", " | ".join(row), "|" if passed else "| FAILS", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", choices=["codecs", "matmul"])
    parser.add_argument("formats", nargs="*", help="by default all that have a target")
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--defaults", action="store_true", help="only the default options")
    arguments = parser.parse_args()
    spec = Spec(tuple(arguments.shape), getattr(torch, arguments.dtype))
    first, second = ("Encode", "Decode") if arguments.kernels == "codecs" else ("M = 1", "M = 16")
    columns = ["registers", "busiest", "memory"]
    print("|", " | ".join(["Format", first, *columns, second, *columns]), "|")
    print("| --- " * 9 + "|")
    formats = [f for f in all_variants() if f.name in (arguments.formats or [f.name])]
    formats = [f for f in formats if f == type(f)() or not arguments.defaults]
    if arguments.kernels == "codecs":
        return sum(not count_codec(f, spec) for f in formats if target_share(f, "encode"))
    cases = [(f, kind) for f in formats for kind in activation_kinds(f)]
    return sum(not count_matmul(*case, spec) for case in cases if target_speed_up(*case, 1))


if __name__ == "__main__":
    raise SystemExit(main())
