"""The pruning kernels compile for every supported GPU, and spill nothing on sm_90."""

import json

import pytest

from tests.support import run_python
from tests.test_compile import TARGETS

KERNELS = {
    "score_blocks",
    "count_digits",
    "pick_digit",
    "count_ties",
    "spare_blocks",
    "thin_blocks",
}


@pytest.mark.parametrize(
    "target",
    [pytest.param(t, marks=[] if t in ("sm_90", "gfx942") else pytest.mark.full) for t in TARGETS],
)
def test_compiles(target, full):
    result = run_python("-m", "tests.prune.compile_only", target, full)
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    assert {name for name, _ in kernels} >= KERNELS
    assert [name for name, spills in kernels if spills] == []
