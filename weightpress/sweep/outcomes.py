"""What a sweep finds out about each case and its candidates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from weightpress.autotune.space import Config
from weightpress.sweep.cases import Case


@dataclass
class Candidate:
    config: Config
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    time_us: float | None = None
    error: str | None = None


@dataclass
class Outcome:
    """The rule is the first candidate. Some are missing if the budget ran out."""

    case: Case
    kernel: str = ""
    planned: int = 0
    candidates: list[Candidate] = field(default_factory=list)
    best: Candidate | None = None
    dense_us: float | None = None
    error: str | None = None

    @property
    def complete(self) -> bool:
        return bool(self.error) or 0 < self.planned == len(self.candidates)


def speed_ups(outcomes: Sequence[Outcome]) -> dict[str, list[tuple[int, float]]]:
    """For each layer, its speed-up over the dense matmul at each M."""
    found = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.case.M):
        if outcome.dense_us and outcome.best and outcome.best.time_us:
            layer = str(outcome.case._replace(M=0))
            found[layer].append((outcome.case.M, outcome.dense_us / outcome.best.time_us))
    return found
