"""No change may quietly cost a tuned kernel registers, load width or work.

For each launch, budgets.json has the registers, the widest load in bits, and the instructions (of a
matmul, those of its loop). The rule fixes a thread's share of the weights, so they stand for
instructions per weight. They belong to one Triton version, and
`python -m tests.compiled.test_budgets` records those of the installed one anew. With any other,
only spills and hazards are checked.
"""

import json
import re
from pathlib import Path

import pytest
import triton

from bench.matmul import CASES
from bench.targets import target_share
from tests.compiled.compiler import compiler
from tests.support import DEFAULTS

VERSION = triton.__version__.rpartition(".")[0]
PATH = Path(__file__).with_name("budgets.json")
NAMES = [
    *(f"{op} {f.name}" for f in DEFAULTS for op in ("encode", "decode") if target_share(f, op)),
    *(f"matmul {case}" for case in CASES),
]
# These share all but constants with others.
ALIKE = re.compile(r"int[25-7]|paddle-(int8|w4)|matmul (gptq|csr)|code (q[45]_1|q[235]_k|iq4_nl)")


def measure(ask, name):
    operation, format, activations, *_ = (*re.split("[ :]", name), None)
    figures = []
    for kernel in ask("sm_90", "tuned", operation, format, activations):
        code = kernel["loop"] or kernel["code"]
        loads = [text.split()[0] for text in code if text.startswith("LDG")]
        widths = [int(m[1]) if (m := re.search(r"\.[US]?(\d+)\b", text)) else 32 for text in loads]
        figures.append([kernel["registers"], max(widths, default=0), len(code)])
    return figures


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.full] * bool(ALIKE.search(n))) for n in NAMES]
)
def test_a_kernel_keeps_to_its_budget(name, compile_for):
    figures, budgets = measure(compile_for, name), json.loads(PATH.read_text())
    if VERSION not in budgets:
        pytest.skip(f"it has no spill or hazard, and Triton {VERSION} has no budgets")
    for now, then in zip(figures, budgets[VERSION][name], strict=True):
        assert now[0] <= then[0] + 8, "registers"
        assert now[1] >= then[1], "load width"
        assert now[2] <= 1.08 * then[2] + 8, "instructions"


if __name__ == "__main__":
    with compiler() as ask:
        found = {name: measure(ask, name) for name in NAMES}
    budgets = json.loads(PATH.read_text()) if PATH.exists() else {}
    budgets[VERSION] = found
    text = json.dumps(budgets, indent=1, sort_keys=True)
    PATH.write_text(re.sub(r"\n {3,}|\n  (?=\])", "", text) + "\n")
