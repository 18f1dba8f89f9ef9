"""Tunes or times one fused matmul."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

import weightpress as wp
from bench import results, timing, tuning
from bench.matmul_peers import CONTENDERS, MatmulCase, Multiply
from bench.steps import Row, Setup, Step, dry_runs_of
from bench.targets import SHAPES, TOKENS, target_speed_up
from weightpress.checkpoint.report import relative_error
from weightpress.formats.registry import make_format
from weightpress.matmul.jobs import matmul_job
from weightpress.matmul.reference import round_activations
from weightpress.ops import encode_as
from weightpress.specs import Spec
from weightpress.sweep import cases

# FORMAT[:ACTIVATIONS]. Together these reach every compute layout that has a speed target.
CASES = (
    *("int4", "int4:int8", "int4:fp8", "int8", "int8-plain", "int8-plain:int8", "fp8", "fp8:fp8"),
    *("mxfp4", "nvfp4", "mxfp8", "nf4", "gptq", "awq", "lossless"),
    *("sparse24", "sparse24+int4", "bitmask", "csr"),
    *("int3", "int6", "q4_0", "q4_k", "q6_k"),
)
_OWN = ("cuBLAS", "weightpress")  # the contenders that run even when peers are left out
_BETWEEN = (8, 32, 64, 512)  # further values of M, at the shape that has targets
_TUNED_TOKENS = tuple(1 << power for power in range(12))
# Also the other layers of Llama-8B: k or v, and vLLM's fused q/k/v and gate/up.
_TUNED_SHAPES = [*SHAPES, (1024, 4096), (6144, 4096), (28672, 4096)]


def tune(case: MatmulCase, xs: list[torch.Tensor], smoke: bool) -> Iterator[Row]:
    ready, count = (
        wp.prepare(case.packed, backend="triton"),
        timing.copies(case.packed.nbytes, case.weight.device),
    )
    copies = [[tensor.clone() for tensor in ready._tensors] for _ in range(count)]
    for x in xs:
        made = [
            matmul_job(x, None, copy, ready._layout, case.activations, len(x)) for copy in copies
        ]
        yield {"M": len(x), **tuning.tune([job for job, *_ in made], made[0][1], smoke)}


def time(case: MatmulCase, xs: list[torch.Tensor], peers: bool = True) -> Iterator[Row]:
    """Check every contender, then time those that work."""
    torch.compiler.reset()
    copies: dict[str, list[Multiply]] = {}
    for name in CONTENDERS if peers else _OWN:
        held = case.weight.nbytes if name == "cuBLAS" else case.packed.nbytes
        count = timing.copies(held, case.weight.device)
        try:
            if made := [multiply for _ in range(count) if (multiply := CONTENDERS[name](case))]:
                copies[name] = made
        except Exception as error:
            yield {"contender": name, "error": results.reason(error)}

    decoded = wp.decode(case.packed, backend="torch").float()
    for x in xs:
        errors, exact = {}, x.float() @ case.weight.float().T
        seen = round_activations(x, case.activations) if case.activations else x.float()
        expected = seen @ decoded.T
        for name, (multiply, *_) in copies.items():
            try:
                errors[name] = relative_error(y := multiply(x), exact)
                limit = 5e-3 if name == "weightpress" else 0.3
                if not relative_error(y, expected) < limit:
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
                "host_us": timing.host_us(calls[name][0]) if times and name in _OWN else None,
                "speed_up": best["cuBLAS"] / best[name] if times else None,
                "limit": case.weight.nbytes / case.packed.nbytes,
                "target": target_speed_up(case.format, case.activations, len(x)),
                "relative_error": size,
            }


def warm_up(case: MatmulCase, xs: list[torch.Tensor]) -> None:
    for make in CONTENDERS.values():
        with suppress(Exception):  # `time` reports it
            if multiply := make(case):
                for x in xs:
                    multiply(x)


def _on_example(
    run: Callable[..., Any], launches: list[cases.Case], setup: Setup, **options: bool
) -> Any:
    generator, (_, format, spec, *_) = torch.Generator(setup.device).manual_seed(0), launches[0]
    weight = format.example(spec, generator)
    xs = [weight.new_empty(c.M, spec.shape[1]).normal_(generator=generator) for c in launches]
    packed = encode_as(format, weight, "torch")
    return run(MatmulCase(format, launches[0].activations, weight, packed), xs, **options)


def steps(setup: Setup, name: str, tuned: bool = False) -> list[Step]:
    """The steps of the part `time-matmul:NAME`, or if `tuned` of `tune-matmul:NAME`."""
    format, kind = make_format(name.partition(":")[0], {}), name.partition(":")[2] or None
    sizes: list[tuple[tuple[int, int], tuple[int, ...]]]
    sizes = [*((shape, TOKENS) for shape in SHAPES), (SHAPES[0], _BETWEEN)]
    if tuned:
        sizes = [(shape, _TUNED_TOKENS) for shape in _TUNED_SHAPES]
    found = []
    for shape, tokens in [((128, 256), (16,))] if setup.smoke else sizes:
        case = {"format": format.name, "activations": kind, "shape": shape, "tokens": tokens}
        spec = Spec(shape, torch.bfloat16)
        launches = [cases.Case("matmul", format, spec, M, kind) for M in tokens]
        dry_runs = dry_runs_of(launches, tuned and not setup.smoke)
        run = partial(_on_example, tune if tuned else time, launches, setup)
        if tuned:
            step = Step(f"tune-matmul:{name}", case, partial(run, smoke=setup.smoke), dry_runs)
        else:
            warm = partial(_on_example, warm_up, launches, setup)
            step = Step(f"time-matmul:{name}", case, run, dry_runs, partial(run, peers=False), warm)
        found.append(step)
    return found
