"""What a sweep finds out about each case and its candidates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from weightpress.autotune.space import Config
from weightpress.sweep.cases import Case


@dataclass
class Candidate:
    """One configuration's figures. The field names are the keys of `tune --json` and `--csv`."""

    config: Config
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    time_us: float | None = None
    error: str | None = None


@dataclass
class CaseResult:
    """The first candidate is the default config. Some are missing if the budget ran out."""

    case: Case
    kernel: str = ""
    planned: int = 0  # the number of candidates in the search space
    candidates: list[Candidate] = field(default_factory=list)
    best: Candidate | None = None
    dense_us: float | None = None  # the dense matmul's time
    error: str | None = None  # a failure of the whole case, such as no memory for its weight

    @property
    def complete(self) -> bool:
        return bool(self.error) or 0 < self.planned == len(self.candidates)


def speed_ups(results: Sequence[CaseResult]) -> dict[str, list[tuple[int, float]]]:
    """For each layer, pairs of M and the speed-up over the dense matmul, by ascending M."""
    found = defaultdict(list)
    for result in sorted(results, key=lambda result: result.case.M):
        if result.dense_us and result.best and result.best.time_us:
            layer = str(result.case._replace(M=0))
            found[layer].append((result.case.M, result.dense_us / result.best.time_us))
    return found
