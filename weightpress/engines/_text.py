"""Generating and scoring text with a loaded model."""

import codecs
import math
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightpress.checkpoint.io.source import Location, open_source
from weightpress.checkpoint.report import Progress
from weightpress.engines.load_model import import_transformers
from weightpress.errors import InputError, WeightpressError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Generation(NamedTuple):
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token


def load_tokenizer(path: Location) -> Any:
    source = open_source(path)
    if not any("token" in name or "vocab" in name for name in source.side_files):
        raise InputError(f"{source.name} has no tokenizer files")
    try:
        auto = import_transformers().AutoTokenizer
        return auto.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers package raises plain Exceptions
        reason = " ".join(str(error).split())
        raise InputError(f"cannot load the tokenizer of {source.name}: {reason}") from None


def _positions(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _require_language_model(model: Any) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(f"needs a causal language model, got {type(model).__name__}")


def _known(model: Any, ids: list[int]) -> torch.Tensor:
    table = model.get_input_embeddings()
    size = getattr(table, "num_embeddings", None) or len(table.weight)
    if max(ids, default=0) >= size:
        raise InputError(f"the tokenizer gives token {max(ids)}, but the model has only {size}")
    return torch.tensor(ids, dtype=torch.int64, device=model.device)


def default_context(model: Any) -> int:
    return min(_positions(model) or 1024, 1024)


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    *,
    chat: bool,
    most: int,
    temperature: float,
    show: Callable[[str], object],
) -> Generation:
    """Continue `prompt`, or with `chat` answer it. `show` gets the text as it comes."""
    _require_language_model(model)
    if any(unicodedata.category(c) == "Cs" for c in prompt):
        raise InputError("the prompt holds bytes that are not UTF-8")
    if chat := chat and bool(tokenizer.chat_template):
        turn = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template fails ({error}); try --raw") from None
    ids = _known(model, tokenizer(prompt, add_special_tokens=not chat)["input_ids"])[None]
    length, limit = ids.shape[1], _positions(model)
    if not length or (limit and length >= limit):
        raise InputError(f"the prompt must have 1 to {(limit or 2**31) - 1} tokens, got {length}")
    pieces, times = [], []

    class Streamer(import_transformers().TextStreamer):  # type: ignore[misc]
        def put(self, value: torch.Tensor) -> None:
            times.append(time.perf_counter())  # the first is for the prompt
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            pieces.append(text)
            show(text)

    def cool(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        top = scores.amax(1, keepdim=True)
        if not top.isfinite().all():
            raise WeightpressError("the model's logits are not finite; try --dtype float32")
        return (scores - top) / max(temperature or 1, 1e-30)

    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        logits_processor=import_transformers().LogitsProcessorList([cool]),
        max_new_tokens=min(most, limit - length) if limit else most,
        do_sample=temperature > 0,
        temperature=1.0,
        num_beams=1,
        num_return_sequences=1,
        # A generation_config.json that sets one of these would need decoding code from the Hub.
        penalty_alpha=None,
        dola_layers=None,
        force_words_ids=None,
    )
    count = len(times) - 1
    rate = (count - 1) / (times[-1] - times[1]) if count > 1 else None
    return Generation("".join(pieces), length, count, times[1] - times[0], rate)


def read_text(path: Path) -> str:
    """A file in UTF-8, or in UTF-16 or 32 with a byte-order mark, with any line ends."""
    data = path.expanduser().read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}, is not Unicode text; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters; if it is text, save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def perplexity(model: Any, ids: list[int], context: int, progress: Progress) -> float:
    """Over windows of `context` tokens that do not overlap. Each one's first token is given."""
    _require_language_model(model)
    if (limit := _positions(model)) and context > limit:
        raise InputError(f"the context must be at most the model's {limit} tokens, got {context}")
    total, count = 0.0, 0
    for start in range(0, len(ids) - 1, context):
        progress(start, len(ids))
        window = _known(model, ids[start : start + context])
        with torch.no_grad():
            logits = model(window[None], use_cache=False).logits[0, :-1]
        parts = zip(torch.split(logits, 256), torch.split(window[1:], 256), strict=True)
        for part, targets in parts:
            loss = torch.nn.functional.cross_entropy(part.float(), targets, reduction="sum")
            total += float(loss)
        count += len(window) - 1
    progress(len(ids), len(ids))
    return math.inf if total / count > 700 else math.exp(total / count)
