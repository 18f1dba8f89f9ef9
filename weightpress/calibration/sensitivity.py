"""Measures what the model loses when one group of layers alone is rounded, for every group.

Each group has a run of its own, and all runs pass through a block together, so it is read once.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from weightpress.backends import Backend
from weightpress.calibration.block import rounded_values
from weightpress.calibration.probe import Probe, real_tokens
from weightpress.calibration.run import evaluating, kl_divergence
from weightpress.calibration.settings import Call
from weightpress.calibration.streams import Stream, find_blocks, stopping_at
from weightpress.calibration.tape import Tape
from weightpress.planning.plan import ModelWeight

_LENGTH = 256
_TAPE_BYTES = 1 << 28


def short_batch(batches: Sequence[Call]) -> Call:
    """The starts of two texts that lie far apart in the data; of other inputs, the first batch."""
    texts = [batch for batch in batches if batch.kwargs.keys() <= {"input_ids", "use_cache"}]
    if len(texts) < len(batches) or batches[0].args:
        return batches[0]
    rows = [row[:_LENGTH] for batch in texts for row in batch.kwargs["input_ids"]]
    longest = [row for row in rows if len(row) == max(map(len, rows[:4096]))]
    ids = torch.stack(longest[:: -(-len(longest) // 2)])
    return Call((), texts[0].kwargs | {"input_ids": ids})


def _loss(original: Any, other: Any, masks: list[torch.Tensor]) -> float:
    """The KL divergence; or for a model without logits, the squared relative distance."""
    if getattr(original, "logits", None) is not None:
        return float(
            kl_divergence(*(real_tokens(o.logits, masks) for o in (original, other))).mean()
        )
    then, now = (real_tokens(tree_leaves(output)[0], masks).float() for output in (original, other))
    return float((now - then).square().sum() / then.square().sum())


def losses(
    model: Any,
    groups: Sequence[Sequence[ModelWeight]],
    batch: Call,
    backend: Backend,
    enter: Callable[[str], object],
    progress: Callable[[int, int], object],
) -> list[float]:
    """The loss with each group's weights in their formats. `enter` loads a block."""
    pending: dict[str, Any] = dict.fromkeys(find_blocks(model))
    total, found = len(pending), [0.0] * len(groups)
    touched = [False] * len(groups)  # until then a run is the original's, and takes its products

    def inside(weight: ModelWeight, block: str) -> bool:
        return weight.parameter.startswith(f"{block}.")

    with evaluating(model), stopping_at(model, pending), ExitStack() as stack:
        loose = [[w for w in group if not any(inside(w, b) for b in pending)] for group in groups]
        constant = [rounded_values(model, weights, backend) for weights in loose]
        original, *streams = everyone = [Stream(model, batch) for _ in range(len(groups) + 1)]
        for stream in everyone:
            stack.callback(stream.close)
        block: str | None = None
        while True:
            tape = Tape().limit(_TAPE_BYTES)
            if block:
                del pending[block]
                enter(block)
                with tape.rewind(()):
                    Probe(model, block).run(original.call, {})
            original.tape = tape
            original.advance({})
            for index, stream in enumerate(streams):
                if stream.block != block:  # it has taken another path, and its loss stays unknown
                    continue
                enter(block or "")
                own = [weight for weight in groups[index] if block and inside(weight, block)]
                touched[index] |= bool(own or loose[index])
                stream.tape = Tape() if touched[index] else tape
                stream.advance(constant[index] | rounded_values(model, own, backend))
                if not (stream.block or original.block):
                    found[index] = _loss(original.output, stream.output, batch.masks)
                stream.output = None
            progress(total - len(pending), total)
            if not (block := original.block):
                return found
