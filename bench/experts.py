"""Times `grouped_linear` beside `torch._grouped_mm`: python -m bench.experts FORMAT."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch

import weightpress as wp
from bench import flags, results, timing
from bench.results import Row
from bench.targets import EXPERTS_SHARE, target_speed_up
from weightpress.checkpoint.report import relative_error
from weightpress.formats.base import Format, Spec
from weightpress.formats.registry import make_format
from weightpress.ops import encode_as
from weightpress.stacks import Stack

FORMATS = ("int4", "mxfp4", "int8", "fp8", "lossless")
# Experts, N, K, and experts to a token: the two projections of Mixtral and of Qwen3-30B.
LAYERS = [(8, 28672, 4096, 2), (8, 4096, 14336, 2), (128, 1536, 2048, 8), (128, 2048, 768, 8)]


def time(format: Format, layer: tuple[int, int, int, int], device: torch.device) -> Iterator[Row]:
    (count, N, K, each), generator = layer, torch.Generator(device).manual_seed(0)
    packed = encode_as(
        format, format.example(Spec((count * N, K), torch.bfloat16), generator), "auto"
    )
    stack, dense = Stack(wp.prepare(packed), count, N), wp.decode(packed).view(count, N, K).mT
    for tokens in (1, 16):
        x = torch.randn(tokens * each, K, generator=generator, device=device).bfloat16()
        # Calls with other routings push each other's experts out of L2.
        scores = torch.rand(
            32 if x.is_cuda else 1, tokens, count, generator=generator, device=device
        )
        chosen = scores.topk(each).indices.flatten(1)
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", help=f"such as {', '.join(FORMATS)}")
    arguments, device = flags.parse(parser)
    format = make_format(arguments.format, {})
    layers = [(4, 16, 128, 2)] if arguments.smoke else LAYERS
    cases = [
        ({"format": format.name, "shape": s[:3]}, partial(time, format, s, device)) for s in layers
    ]
    return results.record(device, f"experts:{format.name}", cases)


if __name__ == "__main__":
    raise SystemExit(main())
