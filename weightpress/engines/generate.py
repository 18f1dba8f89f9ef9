"""`weightpress generate`: loads a tokenizer, and streams text from a loaded model."""

import time
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from weightpress.calibration.samples import is_causal_lm, max_positions
from weightpress.checkpoint.io.source import Location
from weightpress.checkpoint.reader import open_for_tokenizer
from weightpress.checkpoint.tokenizer import tokenizer_of
from weightpress.engines._plugins import import_transformers
from weightpress.errors import InputError, WeightpressError, foreign_errors


class Generation(NamedTuple):
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first token


def load_tokenizer(path: Location) -> Any:
    import_transformers()
    return tokenizer_of(open_for_tokenizer(path))


def require_causal_lm(model: Any) -> None:
    if not is_causal_lm(model):
        raise InputError(f"needs a causal language model, got {type(model).__name__}")


def to_input_ids(model: Any, ids: list[int]) -> torch.Tensor:
    """The token ids as a tensor on the model's device. Raises if one is outside its vocabulary."""
    table = model.get_input_embeddings()
    size = getattr(table, "num_embeddings", None) or len(table.weight)
    if max(ids, default=0) >= size:
        raise InputError(f"the tokenizer gives token {max(ids)}, but the model has only {size}")
    return torch.tensor(ids, dtype=torch.int64, device=model.device)


def generate_text(
    model: Any,
    tokenizer: Any,
    prompt: str,
    max_new_tokens: int,
    temperature: float,
    show: Callable[[str], object],
    raw: bool,
) -> Generation:
    """Answer `prompt` as a chat, or if `raw` continue it. `show` gets each new piece of text."""
    require_causal_lm(model)
    if any(unicodedata.category(c) == "Cs" for c in prompt):
        raise InputError("the prompt holds bytes that are not UTF-8")
    if chat := not raw and bool(tokenizer.chat_template):
        turn = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template fails ({error}); try --raw") from None
    with foreign_errors("the tokenizer fails on the prompt"):
        tokens = tokenizer(prompt, add_special_tokens=not chat)["input_ids"]
    ids = to_input_ids(model, tokens)[None]
    length, limit = ids.shape[1], max_positions(model)
    if not length or (limit and length >= limit):
        raise InputError(f"the prompt must have 1 to {(limit or 2**31) - 1} tokens, got {length}")
    pieces, times = [], []

    class Streamer(import_transformers().TextStreamer):  # type: ignore[misc]
        def put(self, value: torch.Tensor) -> None:
            times.append(time.perf_counter())  # the first call brings the prompt
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            pieces.append(text)
            show(text)

    def apply_temperature(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Subtracts the maximum first, so that a tiny temperature cannot overflow."""
        top = scores.amax(1, keepdim=True)
        if not top.isfinite().all():
            raise WeightpressError("the model's logits are not finite; try --dtype float32")
        return (scores - top) / max(temperature or 1, 1e-30)

    with foreign_errors(f"{type(model).__name__} cannot generate"):
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            logits_processor=import_transformers().LogitsProcessorList([apply_temperature]),
            max_new_tokens=min(max_new_tokens, limit - length) if limit else max_new_tokens,
            do_sample=temperature > 0,
            temperature=1.0,
            num_beams=1,
            num_return_sequences=1,
            # If generation_config.json set one of these, it would need decoding code from the Hub.
            penalty_alpha=None,
            dola_layers=None,
            force_words_ids=None,
        )
    count = len(times) - 1
    rate = (count - 1) / (times[-1] - times[1]) if count > 1 else None
    return Generation("".join(pieces), length, count, times[1] - times[0], rate)
