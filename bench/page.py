"""Writes the tables of the docs from bench/results: python -m bench.page.

docs/performance.md gets each GPU's timings, and bench/README.md the emulator's counts.
"""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from bench import results
from bench.steps import Row
from bench.targets import HOST_TIME, SHAPES, TOKENS

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
COUNTS_PAGE = Path(__file__).with_name("README.md")
START, END = "<!-- written by bench/page.py -->", "<!-- end -->"
_TITLES = {"encode": "Encode", "decode": "Decode", "matmul": "Matmul", "experts": "Experts"}
_TITLES |= {"search": "Calibration: scale search", "solve": "Calibration: column solve"}
_OWN = ("weightpress", "copy", "cuBLAS", "_grouped_mm")  # the contenders that are not peers

Contenders = dict[str, Row]
Grid = dict[str, dict[str, Contenders]]  # by the label of a table's row, then of its column


def _table(columns: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [columns, ["---"] * len(columns), *rows]
    )


def _label(row: Row) -> str:
    kind = row.get("activations")
    return f"{row['format']}, {kind} activations" if kind else str(row["format"])


def _busiest(row: Row) -> str:
    return f"{row['share']:.0%} {row['busiest']}"


def _memory(row: Row) -> str:
    return "" if row["memory"] is None else f"{row['memory']:.0%}"


def counts(content: dict[str, list[Row]]) -> list[str]:
    parts = []
    found = [row for name, rows in content.items() if name != "gemlite" for row in rows]
    for operation, title in _TITLES.items():
        cases = defaultdict(list)
        for row in (row for row in found if row["operation"] == operation):
            cases[_label(row)].append(row)
        rows = [
            [name, by_M[0]["instructions"], by_M[0]["registers"], _memory(by_M[0])]
            + [_busiest(row) for row in by_M]
            for name, by_M in cases.items()
        ]
        if rows:
            columns = ["Format", "instructions", "registers", "memory", "busiest"]
            columns += [f"at M = {M}" for M in TOKENS[1:]]
            parts += [f"### {title}", _table(columns[: len(rows[0])], rows)]
    figures = (lambda row: str(row["instructions"]), _busiest, _memory)
    rows = [
        [_label(row), row["M"], *(show(side) for show in figures for side in (row, row["GemLite"]))]
        for row in content["gemlite"]
    ]
    columns = [c for name in ("instructions", "busiest", "memory") for c in (name, "GemLite's")]
    return [*parts, "### Matmul, beside GemLite's", _table(["Format", "M", *columns], rows)]


def _score(row: Row) -> float:
    return float(row.get("share_of_copy") or row.get("speed_up") or 0)


def _grids(rows: list[Row]) -> dict[str, Grid]:
    """The latest rows that were timed, by the title of their table."""
    grids: dict[str, Grid] = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    options: dict[str, Row] = {}  # a format's first row has its default options
    for row in filter(_score, rows):
        shape, label = "x".join(map(str, row["shape"])), _label(row)
        if row["part"].startswith("experts"):
            title, label, column = "Experts", f"{label}, {shape}", f"M = {row['M']}"
        elif "M" in row:
            title, column = f"Matmul, {shape}", f"M = {row['M']}"
        else:
            default = options.setdefault(label, row["options"])
            label += "".join(f", {k}={v}" for k, v in row["options"].items() if default[k] != v)
            title, column = _TITLES[row["operation"]], shape
        grids[title][label][column][row["contender"]] = row
    return grids


def _best_peer(found: Contenders) -> tuple[float, str]:
    return max(
        ((_score(row), who) for who, row in found.items() if who not in _OWN), default=(0, "")
    )


def _cell(found: Contenders) -> str:
    """Our score and the best peer's. A dagger marks a missed target, and bold a faster peer."""
    if "weightpress" not in found:
        return ""
    own, (best, peer) = found["weightpress"], _best_peer(found)
    text = f"{_score(own):.2f}" + "†" * (_score(own) < (own.get("target") or 0))
    theirs = f"**{peer} {best:.2f}**" if best > _score(own) else f"{peer} {best:.2f}"
    return f"{text} ({theirs})" if peer else text


