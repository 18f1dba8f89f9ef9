"""What a sweep finds out about each case and its candidates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from weightpress.autotune.space import Config
from weightpress.sweep.cases import Case

# What each name in a configuration means. `num_` names are Triton's own.
MEANINGS = {
    "num_warps": "warps of 32 threads in a program, which is Triton's word for a thread block",
    "num_stages": "tiles along K whose loads are in flight at once",
    "ROWS": "rows of the weight in a program's tile (BLOCK_N)",
    "TOKENS": "rows of the activations in a program's tile (BLOCK_M)",
    "SPLITS": "programs that share the K range of one tile (SPLIT_K)",
    "LATE": "scale each tile's product, and not its weights",
    "GEMV": "use the matrix-vector kernel, which serves up to 8 tokens",
    "DECODE": "decode the whole weight, and multiply with torch",
    "VECTORS": "vectors of 8 weights that a program takes",
    "WIDTH": "columns that a program loads at once",
    "GROUPS": "groups of weights, each with its own scale, that a program takes",
    "CHUNKS": "tiles that a program loads before it works on them",
    "BAND": "tiles along N that run in a row, before the next along K",
    "STEP": "rows of a bag that are loaded at once",
    "STEPS": "tiles along K that a program looks up",
    "TILE": "weights that a program ranks",
    "RADIX_BITS": "bits of a score that one pass of the selection decides",
}


def config_text(config: Config) -> str:
    return " ".join(f"{key}={value}" for key, value in config.items())


@dataclass
class Candidate:
    """One configuration's figures. The field names are the keys of `tune --json` and `--csv`."""

    config: Config
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    time_us: float | None = None
    error: str | None = None
    occupancy: float | None = None  # the share of an SM's warp slots that it can fill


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
    def name(self) -> str:
        case = self.case
        name = f"{self.kernel} {case.weight._replace(dtype=case.dtype)}"
        return f"{name} M={case.M}" if case.M else name

    @property
    def problem(self) -> str | None:
        """Why a case that is complete has no candidate that works."""
        failed = self.complete and all(candidate.error for candidate in self.candidates)
        return self.error or (self.candidates[0].error if failed else None)

    @property
    def complete(self) -> bool:
        return bool(self.error) or 0 < self.planned == len(self.candidates)


@dataclass(frozen=True)
class TuneReport:
    """What `tune` returns."""

    cases: list[CaseResult]
    gpu: str | None  # None: the candidates were only compiled
    gpus: int = 0  # how many of that model took part

    @property
    def complete(self) -> bool:
        """False if the budget ran out."""
        return all(case.complete for case in self.cases)

    @property
    def ok(self) -> bool:
        """False if some case has no candidate that works."""
        return not any(case.problem for case in self.cases)

    @property
    def legend(self) -> dict[str, str]:
        """The meaning of each name in the configurations."""
        keys = {key for case in self.cases for row in case.candidates for key in row.config}
        names = {key.rpartition(".")[2] for key in keys}
        chained = {"0., 1.": "the first and the second kernel"} if keys - names else {}
        return {name: text for name, text in MEANINGS.items() if name in names} | chained

    def to_dict(self) -> dict[str, Any]:
        rows = [{"kernel": r.name, **asdict(row)} for r in self.cases for row in r.candidates]
        return {"candidates": rows, "legend": self.legend}


def speed_ups(results: Sequence[CaseResult]) -> dict[str, list[tuple[int, float]]]:
    """For each layer, pairs of M and the speed-up over the dense matmul, by ascending M."""
    found = defaultdict(list)
    for result in sorted(results, key=lambda result: result.case.M):
        if result.dense_us and result.best and result.best.time_us:
            layer = str(result.case._replace(M=0))
            found[layer].append((result.case.M, result.dense_us / result.best.time_us))
    return found
