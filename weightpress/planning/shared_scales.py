"""Formats in which the weights that engines concatenate share something, such as a scale."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

from weightpress.checkpoint.weights import StoredWeight
from weightpress.formats.base import Format
from weightpress.planning.roles import sibling_key


def sharing(
    weights: Iterable[StoredWeight], load: Callable[[StoredWeight], torch.Tensor]
) -> Callable[[StoredWeight], Format]:
    """The function that gives the format to encode each of the packed `weights` with."""
    families: dict[tuple[str, ...], list[StoredWeight]] = defaultdict(list)
    for weight in weights:
        if weight.format:
            families[sibling_key(weight.name)].append(weight)
    settled: dict[tuple[object, ...], Format] = {}

    def format_of(weight: StoredWeight) -> Format:
        assert weight.format is not None
        family = families[sibling_key(weight.name)]
        key = (family[0].name, weight.format)
        if key not in settled:
            shared = len(family) > 1
            settled[key] = (
                weight.format.with_shared_scale(map(load, family)) if shared else weight.format
            )
        return settled[key]

    return format_of
