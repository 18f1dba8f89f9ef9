"""Flags and output of `generate` and `eval`.

Their work is in engines/generate.py and engines/evaluate.py.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from rich import filesize
from typer import Argument, Option

import weightpress as wp
from weightpress.backends import Backend, resolve_backend, resolve_device
from weightpress.cli import terminal
from weightpress.cli.flags import BackendFlag, DeviceFlag, JsonFlag
from weightpress.engines._layers import weight_bytes
from weightpress.engines.evaluate import default_context, perplexity, read_text
from weightpress.engines.generate import generate_text, load_tokenizer
from weightpress.engines.load_model import import_transformers
from weightpress.errors import InputError

ModelArgument = Annotated[str, Argument(help="A model folder or a Hub id, packed or dense.")]
DtypeFlag = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    Option(help="Of the activations. auto follows the checkpoint."),
]
ActivationsFlag = Annotated[
    Literal["auto", "none", "int8", "fp8", "fp8-block"],
    Option(help="Round the activations to 8 bits. auto follows the checkpoint."),
]


def _load(path: str, backend: Backend, device: str | None, dtype: str, activations: str) -> Any:
    import_transformers().logging.disable_progress_bar()
    cast = None if dtype == "auto" else getattr(torch, dtype)
    kind = None if activations == "none" else activations
    return wp.load_model(path, device=device, dtype=cast, backend=backend, activations=kind)


def _announce_backend(backend: Backend, device: str | None) -> dict[str, str]:
    """Say which backend and device will run, and return both for the JSON output."""
    chosen = resolve_device(device)
    used = resolve_backend(backend, chosen)
    terminal.say(f"Using the {used} backend on {chosen}.")
    return {"backend": used, "device": str(chosen)}


def generate(
    model: ModelArgument,
    prompt: str,
    max_new_tokens: Annotated[int, Option(min=1, help="Stop after so many.")] = 64,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    dtype: DtypeFlag = "auto",
    activations: ActivationsFlag = "auto",
    backend: BackendFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Stream text from a model whose weights stay packed."""
    if not math.isfinite(temperature):
        raise InputError(f"the temperature must be finite, got {temperature}")
    where, tokenizer = _announce_backend(backend, device), load_tokenizer(model)
    loaded = _load(model, backend, device, dtype, activations)
    show = (lambda _: None) if as_json else terminal.stream
    result = generate_text(loaded, tokenizer, prompt, max_new_tokens, temperature, show, raw)
    nbytes = weight_bytes(loaded)
    if as_json:
        terminal.print_json(result._asdict() | {"weight_bytes": nbytes} | where)
        return
    print(flush=True)
    rate = f", then {result.tokens_per_second:.3g} tokens/s" if result.tokens_per_second else ""
    terminal.say(
        f"{result.new_tokens} tokens: the first in {result.first_token_seconds:.2f} s{rate}. "
        f"The weights take {filesize.decimal(nbytes)}."
    )


def evaluate(
    model: ModelArgument,
    text: Annotated[Path, Option(metavar="FILE", help="A text file, in UTF-8.")],
    original: Annotated[
        str | None, Option(metavar="MODEL", help="A model to compare with.")
    ] = None,
    context: Annotated[
        int | None, Option(min=2, help="Tokens in a window; 1024 if they fit.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Score only so many.")] = None,
    dtype: DtypeFlag = "auto",
    activations: ActivationsFlag = "auto",
    backend: BackendFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure perplexity on a text, beside the original's if that is given."""
    content, where = read_text(text), _announce_backend(backend, device)
    paths = [model] if original is None else [model, original]
    ids, *others = (
        load_tokenizer(path)(content, verbose=False)["input_ids"][:max_tokens] for path in paths
    )
    if len(ids) < 2:
        raise InputError(f"{text} must hold at least 2 tokens, got {len(ids)}")
    if others not in ([], [ids]):
        raise InputError(f"{model} and {original} tokenize the text differently")

    rows: list[dict[str, Any]] = []
    for path, rounding in zip(paths, (activations, "auto"), strict=False):
        loaded = _load(path, backend, device, dtype, rounding)
        context = context or default_context(loaded)
        with terminal.progress("Evaluating") as progress:
            score = perplexity(loaded, ids, context, progress)
        if not math.isfinite(score):
            raise wp.WeightpressError(f"{path} gives a perplexity of {score}; try --dtype float32")
        rows.append({"model": path, "perplexity": score, "weight_bytes": weight_bytes(loaded)})
        del loaded
    if as_json:
        terminal.print_json({"tokens": len(ids), "context": context, "models": rows} | where)
        return
    cells = [[path, filesize.decimal(n), f"{ppl:.2f}"] for path, ppl, n in map(dict.values, rows)]
    terminal.table(["model", "weights", "perplexity"], cells, numbers_from=1)
    print(f"{len(ids)} tokens, in windows of {context}.")
