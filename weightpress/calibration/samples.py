"""Turns a `Calibration` into batches of the model's inputs, and keeps a few out of the fit."""

import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from weightpress.calibration.documents import Document, is_tokenized, read_documents, token_ids
from weightpress.calibration.own_text import write_samples
from weightpress.calibration.settings import Calibration, Call, is_batch, most_rows
from weightpress.errors import InputError
from weightpress.planning.inventory import is_transformers_model

_BATCH_TOKENS, _BATCH_TOKENS_ON_CPU = 2048, 512
_FEWEST_TOKENS = 512  # of the user's text, unless fewer were asked for
_HELD_OUT = 16  # one sample more for every so many


class Samples(NamedTuple):
    fit: list[Call]
    held_out: list[Call]
    summary: str  # such as "32 samples of 16,384 tokens in all"


def max_positions(model: Any) -> int | None:
    """The most tokens that the model takes, or None if it has no limit."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        limit -= padding + 1  # RoBERTa's positions start after it
    return limit if limit > 0 else None


def is_causal_lm(model: Any) -> bool:
    generates = is_transformers_model(model) and model.can_generate()
    return generates and not model.config.is_encoder_decoder


def make_samples(
    calibration: Calibration,
    model: Any,
    tokenizer: Callable[[], Any],
    hold_out: bool = False,
    write: Callable[..., list[list[int]]] = write_samples,
) -> Samples:
    """`tokenizer` gives the model's, or None. `write` is called if there is no data."""
    data, count = calibration.data, calibration.samples
    if isinstance(data, list) and data and is_batch(data[0]) and not _is_row(model, data[0]):
        fit, held_out = _split([_call(model, batch) for batch in data], hold_out)
        return Samples(fit, held_out, f"{len(fit)} batches")
    if data == []:
        raise InputError("the calibration data is empty")
    if not _takes_text(model):
        raise InputError(f"{type(model).__name__} takes no text, so it needs batches of its inputs")
    length = min(calibration.length, max_positions(model) or calibration.length)
    count += hold_out * -(-count // _HELD_OUT)
    if data is not None:
        documents = read_documents(data, most_rows(count, length))
        words = None if all(map(is_tokenized, documents)) else tokenizer()
        rows = _choose(documents, words, count, length, calibration.seed)
    elif is_causal_lm(model):
        rows = write(model, tokenizer(), count, length, calibration.seed)
    else:
        raise InputError(f"{type(model).__name__} cannot write its own samples, so it needs data")
    size = model.get_input_embeddings().num_embeddings
    if wrong := [i for row in rows for i in (min(row), max(row)) if not 0 <= i < size]:
        raise InputError(f"the samples hold token {wrong[0]}, but the model has only {size}")
    fit, held_out = _split(rows, hold_out)
    summary = f"{len(fit)} samples of {sum(map(len, fit)):,} tokens in all"
    return Samples(_batches(model, fit), _batches(model, held_out), summary)


def _takes_text(model: Any) -> bool:
    """Whether its input is one sequence of token ids. MusicGen's are several of audio codes."""
    if not is_transformers_model(model) or model.main_input_name != "input_ids":
        return False
    return hasattr(model.get_input_embeddings(), "num_embeddings")


def _is_row(model: Any, item: Any) -> bool:
    """Whether it holds one sample's token ids, with no axis for the batch."""
    ids = item.get("input_ids") if isinstance(item, Mapping) else item
    flat = isinstance(ids, torch.Tensor) and ids.ndim == 1 and not ids.is_floating_point()
    return flat and is_transformers_model(model)


def _split(items: list[Any], hold_out: bool) -> tuple[list[Any], list[Any]]:
    count = -(-len(items) // (_HELD_OUT + 1)) if hold_out and len(items) > 1 else 0
    held = {(2 * i + 1) * len(items) // (2 * count) for i in range(count)}
    return [x for i, x in enumerate(items) if i not in held], [items[i] for i in sorted(held)]


def _choose(
    documents: list[Document], tokenizer: Any, count: int, length: int, seed: int
) -> list[list[int]]:
    """Windows of `length` tokens, evenly spaced through the documents in a seeded order.

    A short document is a sample by itself, so there may be more than `count`, but no more tokens.
    """
    random.Random(seed).shuffle(documents)
    windows: list[list[int]] = []
    total, wanted = 0, count * length
    for document in documents:
        ids = token_ids(document, tokenizer)
        bos = [i for i in ids[:1] if i == getattr(tokenizer, "bos_token_id", None)]
        step = length - len(bos)
        own = [bos + ids[at : at + step] for at in range(len(bos), len(ids), step)]
        own = own[:-1] if len(own) > count else own  # the last one is short
        windows += own
        if (total := total + sum(map(len, own))) >= 4 * wanted:
            break
    if total < (fewest := min(_FEWEST_TOKENS, wanted // 2)):
        raise InputError(f"the calibration data must hold at least {fewest} tokens, got {total}")
    kept = min(max(len(windows) * wanted // total, count), len(windows))
    return [windows[i * len(windows) // kept] for i in range(kept)]


def _batches(model: Any, rows: list[list[int]]) -> list[Call]:
    """Only samples of one length share a batch, so that nothing is padded."""
    by_length = defaultdict(list)
    for row in rows:
        by_length[len(row)].append(row)
    names = ["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder]
    most = _BATCH_TOKENS_ON_CPU if model.device.type == "cpu" else _BATCH_TOKENS
    return [
        _call(model, dict.fromkeys(names, ids))
        for length, alike in by_length.items()
        for ids in torch.split(torch.tensor(alike), max(most // length, 1))
    ]


def _call(model: Any, batch: Any) -> Call:
    """A batch as a call, on the model's device. A dict gives keywords, and a tuple arguments."""
    if not is_batch(batch):
        raise InputError(f"the calibration data mixes batches and {type(batch).__name__}")
    args = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    call = Call((), dict(batch)) if isinstance(batch, Mapping) else Call(args, {})
    call = batch if isinstance(batch, Call) else call
    accepted = inspect.signature(model.forward).parameters
    names = [name for name, p in accepted.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if "attention_mask" in names[: len(call.args)] and len(call.args) <= len(names):
        call = Call((), dict(zip(names, call.args, strict=False)))  # so that the mask is known
    like = next(p for p in model.parameters() if p.is_floating_point() and not p.is_meta)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        casts = tensor.is_floating_point() and is_transformers_model(model)
        return tensor.detach().to(like.device, like.dtype if casts else None)

    if is_transformers_model(model):
        call.kwargs.pop("labels", None)
        if "use_cache" in accepted or (model.can_generate() and "kwargs" in accepted):
            call.kwargs["use_cache"] = False  # a block is run many times
    return Call(*tree_map_only(torch.Tensor, move, tuple(call)))
