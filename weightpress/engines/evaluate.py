"""`evaluate`: a model's perplexity on a text, and how far it is from its original."""

import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from weightpress.backends import Backend
from weightpress.calibration.run import evaluating
from weightpress.calibration.samples import is_causal_lm
from weightpress.calibration.text import read_tokens
from weightpress.checkpoint.io.gguf_file import is_gguf
from weightpress.checkpoint.io.source import Address, Location, path_name
from weightpress.checkpoint.report import Progress
from weightpress.engines import scoring
from weightpress.engines._layers import weight_bytes
from weightpress.engines.generate import load_tokenizer
from weightpress.engines.load_model import load_model
from weightpress.errors import InputError, WeightpressError
from weightpress.planning.inventory import is_transformers_model


@dataclass(frozen=True)
class ModelScore:
    model: str
    perplexity: float | None  # of a causal language model
    weight_bytes: int  # in memory


@dataclass(frozen=True)
class Evaluation:
    tokens: int
    context: int
    models: tuple[ModelScore, ...]  # the model, and then any original
    kl: float | None  # from the original, in nats
    top1_agreement: float | None
    distance: float | None  # of the outputs, relative to the original's, if there is no perplexity

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def evaluate(
    model: Any,
    *,
    original: Any = None,
    text: Location | list[int] | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = "auto",
    backend: Backend = "auto",
    device: torch.device | str | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Score a checkpoint or a loaded model on a text file, token ids, or the original's text.

    `dtype`, `backend` and `device` serve to load a checkpoint, and `activations` to load `model`.
    """
    given, progress = [model] if original is None else [model, original], progress or _silent
    if text is None and original is None:
        raise InputError("eval needs --text, or --original to write a text")
    for name, value in ("context", context), ("max_tokens", max_tokens):
        if value is not None and (type(value) is not int or value < 2):
            raise InputError(f"{name} must be an integer of at least 2, got {value!r}")
    path = text_file(text)
    places = [*map(_place, given)]
    ids, tokenizer = _tokens(places, path or text, max_tokens)

    def load(item: Any, at: Address, activations: str | None) -> Any:
        if isinstance(item, torch.nn.Module):
            return item
        where: dict[str, Any] = {"revision": at.revision, "subfolder": at.subfolder}
        where |= {"device": device, "dtype": dtype, "backend": backend}
        return load_model(at.src, activations=activations, **where)

    loaded = [*map(load, given, places, (activations, "auto"))]
    context = context or scoring.default_context(loaded[0])
    with evaluating(torch.nn.ModuleList(loaded)):
        for each in loaded:
            scoring.check_context(each, context)
        if is_causal_lm(loaded[0]):
            tokens = max_tokens or scoring.OWN_TOKENS
            ids = ids or scoring.own_text(loaded[1], tokenizer, tokens, context, progress)
            scores = scoring.score(loaded, ids, context, progress)
        elif original is None or not ids or loaded[0].main_input_name != "input_ids":
            raise InputError(
                f"{type(loaded[0]).__name__} is not a causal language model. Another model that "
                "takes text can be scored with both --original and --text"
            )
        else:
            scores = scoring.score_outputs(loaded, tokenizer, ids, context, progress)
    for at, found in zip(places, scores.perplexities or [scores.distance or 0], strict=False):
        if not math.isfinite(found):
            what = "perplexity" if scores.perplexities else "distance"
            raise WeightpressError(f"{at.src} gives a {what} of {found}; try --dtype float32")
    names, perplexities = (os.fspath(at.src) for at in places), [*scores.perplexities, None, None]
    rows = map(ModelScore, names, perplexities, map(weight_bytes, loaded))
    return Evaluation(len(ids), context, tuple(rows), *scores[1:])


def _silent(done: int, total: int) -> None:
    pass


def text_file(text: object) -> Path | None:
    """The path, unless `text` is token ids or None. Raises if it is no file."""
    if text is None or isinstance(text, list):
        return None
    path = Path(path_name(text, "the text"))
    if not os.path.exists(path.expanduser()) or path.expanduser().is_dir():
        raise InputError(f"--text needs a file, and {str(text)[:80]} is none")
    return path


def _place(model: Any) -> Address:
    """Where the model's tokenizer lies."""
    if not isinstance(model, torch.nn.Module):
        return model if isinstance(model, Address) else Address(model)
    loaded: Any = model
    if not (is_transformers_model(model) and loaded.name_or_path):
        raise InputError("evaluate needs a checkpoint, or a transformers model loaded from one")
    return Address(loaded.name_or_path)


def _share_ids(tokenizers: list[Any]) -> bool:
    """Whether the ids that both have are the same tokens. A GGUF file spells some spaces out."""
    first, last = (
        {id: text.replace("\u2581", " ") for text, id in own.get_vocab().items()}
        for own in tokenizers
    )
    return all(first[id] == last[id] for id in first.keys() & last.keys())


def _tokens(places: list[Address], text: Any, max_tokens: int | None) -> tuple[list[int], Any]:
    """The text's ids, or none if there is no text; and the tokenizer, on which the models agree."""
    tokenizers = [*map(load_tokenizer, places)]
    if isinstance(text, Path):
        *others, ids = read_tokens(text, tokenizers, max_tokens)
        alike = others in ([], [ids])
    else:
        ids = (text or [])[:max_tokens]
        alike = tokenizers[0].get_vocab() == tokenizers[-1].get_vocab()
        if not all(type(token) is int for token in ids):
            raise InputError("text must be the path of a file, or a list of token ids")
    if text is not None and len(ids) < 2:
        raise InputError(f"{text} must hold at least 2 tokens, got {len(ids)}")
    # A GGUF file may keep a splitter that transformers drops from the original.
    if not (alike or (any(map(is_gguf, places)) and _share_ids(tokenizers))):
        raise InputError(f"{places[0].src} and {places[1].src} tokenize the text differently")
    return ids, tokenizers[-1]
