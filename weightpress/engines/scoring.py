"""Scores one model, or two side by side, on token ids."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from weightpress.calibration.own_text import write_samples
from weightpress.calibration.run import kl_divergence
from weightpress.calibration.samples import max_positions
from weightpress.checkpoint.report import Progress
from weightpress.engines.generate import require_causal_lm, to_input_ids
from weightpress.errors import InputError, foreign_errors

OWN_TOKENS = 4096
_OWN_SEED = 1 << 63  # which no `Calibration` can have, so no model was fitted to this text


class Scores(NamedTuple):
    perplexities: list[float]  # one for each model
    kl: float | None  # of the first model from the second, in nats
    top1_agreement: float | None  # the share of positions at which their likeliest tokens agree
    distance: float | None = None  # of the first model's outputs, over the norm of the second's


def default_context(model: Any) -> int:
    return min(max_positions(model) or 1024, 1024)


def check_context(model: Any, context: int) -> None:
    if (limit := max_positions(model)) and context > limit:
        raise InputError(f"the context must be at most the model's {limit} tokens, got {context}")


def own_text(
    model: Any, tokenizer: Any, tokens: int, context: int, progress: Progress
) -> list[int]:
    """So many tokens of the model's own writing, a sample to each window of `context`."""
    require_causal_lm(model)
    check_context(model, context)
    count, length = -(-tokens // context), min(context, tokens)
    samples = write_samples(model, tokenizer, count, length, _OWN_SEED, progress)
    return [token for sample in samples for token in sample][:tokens]


def score(models: Sequence[Any], ids: list[int], context: int, progress: Progress) -> Scores:
    """Over disjoint windows of `context` tokens, whose first is not scored. One model, or two."""
    for model in models:
        require_causal_lm(model)
    losses, divergence, agreed, count = [0.0] * len(models), 0.0, 0, 0
    for start in range(0, len(ids) - 1, context):
        progress(start, len(ids))
        logits = []
        for index, model in enumerate(models):
            window = to_input_ids(model, ids[start : start + context])
            with torch.no_grad(), foreign_errors(f"{type(model).__name__} cannot score the text"):
                logits.append(model(window[None], use_cache=False).logits[0, :-1])
            # In slices, so that the float32 copy of the logits stays small.
            parts = zip(torch.split(logits[-1], 256), torch.split(window[1:], 256), strict=True)
            for part, targets in parts:
                loss = torch.nn.functional.cross_entropy(part.float(), targets, reduction="sum")
                losses[index] += float(loss)
        count += len(window) - 1
        if len(logits) == 2:  # one embedding may be padded to more rows than the other
            logits = [own[:, : min(other.shape[1] for other in logits)] for own in logits]
            divergence += float(kl_divergence(logits[1], logits[0]).sum())
            agreed += int((logits[0].argmax(1) == logits[1].argmax(1)).sum())
    progress(len(ids), len(ids))
    perplexities = [math.inf if loss / count > 700 else math.exp(loss / count) for loss in losses]
    if len(models) != 2:
        return Scores(perplexities, None, None)
    return Scores(perplexities, divergence / count, agreed / count)


def score_outputs(
    models: Sequence[Any], tokenizer: Any, ids: list[int], context: int, progress: Progress
) -> Scores:
    """For two models that do not predict the next token. Each window gets the special tokens.

    A decoder is given the encoder's window. KL and agreement are for outputs that are logits.
    """
    marks, example = (tokenizer(text)["input_ids"] for text in ("", "a"))  # as [CLS] and [SEP]
    before = next(i for i, token in enumerate([*example, None]) if token not in marks)
    ids, step = [i for i in ids if i not in marks], max(context - len(marks), 1)
    if not ids:
        raise InputError("the text holds only special tokens")
    sums = torch.zeros(5, dtype=torch.float64)  # squares of the change and the output; KL; counts
    for start in range(0, len(ids), step):
        progress(start, len(ids))
        window = [*marks[:before], *ids[start : start + step], *marks[before:]]
        outputs = [_run(model, window) for model in models]
        now, then = (tree_leaves(output)[0].flatten(0, -2).float() for output in outputs)
        if now.shape != then.shape:
            raise InputError(f"the models' outputs differ: {[*now.shape]} and {[*then.shape]}")
        sums[:2] += torch.stack([(now - then).square().sum(), then.square().sum()]).cpu()
        if getattr(outputs[1], "logits", None) is not None and then.shape[1] > 1:
            agreed = int((now.argmax(1) == then.argmax(1)).sum())
            sums[2:] += torch.tensor([float(kl_divergence(then, now).sum()), agreed, len(now)])
    progress(len(ids), len(ids))
    change, size, divergence, agreed, count = sums.tolist()
    kl, agreement = (divergence / count, agreed / count) if count else (None, None)
    return Scores([], kl, agreement, math.sqrt(change / (size or 1)))


def _run(model: Any, window: list[int]) -> Any:
    inputs = {"input_ids": to_input_ids(model, window)[None]}
    if model.config.is_encoder_decoder:
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        inputs["decoder_input_ids"] = to_input_ids(model, [start, *window[:-1]])[None]
    with torch.no_grad(), foreign_errors(f"{type(model).__name__} cannot run on the text"):
        return model(**inputs)
