"""Writes the figures of docs/performance.md from bench/results: python -m bench.page.

Each GPU gets a table and a chart for each operation. Without timings, the page shows the counts.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from bench import results
from bench.steps import Row
from bench.targets import HOST_TIME, TOKENS

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
START, END = "<!-- written by bench/page.py -->", "<!-- end -->"
_TITLES = {"encode": "Encode", "decode": "Decode", "matmul": "Matmul", "experts": "Experts"}
_UNITS = {
    "share_of_copy": "Shares of a copy's bandwidth, which is the limit.",
    "speed_up": "Speed-ups over dense bf16. While memory binds, the limit is the ratio of bytes.",
}
_UNTUNED = " GemLite is untuned where its own table has no entry, as for 8192x28672."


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
            parts += [f"### {title}: counts", _table(columns[: len(rows[0])], rows)]
    figures = (lambda row: str(row["instructions"]), _busiest, _memory)
    rows = [
        [_label(row), row["M"], *(show(side) for show in figures for side in (row, row["GemLite"]))]
        for row in content["gemlite"]
    ]
    columns = [c for name in ("instructions", "busiest", "memory") for c in (name, "GemLite's")]
    return [*parts, "### Matmul: counts beside GemLite's", _table(["Format", "M", *columns], rows)]


def _cases(rows: list[Row]) -> dict[str, dict[str, dict[str, Row]]]:
    """The latest rows that were timed, by operation, case and contender."""
    cases: dict[str, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in (row for row in rows if row.get("share_of_copy") or row.get("speed_up")):
        product = {"time-matmul": "matmul", "experts": "experts"}.get(row["part"].partition(":")[0])
        words = [_label(row), "x".join(map(str, row["shape"]))]
        words += [f"{key}={value}" for key, value in row.get("options", {}).items()]
        words += [f"M={row['M']}"] if product else []
        cases[product or row["operation"]][" ".join(words)][row["contender"]] = row
    return cases


def timings(gpu: str, measured: list[Row], folder: Path) -> list[str]:
    cases, parts = _cases(measured), []
    untuned = any(row.get("versions", {}).get("GEMLITE_AUTOTUNE") == "default" for row in measured)
    for operation in (operation for operation in _TITLES if operation in cases):
        measure = "share_of_copy" if operation in ("encode", "decode") else "speed_up"
        ours = {name: found for name, found in cases[operation].items() if "weightpress" in found}
        names = {name for found in ours.values() for name in found}
        peers = sorted(names - {"weightpress", "copy", "cuBLAS", "_grouped_mm"})
        rows, bars = [], []
        for name, found in ours.items():
            own = found["weightpress"]
            best = max((found[peer][measure] for peer in peers if peer in found), default=0)
            values = [found.get(peer, {}).get(measure) for peer in ("weightpress", *peers)]
            values += [own.get("limit", 1), own.get("target")]
            dense_host = found.get("cuBLAS", {}).get("host_us")
            losses = {
                "slower than a peer": own[measure] < best,
                "below target": own[measure] < (values[-1] or 0),
                "slow to launch": bool(dense_host and own["host_us"] > HOST_TIME * dense_host),
            }
            cells = ["" if value is None else f"{value:.2f}" for value in values]
            rows.append([name, *cells, ", ".join(loss for loss in losses if losses[loss])])
            bars.append((name, own[measure], best, values[-2]))
        _chart(bars, measure.replace("_", " "), folder / (picture := f"{gpu}-{operation}.svg"))
        table = _table(["Case", "weightpress", *peers, "limit", "target", "losses"], rows)
        units = _UNITS[measure] + _UNTUNED * (untuned and "GemLite" in peers)
        parts += [f"### {_TITLES[operation]} on {gpu}", units, f"![]({picture})", table]
    return parts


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
    parts = []
    for path in sorted(folder.glob("*.jsonl")):
        if not path.name.startswith("smoke-"):
            parts += timings(path.stem, results.read(path), page.parent)
    parts = parts or counts(json.loads((folder / "counts.json").read_bytes()))
    before, _, rest = page.read_text().partition(START)
    return "\n\n".join([before + START, *parts, END + rest.partition(END)[2]])


if __name__ == "__main__":
    PAGE.write_text(render(PAGE, results.path_of("counts.json").parent))
