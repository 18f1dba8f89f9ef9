"""Cuts an output into shards, and deals their weights to the ranks."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from weightpress.checkpoint.io.filenames import WEIGHTS
from weightpress.checkpoint.io.source import Json
from weightpress.checkpoint.weights import StoredWeight
from weightpress.errors import InputError
from weightpress.formats.base import Spec

DEFAULT_SIZE = "5GB"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([KMGT])(I?))?B?")


class Shard(NamedTuple):
    name: str
    weights: list[StoredWeight]

    @property
    def specs(self) -> dict[str, Spec]:
        return {key: spec for weight in self.weights for key, spec in weight.stored.items()}


def parse_size(size: int | str) -> int:
    if match := _SIZE.fullmatch(str(size).strip().upper()):
        unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
        if nbytes := int(Fraction(match[1]) * unit):
            return nbytes
    raise InputError(f"the shard size must be like 5GB, 500MiB or a number of bytes, got {size!r}")


def cut(weights: Sequence[StoredWeight], limit: int) -> list[Shard]:
    """A weight's tensors stay together, so one above the limit gets a shard to itself."""
    runs: list[list[StoredWeight]] = [[]]
    filled = 0
    for weight in weights:
        if filled and filled + weight.nbytes > limit:
            runs.append([])
            filled = 0
        runs[-1].append(weight)
        filled += weight.nbytes
    if len(runs) == 1:
        return [Shard(WEIGHTS, runs[0])]
    return [
        Shard(f"model-{number:05}-of-{len(runs):05}.safetensors", run)
        for number, run in enumerate(runs, 1)
    ]


def index(shards: Sequence[Shard]) -> Json:
    homes = {key: shard.name for shard in shards for key in shard.specs}
    total = sum(weight.nbytes for shard in shards for weight in shard.weights)
    return {"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))}


def partition(
    batches: Sequence[Sequence[StoredWeight]], machines: Sequence[Sequence[int]], rank: int
) -> list[StoredWeight]:
    """One rank's weights. A batch stays on one machine, whose ranks divide it.

    Network file systems can lose writes that two machines make to one page of a file.
    """
    loads = {other: 0 for ranks in machines for other in ranks}
    ours = []
    for batch in batches:
        ranks = min(machines, key=lambda ranks: sum(map(loads.__getitem__, ranks)) / len(ranks))
        for weight in batch:
            taker = min(ranks, key=loads.__getitem__)
            loads[taker] += weight.spec.nbytes
            if taker == rank:
                ours.append(weight)
    return ours
