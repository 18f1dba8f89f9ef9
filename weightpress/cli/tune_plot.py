"""`tune --plot`: the spread of the candidates' times, and the speed-up against M."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from weightpress.sweep.results import CaseResult, speed_ups

_STYLES = {
    "candidate": {"marker": "o", "color": "#3b78c4", "alpha": 0.4},
    "spills": {"marker": "x", "color": "#c43b3b", "alpha": 1},
    "default": {"marker": "D", "color": "#e0852f", "alpha": 1},
}


def draw(results: Sequence[CaseResult], path: Path) -> None:
    from matplotlib.figure import Figure

    results = [result for result in results if result.candidates]
    layers = speed_ups(results)
    size = (12 if layers else 7, max(4, 1.5 + 0.3 * len(results)))
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(1, 2 if layers else 1, squeeze=False)[0]
    _draw_candidates(panels[0], results)
    if layers:
        _draw_speed_ups(panels[1], layers)
    figure.savefig(path)


def _draw_candidates(axes: Any, results: Sequence[CaseResult]) -> None:
    """A row of marks for each case: times over the best, or registers if nothing was timed."""
    timed = any(result.best for result in results)
    marks: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for y, result in enumerate(results):
        fastest = result.best and result.best.time_us
        for number, row in enumerate(result.candidates):
            kind = "default" if number == 0 else "spills" if row.spill_bytes else "candidate"
            if row.time_us and fastest:
                marks[kind].append((row.time_us / fastest, y))
            elif row.registers and not timed:
                marks[kind].append((row.registers, y))
    for kind, style in _STYLES.items():
        if marks[kind]:
            axes.scatter(*zip(*marks[kind], strict=True), label=kind, **style)
    axes.set_yticks(range(len(results)), [str(result.case) for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("time, over the best one's" if timed else "registers (compiled, not timed)")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)


def _draw_speed_ups(axes: Any, layers: dict[str, list[tuple[int, float]]]) -> None:
    for layer, points in layers.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=layer)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="M", ylabel="speed-up over dense", ylim=(0, None))
    axes.legend(frameon=False)
