"""Counts what the compiled kernels execute, and fails where that would rule out their targets.

This runs under ptxrun, an emulator of PTX that is not part of this repository:
python -m ptxrun -m bench.counts codecs|matmul|experts [FORMAT...].
Counts are not timings.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import ptxrun
import torch

import weightpress as wp
from bench import results
from bench.results import Row
from bench.targets import EXPERTS_SHARE, activation_kinds, target_share, target_speed_up
from weightpress.bits import same_bits, same_tensors
from weightpress.checkpoint.report import relative_error
from weightpress.formats.base import Format, Spec
from weightpress.formats.registry import all_variants
from weightpress.matmul.reference import round_activations
from weightpress.ops import decode, encode_as
from weightpress.stacks import Stack

_BYTES_PER_US = 3.0e6  # an H100's copy bandwidth
_SECTORS_PER_US = 4 * 132 * 1980  # what its L1 caches serve: four per SM and clock
_ROOM = 0.8  # arithmetic may take this share of the time that the target allows


def assess(launches: list[Any], allowed_us: float, weights: int, bound_memory: bool = True) -> Row:
    floors: dict[str, float] = defaultdict(float)
    for launch in launches:
        for resource, floor in launch.floors_us.items():
            floors[resource] += floor
        floors["L1"] += launch.sectors_requested / _SECTORS_PER_US
    memory = floors.pop("memory") / allowed_us
    busiest = max(floors, key=floors.__getitem__)
    main = max(launches, key=lambda launch: launch.sass_instructions)
    limits = {
        "too few warps": main.programs < 128 or main.programs * main.warps < 1024,
        "spills": any(launch.spill_bytes for launch in launches),
        "arithmetic": floors[busiest] >= _ROOM * allowed_us,
        "memory": memory > 1 and bound_memory,
    }
    return {
        "instructions": round(
            32 * sum(launch.sass_instructions for launch in launches) / weights, 1
        ),
        "registers": max(launch.registers for launch in launches),
        "busiest": f"{floors[busiest] / allowed_us:.0%} {busiest}",
        "memory": f"{memory:.0%}",
        "faults": [name for name, broken in limits.items() if broken],
    }


def _counted(row: Row, call: Callable[[], bool], allowed_us: float, weights: int) -> Row:
    with ptxrun.profile() as launches:
        right = call()
    row |= assess(launches, allowed_us, weights, row.get("M", 1) == 1)
    row["faults"] += [] if right else ["wrong output"]
    return row


def count_codecs(format: Format, spec: Spec) -> Iterator[Row]:
    if not target_share(format, "encode"):
        return
    weight = format.example(spec, torch.Generator().manual_seed(0))
    packed = encode_as(format, weight, "torch")
    calls: dict[str, Callable[[], bool]] = {
        "encode": lambda: same_tensors(encode_as(format, weight, "triton").tensors, packed.tensors),
        "decode": lambda: same_bits(decode(packed, backend="triton"), decode(packed)),
    }
    for operation, call in calls.items():
        bandwidth = _BYTES_PER_US * (target_share(format, operation) or 1)
        allowed_us = (weight.nbytes + packed.nbytes) / bandwidth
        yield _counted({"operation": operation}, call, allowed_us, weight.numel())


_seen: set[tuple[object, ...]] = set()


def count_matmul(format: Format, spec: Spec, experts: int = 0) -> Iterator[Row]:
    """Formats that share a layout and a target share their rows, under the first one's name."""
    generator, (N, K) = torch.Generator().manual_seed(0), spec.shape
    sample = encode_as(format, format.example(Spec((128, K), spec.dtype), generator), "torch")
    kind = (wp.prepare(sample)._layout, target_speed_up(format, None, 1))
    if not kind[1] or kind in _seen:
        return
    _seen.add(kind)
    packed = encode_as(format, format.example(spec, generator), "torch")
    prepared, dense = wp.prepare(packed), decode(packed).float()

    def is_right(x: torch.Tensor, activations: str | None) -> bool:
        seen = (round_activations(x, activations) if activations else x).float()
        if experts:
            ends = torch.arange(1, experts + 1, dtype=torch.int32) * (len(x) // experts)
            y = wp.grouped_linear(x, Stack(prepared, experts, N // experts), ends, backend="triton")
            expected = (seen.view(experts, -1, K) @ dense.view(experts, -1, K).mT).flatten(0, 1)
        else:
            y, expected = (
                wp.linear(x, prepared, activations=activations, backend="triton"),
                seen @ dense.T,
            )
        return relative_error(y, expected) < 5e-3

    for activations, M in product([None] if experts else activation_kinds(format), (1, 16)):
        x = torch.randn(M * (experts or 1), K, generator=generator).to(spec.dtype)
        speed_up = (target_speed_up(format, activations, M) or 1) * (
            EXPERTS_SHARE if experts else 1
        )
        row = {"operation": "experts" if experts else "matmul", "activations": activations, "M": M}
        yield _counted(
            row,
            partial(is_right, x, activations),
            spec.nbytes / _BYTES_PER_US / speed_up,
            spec.numel,
        )


def main() -> int:
    counters = {
        "codecs": count_codecs,
        "matmul": count_matmul,
        "experts": partial(count_matmul, experts=4),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", choices=list(counters))
    parser.add_argument("formats", nargs="*", help="by default all that have a target")
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--defaults", action="store_true", help="only the default options")
    parser.add_argument("--save", action="store_true", help="for the performance page")
    arguments = parser.parse_args()
    spec, rows = Spec(tuple(arguments.shape), getattr(torch, arguments.dtype)), []
    counter: Any = counters[arguments.kernels]
    for format in sorted(
        all_variants(), key=lambda format: not format.name.startswith(("int4", "int8"))
    ):
        default = format == type(format)()
        if format.name in (arguments.formats or [format.name]) and (
            default or not arguments.defaults
        ):
            for row in counter(format, spec):
                rows.append({"format": format.name if default else str(format), **row})
                print(*(value for value in rows[-1].values() if value), sep=" | ", flush=True)
    if arguments.save:
        results.merge(results.folder() / "counts.json", {arguments.kernels: rows})
    return int(any(row["faults"] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
