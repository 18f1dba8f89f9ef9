"""Tunes or times one format's encoders and decoders."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

import weightpress as wp
from bench import results, timing, tuning
from bench.peers import CONTENDERS, CodecCalls, weightpress
from bench.steps import Row, Setup, Step, dry_runs_of
from bench.targets import SHAPES, target_share
from weightpress.autotune.search import Checker
from weightpress.autotune.space import Job
from weightpress.bits import same_bits, same_tensors
from weightpress.checkpoint.report import relative_error
from weightpress.formats.base import Format
from weightpress.formats.registry import FORMATS
from weightpress.ops import decode_job, encode_as, encode_job
from weightpress.specs import Spec
from weightpress.sweep.cases import shape_cases

_SMOKE_SHAPE = (128, 128)


def cases(name: str, smoke: bool) -> Iterator[tuple[Format, tuple[int, int]]]:
    """The default options at every shape, and the other options at the shape that has targets."""
    default, *others = (FORMATS[name](**options) for options in FORMATS[name].variants)
    if smoke:
        yield default, _SMOKE_SHAPE
        return
    yield from ((default, shape) for shape in SHAPES)
    yield from ((format, SHAPES[0]) for format in others)


def tune(format: Format, weight: torch.Tensor, smoke: bool) -> Iterator[Row]:
    tensors = format.encode(weight)
    count = timing.copies(sum(tensor.nbytes for tensor in tensors.values()), weight.device)
    stored = [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(count)]
    jobs: dict[str, list[tuple[Job[Any], Checker]]] = {
        "encode": [encode_job(format, weight.clone()) for _ in stored],
        "decode": [decode_job(format, copy, torch.empty_like(weight)) for copy in stored],
    }
    for operation, made in jobs.items():
        yield {"operation": operation, **tuning.tune([job for job, _ in made], made[0][1], smoke)}


def time(format: Format, weight: torch.Tensor, peers: bool = True) -> Iterator[Row]:
    """Check every contender, then time those that work beside a copy of as many bytes."""
    expected = encode_as(format, weight, "torch")
    traffic = weight.nbytes + expected.nbytes
    count = timing.copies(expected.nbytes, weight.device)
    weights = [weight.clone() for _ in range(count)]
    blocks = [weight.new_ones(traffic // 2, dtype=torch.uint8) for _ in range(count)]

    calls: dict[str, dict[str, list[timing.Call]]] = {
        operation: {"copy": [block.clone for block in blocks]} for operation in ("encode", "decode")
    }
    facts: dict[str, Row] = {"copy": {}}
    torch.compiler.reset()
    for name, make in CONTENDERS.items() if peers else [("weightpress", weightpress)]:
        try:
            if (codec := make(format, weight)) is None:
                continue
            encoded = [codec.encode(w) for w in weights]
            facts[name] = _check(name, codec, encoded[0], weight, expected)
        except Exception as error:  # a peer that is missing, fails or is wrong gets an error row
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


def _check(
    name: str, codec: CodecCalls, encoded: Any, weight: torch.Tensor, expected: wp.Packed
) -> Row:
    """A contender's accuracy. Raises if its output is wrong, so that it is not timed."""
    if codec.decode is None:
        return {}
    decoded, reference = codec.decode(encoded), wp.decode(expected, backend="torch")
    exact, error = same_bits(decoded, reference), relative_error(decoded, weight)
    if name == "weightpress" and not (exact and same_tensors(encoded.tensors, expected.tensors)):
        raise AssertionError("the kernels differ from the reference")
    # A peer may round in its own way, but a scheme of the same width is about as accurate.
    if not error <= 2 * relative_error(reference, weight):
        raise AssertionError(f"its output is wrong, with a relative error of {error:.3g}")
    return {"same_as_reference": exact, "relative_error": error}


def warm_up(format: Format, weight: torch.Tensor) -> None:
    for make in CONTENDERS.values():
        with suppress(Exception):  # `time` reports it
            if (codec := make(format, weight)) and codec.timed and codec.decode:
                codec.decode(codec.encode(weight))


def _on_example(
    run: Callable[..., Any], format: Format, spec: Spec, setup: Setup, **options: bool
) -> Any:
    weight = format.example(spec, torch.Generator(setup.device).manual_seed(0))
    return run(format, weight, **options)


def steps(setup: Setup, name: str, tuned: bool = False) -> list[Step]:
    """The steps of the part `time:NAME`, or if `tuned` of `tune:NAME`."""
    found = []
    for format, shape in cases(name, setup.smoke):
        case = {"format": name, "options": format.plain_options, "shape": shape}
        spec = Spec(shape, torch.bfloat16)
        dry_runs = dry_runs_of(shape_cases(format, spec, (), None), tuned and not setup.smoke)
        run = partial(_on_example, tune if tuned else time, format, spec, setup)
        if tuned:
            found.append(Step(f"tune:{name}", case, partial(run, smoke=setup.smoke), dry_runs))
        elif not found or (name, shape) == ("lossless", SHAPES[1]):  # where DFloat11 can encode
            warm = partial(_on_example, warm_up, format, spec, setup)
            found.append(Step(f"time:{name}", case, run, dry_runs, partial(run, peers=False), warm))
        else:  # torch.compile alone would take ten times as long as the step
            found.append(Step(f"time:{name}", case, partial(run, peers=False), dry_runs))
    return found
