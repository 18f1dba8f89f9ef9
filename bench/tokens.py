"""Tokens per second, one at a time, of a random Llama-8B: python -m bench.tokens."""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import weightpress as wp
from bench import flags, results, timing
from bench.results import Row
from weightpress.engines._layers import weight_bytes

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
_FULL, _SMOKE = (4096, 14336, 32, 128256), (128, 128, 1, 96)
_PROMPT, _CACHE = 128, 512  # tokens; the timed steps must fit in between


def _step(model: Any) -> timing.Call:
    """Feeds one more token, after a prompt."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=_CACHE)
    ids = torch.ones(1, _PROMPT if model.device.type == "cuda" else 2, device=model.device).long()
    model(ids, past_key_values=cache)
    return lambda: model(ids[:, :1], past_key_values=cache).logits


@torch.no_grad()
def run(device: torch.device, smoke: bool) -> Iterator[Row]:
    sizes = dict(zip(_SIZES, _SMOKE if smoke else _FULL, strict=True))
    config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **sizes)
    torch.manual_seed(0)
    with device:
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name in ("dense", "int4") if smoke else ("dense", "int4", "fp8", "sparse24"):
        options: dict[str, Any] = {"prune": True} if name == "sparse24" else {}
        model = dense if name == "dense" else wp.pack_model(copy.deepcopy(dense), name, **options)
        step = _step(model)
        step()
        times = timing.measure({name: [step]})[name] if device.type == "cuda" else {}
        rates = {
            f"{mode.removesuffix('_us')}_tokens_per_s": spread and 1e6 / spread[1]
            for mode, spread in times.items()
        }
        yield {"format": name, "weight_bytes": weight_bytes(model), **times, **rates}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    arguments, device = flags.parse(parser)
    return results.record(device, "tokens", [({}, lambda: run(device, arguments.smoke))])


if __name__ == "__main__":
    raise SystemExit(main())
