"""Tokens per second, one at a time, of a random Llama-8B."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import weightpress as wp
from bench import timing
from bench.steps import Row, Setup, Step, dry_runs_of
from weightpress.engines._layers import weight_bytes
from weightpress.engines._plugins import import_transformers
from weightpress.formats.registry import make_format
from weightpress.specs import Spec
from weightpress.sweep.cases import Case

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
_FULL, _SMOKE = (4096, 14336, 32, 128256), (128, 128, 1, 96)
_PROMPT, _CACHE = 128, 512  # tokens; the cache must hold the prompt and every timed step


def _step(model: Any) -> timing.Call:
    """Run a prompt, and return a call that feeds the model one more token."""
    cache = import_transformers().StaticCache(config=model.config, max_cache_len=_CACHE)
    ids = torch.ones(1, _PROMPT if model.device.type == "cuda" else 2, device=model.device).long()
    model(ids, past_key_values=cache)
    return lambda: model(ids[:, :1], past_key_values=cache).logits


@torch.no_grad()
def run(name: str, setup: Setup) -> Iterator[Row]:
    transformers = import_transformers()
    sizes = dict(zip(_SIZES, _SMOKE if setup.smoke else _FULL, strict=True))
    config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **sizes)
    torch.manual_seed(0)
    with setup.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if name != "dense":
        options: dict[str, Any] = {"prune": True} if name == "sparse24" else {}
        wp.pack_model(model, name, **options)
    step = _step(model)
    step()
    times = timing.measure({name: [step]})[name] if setup.device.type == "cuda" else {}
    rates = {
        f"{mode.removesuffix('_us')}_tokens_per_s": spread and 1e6 / spread[1]
        for mode, spread in times.items()
    }
    yield {"weight_bytes": weight_bytes(model), **times, **rates}


def steps(setup: Setup) -> list[Step]:
    found, (hidden, wide, *_) = [], _SMOKE if setup.smoke else _FULL
    shapes = [(hidden, hidden), (hidden // 4, hidden), (wide, hidden), (hidden, wide)]
    for name in ("dense", "int4") if setup.smoke else ("dense", "int4", "fp8", "sparse24"):
        launches = [
            Case("matmul", make_format(name, {}), Spec(shape, torch.bfloat16), M)
            for shape in shapes
            for M in (1, _PROMPT)
            if name != "dense"
        ]
        measure = partial(run, name, setup)
        found.append(Step("tokens", {"format": name}, measure, dry_runs_of(launches)))
    return found