def _host_time(grids: dict[str, Grid]) -> list[str]:
    cells = [found for grid in grids.values() for row in grid.values() for found in row.values()]
    pairs = [(found.get("weightpress"), found.get("cuBLAS")) for found in cells]
    ratios: dict[str, list[float]] = defaultdict(list)
    for own, dense in pairs:
        if own and dense:
            kind = "8-bit" if own.get("activations") else "16-bit"
            ratios[kind].append(own["host_us"] / dense["host_us"])
    return [
        f"With {kind} activations, an eager call takes {statistics.median(found):.2f} times the "
        f"host time of `F.linear` (the median over the cases; the target is {HOST_TIME})."
        for kind, found in ratios.items()
    ]


def _tokens(measured: list[Row]) -> list[str]:
    rows = [
        [row["format"], f"{row['weight_bytes'] / 1e9:.1f}"]
        + [f"{row[f'{mode}_tokens_per_s'] or 0:.0f}" for mode in ("graph", "eager")]
        for row in measured
        if row.get("eager_tokens_per_s")
    ]
    columns = ["Llama-8B", "GB", "tokens/s in a CUDA graph", "eagerly"]
    return ["#### Generation", _table(columns, rows)] if rows else []


def timings(gpu: str, measured: list[Row], folder: Path) -> list[str]:
    grids, stamp = _grids(measured), next(row for row in measured if "versions" in row)["versions"]
    names = ("torch", "triton", *results.PEERS.values())
    used = [f"{n} {stamp[n]}" for n in names if stamp.get(n, "not installed") != "not installed"]
    parts = [f"### {stamp['gpu']}", f"Measured with {', '.join(used)}.", *_host_time(grids)]
    for title, grid in grids.items():
        columns = list(dict.fromkeys(column for row in grid.values() for column in row))
        if columns[0].startswith("M = "):
            columns.sort(key=lambda column: int(column[4:]))
        parts.append(f"#### {title}")
        if title == "Matmul, {}x{}".format(*SHAPES[0]):
            first = {name: row[columns[0]] for name, row in grid.items()}
            bars = [
                (name, _score(own), _best_peer(found)[0], own["limit"])
                for name, found in first.items()
                if (own := found.get("weightpress"))
            ]
            _chart(bars, f"speed-up over cuBLAS at {columns[0]}", folder / f"{gpu}.svg")
            parts.append(f"![]({gpu}.svg)")
        rows = [[name, *(_cell(row.get(c, {})) for c in columns)] for name, row in grid.items()]
        parts.append(_table(["Format", *columns], rows))
    return parts + _tokens(measured)


def _chart(bars: list[Any], unit: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 1.5 + 0.25 * len(bars)), layout="constrained")
    axes, (names, ours, peers, limits) = figure.subplots(), zip(*bars, strict=True)
    axes.barh(names, ours, -0.4, align="edge", label="weightpress")
    axes.barh(names, peers, 0.4, align="edge", label="fastest peer")
    axes.scatter(limits, names, marker="|", color="black", label="limit")
    axes.set(xlabel=unit, ylim=(len(bars) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def render(page: Path, folder: Path) -> str:
    """The page's text, with the tables of the results in `folder`."""
    if page.name == COUNTS_PAGE.name:
        parts = counts(json.loads((folder / "counts.json").read_bytes()))
    else:
        logs = [path for path in sorted(folder.glob("*.jsonl")) if "smoke-" not in path.name]
        parts = [part for log in logs for part in timings(log.stem, results.read(log), page.parent)]
    before, _, rest = page.read_text().partition(START)
    return "\n\n".join([before + START, *parts, END + rest.partition(END)[2]])


if __name__ == "__main__":
    for written in (PAGE, COUNTS_PAGE):
        written.write_text(render(written, results.path_of("counts.json").parent))
