"""The scan that guards every compile test against writes to the operands of a running `wgmma`."""

import pytest
import triton

from tests.compiled import sass
from tests.support import run_python

WGMMA = "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, "


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ([WGMMA, "MOV R7, R1"], 1),
        ([WGMMA, "MOV R8, R4"], 0),
        ([WGMMA, WAIT + "0x0", "MOV R7, R1"], 0),
        ([WGMMA, WAIT + "0x1", "MOV R7, R1"], 1),
        ([WGMMA, "@P0 " + WAIT + "0x0", "MOV R7, R1"], 1),
        (["MOV R5, R1", WGMMA, "@P0 BRA 0x0", WAIT + "0x0"], 1),
        ([WAIT + "0x0", "MOV R5, R1", WGMMA, "@P0 BRA 0x0", WAIT + "0x0"], 0),
    ],
)
def test_the_scan_follows_waits_and_branches(lines, count):
    listing = "\n".join(f"/*{16 * i:04x}*/  {line} ;" for i, line in enumerate([*lines, "EXIT"]))
    assert len(sass.hazards(sass.parse(listing))) == count


WITHOUT_THE_WAIT = """
from weightpress.kernels.common import words
words.protect_operands._unsafe_update_src("def protect_operands():\\n    pass")
from tests.compiled.compile_only import compile_case
(kernel,) = compile_case("matmul", ("fp8", {}, 16, 4096, "bfloat16", None), "sm_90", False)
print(len(kernel["hazards"]))
"""


@pytest.mark.skipif(triton.__version__[:4] not in ("3.6.", "3.7.", "3.8."), reason="a later ptxas")
def test_the_scan_fires_without_the_wait():
    run = run_python("-c", WITHOUT_THE_WAIT)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) > 0
