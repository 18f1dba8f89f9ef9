"""Sweeps every architecture, and rewrites the table in docs/models.md.

python -m tests.engines.sweep RESULTS.jsonl [MODEL_TYPE ...]

Each result is appended to the file as it comes, and a second run resumes. Model types that are
named are run again.
"""

import gc
import json
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

from tests.engines.sweep.check import COLUMNS, check_architecture
from tests.engines.sweep.small_models import NotBuiltError, architectures, auto, transformers

DOC = Path(__file__).parents[3] / "docs" / "models.md"
HEADING = "## Results\n"


def run(log, again):
    lines = log.read_text().splitlines() if log.exists() else []
    results = dict(map(json.loads, lines))
    generates = {
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    pending = sorted(architectures().keys() - results.keys(), key=lambda k: (k not in generates, k))
    for kind in again or pending:
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[kind] = check_architecture(kind, Path(folder))
            except NotBuiltError as error:
                results[kind] = str(error)
        with log.open("a") as file:
            print(json.dumps([kind, results[kind]]), file=file)
        gc.collect()
        gc.freeze()  # or each later collection would walk all the classes imported so far
    return results


def table(results):
    rows, unbuilt = defaultdict(list), []
    for kind, cells in sorted(results.items()):
        (unbuilt if isinstance(cells, str) else rows[tuple(cells)]).append(f"`{kind}`")
    lines = [
        f"With transformers {transformers.__version__}, {len(results) - len(unbuilt)} of "
        f"{len(architectures())} model types were built and checked.\n",
        f"| {' | '.join(COLUMNS)} | Count | `model_type` |",
        "| --- " * (len(COLUMNS) + 2) + "|",
    ]
    for cells, kinds in sorted(rows.items(), key=lambda row: -len(row[1])):
        lines.append(f"| {' | '.join(cells)} | {len(kinds)} | {', '.join(kinds)} |")
    lines.append(
        "\nThese are untested, because the sweep could not make a small dense model that runs and "
        f"loads again: {', '.join(unbuilt)}."
    )
    return "\n".join(lines)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    found = run(Path(sys.argv[1]), sys.argv[2:])
    DOC.write_text(f"{DOC.read_text().partition(HEADING)[0]}{HEADING}\n{table(found)}\n")
    sys.exit("FAULT" in json.dumps(found))
