"""Times `grouped_linear` beside `torch._grouped_mm`."""

from collections.abc import Iterator
from functools import partial

import torch

import weightpress as wp
from bench import timing
from bench.steps import Row, Setup, Step, dry_runs_of
from bench.targets import EXPERTS_SHARE, target_speed_up
from weightpress.checkpoint.report import relative_error
from weightpress.formats.base import Format
from weightpress.formats.registry import make_format
from weightpress.ops import encode_as
from weightpress.specs import Spec
from weightpress.stacks import Stack
from weightpress.sweep.cases import Case

FORMATS = ("int4", "mxfp4", "int8", "fp8", "lossless")
# Experts, N, K, and experts per token: the two projections of Mixtral and of Qwen3-30B.
LAYERS = [(8, 28672, 4096, 2), (8, 4096, 14336, 2), (128, 1536, 2048, 8), (128, 2048, 768, 8)]
_TOKENS = (1, 16)


def time(format: Format, layer: tuple[int, int, int, int], device: torch.device) -> Iterator[Row]:
    (count, N, K, top_k), generator = layer, torch.Generator(device).manual_seed(0)
    weight = format.example(Spec((count * N, K), torch.bfloat16), generator)
    packed = encode_as(format, weight, "torch")
    stack = Stack(wp.prepare(packed, backend="triton"), count, N)
    dense = wp.decode(packed, backend="torch").view(count, N, K).mT
    for tokens in _TOKENS:
        x = torch.randn(tokens * top_k, K, generator=generator, device=device).bfloat16()
        # Calls with other routings push each other's experts out of L2.
        calls_in_turn = 32 if timing.copies(packed.nbytes // count, device) > 1 else 1
        scores = torch.rand(calls_in_turn, tokens, count, generator=generator, device=device)
        chosen = scores.topk(top_k).indices.flatten(1)
        routings = [torch.bincount(row, minlength=count).cumsum(0).int() for row in chosen]
        calls = {
            "_grouped_mm": [partial(torch._grouped_mm, x, dense, ends) for ends in routings],
            "weightpress": [
                partial(wp.grouped_linear, x, stack, e, backend="triton") for e in routings
            ],
        }
        if not relative_error(calls["weightpress"][0](), calls["_grouped_mm"][0]()) < 8e-3:
            raise AssertionError("its product is wrong")
        times = timing.measure(calls) if x.is_cuda else {}
        best = timing.medians(times)
        for name in calls:
            yield {
                "M": tokens,
                "contender": name,
                **times.get(name, {"graph_us": None, "eager_us": None}),
                "speed_up": best["_grouped_mm"] / best[name] if times else None,
                "limit": dense.nbytes / packed.nbytes,
                "target": EXPERTS_SHARE * (target_speed_up(format, None, tokens) or 0) or None,
            }


def steps(setup: Setup, name: str) -> list[Step]:
    format, found = make_format(name, {}), []
    for layer in [(4, 16, 128, 2)] if setup.smoke else LAYERS:
        (count, N, K, top_k), case = layer, {"format": name, "shape": layer[:3]}
        spec = Spec((N, K), torch.bfloat16)
        launches = [Case("matmul", format, spec, M * top_k, None, count) for M in _TOKENS]
        measure = partial(time, format, layer, setup.device)
        found.append(Step(f"experts:{name}", case, measure, dry_runs_of(launches)))
    return found
