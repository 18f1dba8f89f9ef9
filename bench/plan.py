"""What a run does, the most valuable first. The kernels of a stage are compiled together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import weightpress as wp
from bench import checks, codecs, experts, matmul, offline, solver, tokens
from bench.steps import Setup, Step
from weightpress.errors import InputError

HEADLINE = ("int4", "fp8", "nvfp4", "lossless", "bitmask")

# The parts written KIND:NAME. Each has the maker of its steps, and the names that KIND alone means.
_NAMED: dict[str, tuple[Callable[[Setup, str], list[Step]], Sequence[str]]] = {
    "time-matmul": (matmul.steps, matmul.CASES),
    "time": (codecs.steps, wp.list_formats()),
    "experts": (experts.steps, experts.FORMATS),
    "tune-matmul": (partial(matmul.steps, tuned=True), matmul.CASES),
    "tune": (partial(codecs.steps, tuned=True), wp.list_formats()),
}


class Stage(NamedTuple):
    name: str
    steps: list[Step]


def _headline(setup: Setup) -> list[Step]:
    """The headline formats at the targets' shape, then at [4096, 4096], for DFloat11's sake.

    That is the largest weight that its encoder gets through in reasonable time.
    """
    matmuls = [matmul.steps(setup, name) for name in HEADLINE]
    coders = {name: codecs.steps(setup, name) for name in HEADLINE}
    first = [steps[0] for steps in (*matmuls, *coders.values())]
    return first + [step for steps in (*matmuls, coders["lossless"]) for step in steps[1:2]]


_PLAIN: dict[str, Callable[[Setup], list[Step]]] = {
    "check": lambda setup: checks.check_steps(setup, True) + checks.check_steps(setup, False),
    "headline": _headline,
    "stress": checks.stress_steps,
    "tokens": tokens.steps,
    "calibration": solver.steps,
    "tests": partial(checks.test_steps, part="tests", folder="tests/kernels"),
    "tests-matmul": partial(checks.test_steps, part="tests-matmul", folder="tests/matmul"),
    "offline": lambda setup: [Step("offline", {}, offline.run)],
}
_AFTER_THE_HEADLINE = (
    *("stress", "tokens", "time-matmul", "time", "experts"),
    *("check", "calibration", "tests-matmul", "tests", "tune-matmul", "tune"),
)


def steps_of(part: str, setup: Setup) -> list[Step]:
    kind, _, name = part.partition(":")
    if part in _PLAIN:
        return _PLAIN[part](setup)
    if kind not in _NAMED or (name and name.partition(":")[0] not in wp.list_formats()):
        raise InputError("no such part")
    make, every = _NAMED[kind]
    names = [name] if name else sorted(every, key=lambda name: name not in HEADLINE)
    return [step for name in names for step in make(setup, name)]


def everything(setup: Setup) -> list[Stage]:
    """The stages of a full run. A step that is in two stages runs only in the first."""
    first = Stage("check and headline", checks.check_steps(setup, True) + _headline(setup))
    return [first, *(Stage(part, steps_of(part, setup)) for part in _AFTER_THE_HEADLINE)]
