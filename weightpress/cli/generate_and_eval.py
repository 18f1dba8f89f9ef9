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
from weightpress.checkpoint.io.source import Address
from weightpress.cli import terminal
from weightpress.cli.flags import BackendFlag, DeviceFlag, JsonFlag, RevisionFlag, SubfolderFlag
from weightpress.engines._layers import weight_bytes
from weightpress.engines._plugins import import_transformers
from weightpress.engines.evaluate import text_file
from weightpress.engines.generate import generate_text, load_tokenizer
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


def _load(at: Address, backend: Backend, device: str | None, dtype: str, activations: str) -> Any:
    import_transformers().logging.disable_progress_bar()
    cast = None if dtype == "auto" else getattr(torch, dtype)
    kind = None if activations == "none" else activations
    return wp.load_model(
        at.src,
        revision=at.revision,
        subfolder=at.subfolder,
        device=device,
        dtype=cast,
        backend=backend,
        activations=kind,
    )


def announce_backend(backend: Backend, device: str | None) -> dict[str, str]:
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
    revision: RevisionFlag = None,
    subfolder: SubfolderFlag = None,
    dtype: DtypeFlag = "auto",
    activations: ActivationsFlag = "auto",
    backend: BackendFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Stream text from a model whose weights stay packed."""
    if not math.isfinite(temperature):
        raise InputError(f"the temperature must be finite, got {temperature}")
    at = Address(model, revision, subfolder)
    where, tokenizer = announce_backend(backend, device), load_tokenizer(at)
    loaded = _load(at, backend, device, dtype, activations)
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
    text: Annotated[
        Path | None, Option(metavar="FILE", help="In UTF-8. By default the original writes one.")
    ] = None,
    original: Annotated[
        str | None, Option(metavar="MODEL", help="A model to compare with.")
    ] = None,
    original_revision: RevisionFlag = None,
    original_subfolder: SubfolderFlag = None,
    context: Annotated[
        int | None, Option(min=2, help="Tokens in a window; 1024 if they fit.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Score only so many.")] = None,
    revision: RevisionFlag = None,
    subfolder: SubfolderFlag = None,
    dtype: DtypeFlag = "auto",
    activations: ActivationsFlag = "auto",
    backend: BackendFlag = "auto",
    device: DeviceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure perplexity on a text, and with --original the KL divergence from that model."""
    if original is None and (original_revision or original_subfolder):
        raise InputError("--original-revision and --original-subfolder need --original")
    text_file(text)
    where = announce_backend(backend, device)
    import_transformers().logging.disable_progress_bar()
    with terminal.progress("Evaluating") as progress:
        found = wp.evaluate(
            Address(model, revision, subfolder),
            original=None
            if original is None
            else Address(original, original_revision, original_subfolder),
            text=text,
            context=context,
            max_tokens=max_tokens,
            dtype=None if dtype == "auto" else getattr(torch, dtype),
            activations=None if activations == "none" else activations,
            backend=backend,
            device=device,
            progress=progress,
        )
    if as_json:
        terminal.print_json(found.to_dict() | where)
        return
    cells = [
        [row.model, filesize.decimal(row.weight_bytes), f"{row.perplexity or 0:.2f}"]
        for row in found.models
    ]
    columns = ["model", "weights", *["perplexity"] * (found.distance is None)]
    terminal.table(columns, cells, numbers_from=1)
    if found.distance is not None:
        print(f"The outputs differ by {found.distance:.2%} of the original's norm.")
    if found.kl is not None:
        print(f"KL divergence {found.kl:.4f}, top-1 agreement {found.top1_agreement:.1%}.")
    whose = "" if text else " that the original wrote"
    print(f"{found.tokens} tokens{whose}, in windows of {found.context}.")
