"""`tune --plot`: the landscape of configurations, and the speed-up against M."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from weightpress.sweep.run import Outcome


def curves(outcomes: Sequence[Outcome]) -> dict[str, list[tuple[int, float]]]:
    """For each layer, its speed-up over the dense matmul at each M."""
    found = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.case.M):
        if outcome.dense_us and outcome.best and outcome.best.time_us:
            layer = str(outcome.case._replace(M=0))
            found[layer].append((outcome.case.M, outcome.dense_us / outcome.best.time_us))
    return found


def draw(outcomes: Sequence[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    outcomes = [outcome for outcome in outcomes if outcome.candidates]
    timed, layers = any(outcome.best for outcome in outcomes), curves(outcomes)
    figure = Figure((7 + 5 * bool(layers), max(4, 1.5 + 0.3 * len(outcomes))), layout="constrained")
    landscape, *others = figure.subplots(1, 1 + bool(layers), squeeze=False)[0]
    marks: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for y, outcome in enumerate(outcomes):
        fastest = outcome.best and outcome.best.time_us
        for number, row in enumerate(outcome.candidates):
            x = row.time_us and fastest and row.time_us / fastest if timed else row.registers
            if x:
                marks[
                    "rule" if number == 0 else "spills" if row.spill_bytes else "candidate"
                ].append((x, y))
    styles = {
        "candidate": ("o", "#3b78c4", 0.4),
        "spills": ("x", "#c43b3b", 1),
        "rule": ("D", "#e0852f", 1),
    }
    for label, (marker, colour, alpha) in styles.items():
        if marks[label]:
            landscape.scatter(
                *zip(*marks[label], strict=True),
                marker=marker,
                color=colour,
                alpha=alpha,
                label=label,
            )
    landscape.set_yticks(range(len(outcomes)), [str(outcome.case) for outcome in outcomes])
    landscape.set_ylim(len(outcomes) - 0.5, -0.5)
    landscape.set_xlabel(
        "time, over the best one's" if timed else "registers (compiled, not timed)"
    )
    landscape.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    for axes in others:
        for layer, points in layers.items():
            axes.plot(*zip(*points, strict=True), marker="o", label=layer)
        axes.axhline(1, color="grey", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="M", ylabel="speed-up over dense", ylim=(0, None))
        axes.legend(frameon=False)
    figure.savefig(path)
