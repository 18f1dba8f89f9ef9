"""Counts what the compiled kernels execute, and fails where that would rule out their targets.

This runs under ptxrun, an emulator of PTX that is not part of this repository:
python -m ptxrun --cuda -m bench.counts codecs|matmul|experts|calibration [FORMAT...].
Counts are not timings.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import ptxrun
import torch

import weightpress as wp
from bench import matmul_peers, results, solver
from bench.steps import Row
from bench.targets import EXPERTS_SHARE, TOKENS, activation_kinds, target_share, target_speed_up
from weightpress.backends import resolve_device
from weightpress.bits import same_bits, same_tensors
from weightpress.calibration.solver.layer import scheme_of
from weightpress.checkpoint.report import relative_error
from weightpress.formats.base import Format
from weightpress.formats.registry import all_variants
from weightpress.matmul.reference import round_activations
from weightpress.ops import decode, encode_as
from weightpress.specs import Spec
from weightpress.stacks import Stack

_BYTES_PER_US = 3.0e6  # an H100's copy bandwidth
_OPERATIONS_PER_US = 800e6  # of its dense bf16 matmul
_PROCESSORS = 132
_SECTORS_PER_US = 4 * _PROCESSORS * 1980  # what its L1 caches serve: four per SM and clock
_ROOM = 0.8  # arithmetic may take this share of the time that the target allows
_EXPERTS = 4
# Each of calibration's kernels may take 1% of the 3 minutes for Llama-8B's 7e9 weights.
_CALIBRATION_US_PER_WEIGHT = 0.01 * 180e6 / 7e9
_SOLVES = 2  # of each column: GPTQ's pass and the descent
_SEARCHED_K = 512  # enough groups to fill the GPU
_SAMPLED_M = 2048  # from this M a grid takes the emulator minutes, so only a few programs run


def _scale(launch: Any) -> float:
    """The factor that scales counts from the programs that ran to the whole grid."""
    return float(math.prod(launch.grid) / launch.programs)


def _floors_us(launches: list[Any]) -> dict[str, float]:
    """The least time that each resource needs for all launches of a call."""
    floors: dict[str, float] = defaultdict(float)
    for launch in launches:
        spread = min(math.prod(launch.grid), _PROCESSORS) / min(launch.programs, _PROCESSORS)
        for resource, floor in launch.floors_us.items():
            floors[resource] += floor * _scale(launch) / spread
        floors["L1"] += launch.sectors_requested * _scale(launch) / _SECTORS_PER_US
    return floors


def count(
    call: Callable[[], bool], allowed_us: float, weights: int, M: int = 1, sampled: bool = False
) -> Row:
    """A call's counts, and the limits that it breaks. `call` returns whether it was right."""
    sampled |= M >= _SAMPLED_M
    with ptxrun.profile() as launches, ptxrun.only_programs(range(4)) if sampled else nullcontext():
        right = call() or sampled
    floors = _floors_us(launches)
    memory = floors.pop("memory") / allowed_us
    if M > 16:  # the tensor cores are meant to be the busiest
        del floors["tensor"]
    busiest = max(floors, key=floors.__getitem__)
    main = max(launches, key=lambda launch: launch.sass_instructions)
    programs = math.prod(main.grid)
    limits = {
        "too few warps": M <= 16 and (programs < 128 or programs * main.warps < 1024),
        "spills": any(launch.spill_bytes for launch in launches),
        "hazards": any(launch.hazards for launch in launches),
        "arithmetic": floors[busiest] >= _ROOM * allowed_us,
        "memory": M == 1 and not sampled and memory > 1,
        "wrong output": not right,
    }
    instructions = 32 * sum(launch.sass_instructions * _scale(launch) for launch in launches)
    return {
        "instructions": round(instructions / weights, 1),
        "registers": max(launch.registers for launch in launches),
        "busiest": busiest,
        "share": round(floors[busiest] / allowed_us, 3),
        "memory": None if sampled else round(memory, 3),
        "faults": [name for name, broken in limits.items() if broken],
    }


