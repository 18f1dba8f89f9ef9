"""Has a language model write samples of its own, as varied as it can, from no data at all."""

import random
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from weightpress.bits import cdiv
from weightpress.calibration.documents import token_ids
from weightpress.calibration.ranks import Ranks
from weightpress.errors import foreign_errors

_TOKENS_AT_ONCE = 1 << 16  # bounds the KV cache
# Asked of a chat model, with random words of its vocabulary.
_REQUESTS = (
    "Write a long reference article about {} and {}, with names, places, dates and figures.",
    "Tell a story, with dialogue, in which {} meets {}.",
    "Write a program that deals with {} and {}, and explain it.",
    "Report the latest news on {} and {}.",
    "Pose a hard problem in mathematics or science about {} and {}, and solve it step by step.",
    "Draft a formal document or a manual on {} and {}.",
    "I need advice. What should I know about {} and {}?",
    "Describe the history of {} and {}, partly in another language.",
)


def _prompts(model: Any, tokenizer: Any, count: int, chance: random.Random) -> list[list[int]]:
    """Every other sample is a chat, if there is a template. The rest start at a random word."""
    size = model.get_input_embeddings().num_embeddings
    if tokenizer is None:
        return [[chance.randrange(size)] for _ in range(count)]
    drawn = (
        tokenizer.decode([chance.randrange(min(size, len(tokenizer)))]) for _ in range(64 * count)
    )
    words = [word.strip() for word in drawn]
    words = [word for word in words if word.isalpha() and len(word) > 3] or [*filter(None, words)]
    prompts = []
    for index in range(count):
        first, second = chance.choices(words, k=2)
        if index % 2 and tokenizer.chat_template:
            request = _REQUESTS[index // 2 % len(_REQUESTS)].format(first, second)
            turn = [{"role": "user", "content": request}]
            text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            prompts.append(tokenizer(text, add_special_tokens=False)["input_ids"])
        else:
            prompts.append(token_ids(first[0].upper() + first[1:], tokenizer))
    return [prompt or [chance.randrange(size)] for prompt in prompts]


class _Sampler:
    """A logits processor that dictates each row's prompt, and then samples at temperature 1."""

    def __init__(
        self, prompts: list[list[int]], generator: torch.Generator, tick: Callable[[], object]
    ) -> None:
        self._prompts, self._generator, self._tick = prompts, generator, tick

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._tick()
        at = ids.shape[1]
        totals = scores.softmax(1, dtype=torch.float32).cumsum(1)
        draws = torch.rand(len(ids), 1, generator=self._generator).to(totals) * totals[:, -1:]
        chosen = torch.searchsorted(totals, draws).clamp_(max=scores.shape[1] - 1)
        given = ids.new_tensor([[p[at] if at < len(p) else -1] for p in self._prompts])
        return torch.zeros_like(scores).scatter_(1, given.where(given >= 0, chosen), 1)


def write_samples(
    model: Any,
    tokenizer: Any,
    count: int,
    length: int,
    seed: int,
    progress: Callable[[int, int], object] = lambda done, total: None,
    ranks: Ranks | None = None,
) -> list[list[int]]:
    """`count` samples of `length` tokens. The end of a text or a turn does not end its sample."""
    from transformers import GenerationConfig, LogitsProcessorList

    ranks = ranks or Ranks()
    height = max(min(_TOKENS_AT_ONCE // length, cdiv(count, ranks.size)), 1)
    total = cdiv(count, height * ranks.size) * (length - 1)
    steps, prompts = iter(range(1, total + 1)), list[list[int]]()

    def write(start: int) -> list[list[int]]:
        rows, generator = prompts[start : start + height], torch.Generator()
        sampler = _Sampler(
            rows, generator.manual_seed(seed + start), lambda: progress(next(steps), total)
        )
        first = torch.tensor([row[:1] for row in rows], device=model.device)
        written: list[list[int]] = model.generate(
            first,
            attention_mask=torch.ones_like(first),
            logits_processor=LogitsProcessorList([sampler]),
            max_new_tokens=length - 1,
            synced_gpus=False,
        ).tolist()
        return written

    with (
        foreign_errors(f"{type(model).__name__} cannot write its own samples; give it data"),
        mock.patch.object(model, "generation_config", GenerationConfig()),
    ):
        prompts += _prompts(model, tokenizer, count, random.Random(seed))
        return [row for rows in ranks.share(range(0, count, height), write) for row in rows]
