"""`tune --plot`: the landscape of configurations, and the speed-up against M."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from weightpress.sweep.outcomes import Outcome, speed_ups

_STYLES = {
    "candidate": {"marker": "o", "color": "#3b78c4", "alpha": 0.4},
    "spills": {"marker": "x", "color": "#c43b3b", "alpha": 1},
    "rule": {"marker": "D", "color": "#e0852f", "alpha": 1},
}


def draw(outcomes: Sequence[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    outcomes = [outcome for outcome in outcomes if outcome.candidates]
    layers = speed_ups(outcomes)
    size = (12 if layers else 7, max(4, 1.5 + 0.3 * len(outcomes)))
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(1, 2 if layers else 1, squeeze=False)[0]
    _draw_landscape(panels[0], outcomes)
    if layers:
        _draw_speed_ups(panels[1], layers)
    figure.savefig(path)


def _draw_landscape(axes: Any, outcomes: Sequence[Outcome]) -> None:
    timed = any(outcome.best for outcome in outcomes)
    marks: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for y, outcome in enumerate(outcomes):
        fastest = outcome.best and outcome.best.time_us
        for number, row in enumerate(outcome.candidates):
            kind = "rule" if number == 0 else "spills" if row.spill_bytes else "candidate"
            if row.time_us and fastest:
                marks[kind].append((row.time_us / fastest, y))
            elif row.registers and not timed:
                marks[kind].append((row.registers, y))
    for kind, style in _STYLES.items():
        if marks[kind]:
            axes.scatter(*zip(*marks[kind], strict=True), label=kind, **style)
    axes.set_yticks(range(len(outcomes)), [str(outcome.case) for outcome in outcomes])
    axes.set_ylim(len(outcomes) - 0.5, -0.5)
    axes.set_xlabel("time, over the best one's" if timed else "registers (compiled, not timed)")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)


def _draw_speed_ups(axes: Any, layers: dict[str, list[tuple[int, float]]]) -> None:
    for layer, points in layers.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=layer)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="M", ylabel="speed-up over dense", ylim=(0, None))
    axes.legend(frameon=False)
