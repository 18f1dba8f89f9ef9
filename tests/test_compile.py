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

        def ask(format, target, shape, dtype, whole_space=False):
            case = {"name": format.name, "options": format.plain_options, "target": target}
            case |= {"shape": shape, "dtype": dtype, "whole_space": whole_space}
            print(json.dumps(case), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            assert len(answer["kernels"]) >= 2
            return answer["kernels"]

        yield ask


@pytest.mark.parametrize(("format", "target"), sample(VARIANTS, TARGETS, 3))
def test_compiles(format, target, compile_for, full):
    for dtype in ("bfloat16", "float16", "float32") if full else ("bfloat16",):
        compile_for(format, target, (4, 4096), dtype)


@pytest.mark.parametrize(("format", "weight"), sample(VARIANTS, WEIGHTS, 5))
def test_no_spills_on_sm_90(format, weight, compile_for):
    assert [k for k in compile_for(format, "sm_90", *weight) if k["spill_bytes"] != 0] == []


@pytest.mark.full
@pytest.mark.parametrize(("format", "target"), sample(DEFAULTS, TARGETS, 1))
def test_whole_search_space_compiles(format, target, compile_for):
    compile_for(format, target, (4, 4096), "bfloat16", whole_space=True)