def _encoded(format: Format, weight: torch.Tensor) -> wp.Packed:
    """A search is slow on a CPU, so there the first rows are repeated."""
    if not getattr(format, "searches", False) or len(weight) % 128:
        return encode_as(format, weight, "torch")
    blocks = encode_as(format, weight[:128], "torch").tensors["blocks"]
    return wp.Packed(format, {"blocks": blocks.repeat(len(weight) // 128, 1)}, Spec.of(weight))


def count_codecs(format: Format, spec: Spec, arguments: argparse.Namespace) -> Iterator[Row]:
    if not target_share(format, "encode"):
        return
    weight = format.example(spec, torch.Generator().manual_seed(0)).to(resolve_device(None))
    packed = _encoded(format, weight)
    dense = decode(packed, backend="torch")
    calls: dict[str, Callable[[], bool]] = {
        "encode": lambda: same_tensors(encode_as(format, weight, "triton").tensors, packed.tensors),
        "decode": lambda: same_bits(decode(packed, backend="triton"), dense),
    }
    if searches := getattr(format, "searches", False):  # the emulator would take many minutes
        calls["encode"] = lambda: bool(encode_as(format, weight, "triton", check_finite=False))
    for operation, call in calls.items():
        bandwidth = _BYTES_PER_US * (target_share(format, operation) or 1)
        allowed_us = (weight.nbytes + packed.nbytes) / bandwidth
        sampled = searches and operation == "encode"
        yield {"operation": operation, **count(call, allowed_us, weight.numel(), sampled=sampled)}


_seen: set[tuple[object, ...]] = set()


def _new_case(format: Format, spec: Spec) -> matmul_peers.MatmulCase | None:
    """A format's case, or None if it has no target or repeats an earlier layout and target."""
    generator, K = torch.Generator().manual_seed(0), spec.shape[1]
    sample = encode_as(format, format.example(Spec((128, K), spec.dtype), generator), "torch")
    kind = (wp.prepare(sample, backend="torch")._layout, target_speed_up(format, None, 1))
    if not kind[1] or kind in _seen:
        return None
    _seen.add(kind)
    weight, device = format.example(spec, generator), resolve_device(None)
    packed = _encoded(format, weight)
    return matmul_peers.MatmulCase(format, None, weight.to(device), packed.to(device))


def _tokens(M: int, like: torch.Tensor) -> torch.Tensor:
    return torch.randn(M, like.shape[1], generator=torch.Generator().manual_seed(0)).to(like)


def _is_near(
    multiply: matmul_peers.Multiply, x: torch.Tensor, wanted: torch.Tensor, limit: float
) -> bool:
    return relative_error(multiply(x), wanted) < limit


def count_matmul(format: Format, spec: Spec, arguments: argparse.Namespace) -> Iterator[Row]:
    if (case := _new_case(format, spec)) is None:
        return
    ready = wp.prepare(case.packed, backend="torch")
    dense = decode(case.packed, backend="torch").float()
    for activations in activation_kinds(format):
        ours = partial(wp.linear, weight=ready, activations=activations, backend="triton")
        peer = arguments.gemlite and matmul_peers.gemlite(case._replace(activations=activations))
        for M in arguments.tokens if peer or not arguments.gemlite else ():
            x = _tokens(M, case.weight)
            wanted = (round_activations(x, activations) if activations else x).float() @ dense.T
            dense_us = max(spec.nbytes / _BYTES_PER_US, 2 * M * spec.numel / _OPERATIONS_PER_US)
            limits = (dense_us / (target_speed_up(format, activations, M) or 1), spec.numel, M)
            row = count(partial(_is_near, ours, x, wanted, 5e-3), *limits)
            if peer:
                row["GemLite"] = theirs = count(partial(_is_near, peer, x, wanted, 0.1), *limits)
                row["faults"] += ["GemLite is wrong"] * ("wrong output" in theirs.pop("faults"))
                row["faults"] += ["busier than GemLite"] * (row["share"] >= theirs["share"])
            yield {"operation": "matmul", "activations": activations, "M": M, **row}


def count_experts(format: Format, spec: Spec, arguments: argparse.Namespace) -> Iterator[Row]:
    if (case := _new_case(format, spec)) is None:
        return
    N, K = spec.shape
    stack = Stack(wp.prepare(case.packed, backend="torch"), _EXPERTS, N // _EXPERTS)
    dense = decode(case.packed, backend="torch").float().view(_EXPERTS, -1, K)
    for M in (M for M in arguments.tokens if M <= 16):
        x = _tokens(M * _EXPERTS, case.weight)
        ends = M * torch.arange(1, _EXPERTS + 1, dtype=torch.int32, device=x.device)
        ours = partial(wp.grouped_linear, experts=stack, offsets=ends, backend="triton")
        wanted = (x.float().view(_EXPERTS, M, K) @ dense.mT).flatten(0, 1)
        speed_up = EXPERTS_SHARE * (target_speed_up(format, None, M) or 1)
        limits = (spec.nbytes / _BYTES_PER_US / speed_up, spec.numel, M)
        row = count(partial(_is_near, ours, x, wanted, 5e-3), *limits)
        yield {"operation": "experts", "M": M, **row}


def count_calibration(format: Format, spec: Spec, arguments: argparse.Namespace) -> Iterator[Row]:
    """The time allowed is a share of that for calibrating Llama-8B, by the number of weights."""
    if not (scheme := scheme_of(format)) or (name := scheme.element.name) not in solver.NAMES:
        return
    if (name,) in _seen:
        return
    _seen.add((name,))
    N, K = spec.shape[0], min(spec.shape[1], _SEARCHED_K)
    for operation, kernel in solver.kernels(name, (N, K), resolve_device(None)).items():
        weights = N * K if operation == "search" else kernel.weights / _SOLVES
        allowed_us = weights * _CALIBRATION_US_PER_WEIGHT

        def call(run: Callable[[str], torch.Tensor] = kernel.call) -> bool:
            return same_bits(run("triton"), run("torch"))

        yield {"operation": operation, **count(call, allowed_us, kernel.weights)}


def main() -> int:
    counters = {"codecs": count_codecs, "matmul": count_matmul, "experts": count_experts}
    counters["calibration"] = count_calibration
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", choices=list(counters))
    parser.add_argument("formats", nargs="*", help="by default all that have a target")
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, nargs="+", choices=TOKENS, default=TOKENS)
    parser.add_argument("--defaults", action="store_true", help="only the default options")
    parser.add_argument("--gemlite", action="store_true", help="count its matmuls beside ours")
    parser.add_argument("--save", action="store_true", help="for the performance page")
    arguments = parser.parse_args()
    spec, rows = Spec(tuple(arguments.shape), getattr(torch, arguments.dtype)), []
    for format in sorted(all_variants(), key=lambda f: not f.name.startswith(("int4", "int8"))):
        default = format == type(format)()
        if format.name in (arguments.formats or [format.name]) and (
            default or not arguments.defaults
        ):
            for row in counters[arguments.kernels](format, spec, arguments):
                rows.append({"format": format.name if default else str(format), **row})
                print(*(value for value in rows[-1].values() if value), sep=" | ", flush=True)
    if arguments.save:
        results.merge("counts.json", {"gemlite" if arguments.gemlite else arguments.kernels: rows})
    return int(any(row["faults"] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
