"""Every kernel compiles for every supported GPU, and spills nothing on sm_90."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import DEFAULTS, ROOT, VARIANTS, sample

TARGETS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
WEIGHTS = [
    ((4, 4096), "bfloat16"),
    ((4, 14336), "float16"),
    ((4, 28672), "bfloat16"),
    ((4, 28672), "float32"),
    ((4, 576), "bfloat16"),
    ((4, 1019), "float32"),
    ((4, 1019), "bfloat16"),
    ((4, 11009), "bfloat16"),
    ((2, 70000), "float16"),
]


@pytest.fixture(scope="module")
def compile_for():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    with subprocess.Popen(
        [sys.executable, "-m", "tests.compile_only"],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(target, case, *arguments, whole_space=False):
            question = {"target": target, "case": case, "arguments": arguments}
            print(json.dumps(question | {"whole_space": whole_space}), file=process.stdin)
            process.stdin.flush()
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            assert answer["kernels"]
            assert whole_space or [k for k in answer["kernels"] if k["spill_bytes"]] == []
            return answer["kernels"]

        yield ask


@pytest.mark.parametrize(("format", "target"), sample(VARIANTS, TARGETS, 5))
def test_codecs_compile(format, target, compile_for, full):
    for dtype in ("bfloat16", "float16", "float32") if full else ("bfloat16",):
        compile_for(target, "codec", format.name, format.plain_options, (4, 4096), dtype)


@pytest.mark.parametrize(("format", "weight"), sample(VARIANTS, WEIGHTS, 8))
def test_codecs_never_spill(format, weight, compile_for):
    compile_for("sm_90", "codec", format.name, format.plain_options, *weight)


@pytest.mark.full
@pytest.mark.parametrize(("format", "target"), sample(DEFAULTS, TARGETS, 1))
def test_whole_search_space_compiles(format, target, compile_for):
    arguments = (format.name, format.plain_options, (4, 4096), "bfloat16")
    compile_for(target, "codec", *arguments, whole_space=True)


OTHERS = [
    ("mask", "bfloat16", (4, 4096), (1, 4), 2, True),
    ("mask", "float16", (4, 4096), (1, 1), 1, True),
    ("mask", "float32", (9, 1019), (4, 4), 16, False),
    ("mask", "float64", (9, 1019), (3, 5), 7, True),
    ("mask", "float32", (128, 128), (64, 64), 100, False),
    ("embedding", "bfloat16", "sum"),
    ("embedding", "float64", "mean"),
    ("embedding", "float16", "max"),
    ("rearrange", "paddle-w4a8"),
    ("rearrange", "paddle-w4afp8"),
]


@pytest.mark.parametrize(("case", "target"), sample(OTHERS, TARGETS, 6))
def test_other_kernels_compile(case, target, compile_for):
    compile_for(target, *case)
