"""Tunes or times one fused matmul: python -m bench.matmul tune|time FORMAT[:ACTIVATIONS]."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch

import weightpress as wp
from bench import flags, results, timing
from bench.matmul_peers import CONTENDERS, Case, Multiply
from bench.results import Row
from bench.targets import SHAPES, TOKENS, target_speed_up
from weightpress.checkpoint.report import relative_error
from weightpress.formats.base import Spec
from weightpress.formats.registry import make_format
from weightpress.matmul.jobs import matmul_job
from weightpress.matmul.reference import round_activations
from weightpress.ops import encode_as

# Between them they reach every compute layout that has a target.
CASES = (
    *("int4", "int4:int8", "int4:fp8", "int8", "int8-plain", "int8-plain:int8", "fp8", "fp8:fp8"),
    *("mxfp4", "nvfp4", "mxfp8", "nf4", "gptq", "awq", "lossless"),
    *("sparse24", "sparse24+int4", "bitmask", "csr"),
)
_BETWEEN = (32, 64, 512)  # further M, at the target's shape


def tune(case: Case, xs: list[torch.Tensor]) -> Iterator[Row]:
    ready = wp.prepare(case.packed)
    for x in (x for x in xs if len(x) > 1):  # one token shares the configuration of 16
        job, check, _ = matmul_job(x, None, ready._tensors, ready._layout, case.activations, len(x))
        yield from ({"M": len(x), **row} for row in results.tune(job, check))


def time(case: Case, xs: list[torch.Tensor]) -> Iterator[Row]:
    """Check every contender, then time those that work."""
    torch.compiler.reset()
    copies: dict[str, list[Multiply]] = {}
    for name, make in CONTENDERS.items():
        held = case.weight.nbytes if name == "cuBLAS" else case.packed.nbytes
        count = -(-timing.COLD_BYTES // held) if case.weight.is_cuda else 1
        try:
            if made := [multiply for _ in range(count) if (multiply := make(case))]:
                copies[name] = made
        except Exception as error:
            yield {"contender": name, "error": results.reason(error)}

    decoded = wp.decode(case.packed).float()
    for x in xs:
        errors = {}
        for name, (multiply, *_) in copies.items():
            try:
                errors[name] = relative_error(y := multiply(x), x.float() @ case.weight.float().T)
                seen = round_activations(x, case.activations) if case.activations else x.float()
                limit = 5e-3 if name == "weightpress" else 0.3
                if not relative_error(y, seen @ decoded.T) < limit:
                    raise AssertionError("its product is wrong")
            except Exception as error:
                errors.pop(name, None)
                yield {"M": len(x), "contender": name, "error": results.reason(error)}
        calls = {name: [partial(multiply, x) for multiply in copies[name]] for name in errors}
        times = timing.measure(calls) if x.is_cuda else {}
        best = timing.medians(times)
        for name, size in errors.items():
            yield {
                "M": len(x),
                "contender": name,
                **times.get(name, {"graph_us": None, "eager_us": None}),
                "host_us": timing.host_us(calls[name][0]) if times else None,
                "speed_up": best["cuBLAS"] / best[name] if times else None,
                "limit": case.weight.nbytes / case.packed.nbytes,
                "target": target_speed_up(case.format, case.activations, len(x)),
                "relative_error": size,
            }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["tune", "time"])
    parser.add_argument("case", help=f"such as {', '.join(CASES)}")
    arguments, device = flags.parse(parser)
    name, _, activations = arguments.case.partition(":")
    format = make_format(name, {})

    def run(shape: tuple[int, int]) -> Iterator[Row]:
        generator = torch.Generator(device).manual_seed(0)
        weight = format.example(Spec(shape, torch.bfloat16), generator)
        sizes = (16,) if arguments.smoke else sorted(TOKENS + _BETWEEN * (shape == SHAPES[0]))
        xs = [
            torch.randn(M, shape[1], generator=generator, device=device).bfloat16() for M in sizes
        ]
        case = Case(format, activations or None, weight, encode_as(format, weight, "auto"))
        return (tune if arguments.step == "tune" else time)(case, xs)

    common = {"format": name, "activations": activations or None}
    shapes = [(64, 256)] if arguments.smoke else SHAPES
    part = f"{arguments.step}-matmul:{arguments.case}"
    return results.record(device, part, [({**common, "shape": s}, partial(run, s)) for s in shapes])


if __name__ == "__main__":
    raise SystemExit(main())
