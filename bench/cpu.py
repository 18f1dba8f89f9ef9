"""Tokens per second on a CPU: python -m bench.cpu [FORMAT...] [--gguf FILE...].

The dense model runs in stock transformers, in bf16. The contenders take turns, and this prints rows
of a Markdown table with each one's median. GGUF files run in `llama-bench`, which must be on PATH.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import weightpress as wp
from bench.quality import MODEL
from weightpress.engines._layers import weight_bytes
from weightpress.engines.generate import load_tokenizer
from weightpress.planning.request import parse_format

_NEW, _PROMPT, _ROUNDS = 24, 256, 5


@torch.no_grad()
def rates(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """Of generating, and of reading a long prompt."""
    started = time.perf_counter()
    model.generate(ids[:, :1], min_new_tokens=_NEW, max_new_tokens=_NEW, do_sample=False)
    between = time.perf_counter()
    model(ids, logits_to_keep=1)
    return _NEW / (between - started), _PROMPT / (time.perf_counter() - between)


def llama_cpp(path: Path) -> list[float]:
    sizes = ["-p", _PROMPT, "-n", _NEW, "-t", torch.get_num_threads()]
    command = ["llama-bench", "-m", path, *sizes, "-o", "json"]
    prompt, new = json.loads(subprocess.check_output([*map(str, command)]))
    return [new["model_size"], new["avg_ts"], prompt["avg_ts"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["int4", "int8:group_size=none", "int8"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--embeddings")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    given = parser.parse_args()
    ids = torch.tensor([load_tokenizer(given.model)("The " * 2 * _PROMPT)["input_ids"][:_PROMPT]])
    models = {"dense": AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16)}
    for text in given.formats:
        with tempfile.TemporaryDirectory() as out, warnings.catch_warnings(action="ignore"):
            name, options = parse_format(text)
            wp.compress(given.model, out, name, embeddings=given.embeddings, **options)
            models[text] = wp.load_model(out, device="cpu", dtype=torch.bfloat16)
    rounds = [{name: rates(model, ids) for name, model in models.items()} for _ in range(_ROUNDS)]
    rows = {
        name: [
            weight_bytes(model),
            *(statistics.median(r[name][i] for r in rounds) for i in (0, 1)),
        ]
        for name, model in models.items()
    }
    rows |= {f"llama.cpp, {path.name}": llama_cpp(path) for path in given.gguf}
    for name, (nbytes, new, prompt) in rows.items():
        print(f"| {name} | {nbytes / 1e6:.0f} | {new:.1f} | {prompt:.0f} |")


if __name__ == "__main__":
    main()
