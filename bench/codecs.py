"""Tunes or times one format's encoders and decoders: python -m bench.codecs tune|time FORMAT."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import weightpress as wp
from bench import flags, results, timing
from bench.peers import CONTENDERS, Codec
from bench.results import Row
from bench.targets import SHAPES, target_share
from weightpress.autotune.search import Checker
from weightpress.autotune.space import Job
from weightpress.bits import same_bits, same_tensors
from weightpress.checkpoint.report import relative_error
from weightpress.formats.base import Format, Spec
from weightpress.formats.registry import FORMATS
from weightpress.ops import decode_job, encode_as, encode_job

_SMOKE_SHAPE = (128, 128)


def cases(name: str, smoke: bool) -> Iterator[tuple[Format, tuple[int, int]]]:
    """The default options at every shape, and the others at the target's shape."""
    default, *others = (FORMATS[name](**options) for options in FORMATS[name].variants)
    if smoke:
        yield default, _SMOKE_SHAPE
        return
    yield from ((default, shape) for shape in SHAPES)
    yield from ((format, SHAPES[0]) for format in others)


def tune(format: Format, weight: torch.Tensor) -> Iterator[Row]:
    jobs: dict[str, tuple[Job[Any], Checker]] = {
        "encode": encode_job(format, weight),
        "decode": decode_job(format, format.encode(weight), torch.empty_like(weight)),
    }
    for operation, (job, check) in jobs.items():
        yield from ({"operation": operation, **row} for row in results.tune(job, check))


def time(format: Format, weight: torch.Tensor) -> Iterator[Row]:
    """Check every contender, then time those that work beside a copy of as many bytes."""
    expected = encode_as(format, weight, "torch")
    traffic = weight.nbytes + expected.nbytes
    count = -(-timing.COLD_BYTES // expected.nbytes) if weight.is_cuda else 1
    weights = [weight.clone() for _ in range(count)]
    blocks = [weight.new_ones(traffic // 2, dtype=torch.uint8) for _ in range(count)]

    calls: dict[str, dict[str, list[timing.Call]]] = {
        operation: {"copy": [block.clone for block in blocks]} for operation in ("encode", "decode")
    }
    facts: dict[str, Row] = {"copy": {}}
    torch.compiler.reset()
    for name, make in CONTENDERS.items():
        try:
            if (codec := make(format, weight)) is None:
                continue
            encoded = [codec.encode(w) for w in weights]
            facts[name] = _check(name, codec, encoded[0], weight, expected)
        except Exception as error:  # a peer that is missing or fails is a row that says so
            yield {"contender": name, "error": results.reason(error)}
            continue
        if codec.timed:
            calls["encode"][name] = [partial(codec.encode, w) for w in weights]
        if codec.decode:
            calls["decode"][name] = [partial(codec.decode, item) for item in encoded]

    for operation, contenders in calls.items():
        times = timing.measure(contenders) if weight.is_cuda else {}
        medians = timing.medians(times)
        for name in contenders:
            yield {
                "operation": operation,
                "contender": name,
                "bytes": traffic,
                **times.get(name, {"graph_us": None, "eager_us": None}),
                "share_of_copy": medians["copy"] / medians[name] if times else None,
                "target": target_share(format, operation),
                **facts[name],
            }


def _check(name: str, codec: Codec, encoded: Any, weight: torch.Tensor, expected: wp.Packed) -> Row:
    if codec.decode is None:
        return {}
    decoded = codec.decode(encoded)
    exact = same_bits(decoded, wp.decode(expected, backend="torch"))
    if name == "weightpress" and not (exact and same_tensors(encoded.tensors, expected.tensors)):
        raise AssertionError("the kernels differ from the reference")
    return {"same_as_reference": exact, "relative_error": relative_error(decoded, weight)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["tune", "time"])
    parser.add_argument("format", choices=list(FORMATS))
    arguments, device = flags.parse(parser)

    def run(format: Format, shape: tuple[int, int]) -> Iterator[Row]:
        weight = format.example(Spec(shape, torch.bfloat16), torch.Generator(device).manual_seed(0))
        return (tune if arguments.step == "tune" else time)(format, weight)

    runs = [
        ({"format": f.name, "options": f.plain_options, "shape": shape}, partial(run, f, shape))
        for f, shape in cases(arguments.format, arguments.smoke)
    ]
    return results.record(device, f"{arguments.step}:{arguments.format}", runs)


if __name__ == "__main__":
    raise SystemExit(main())
