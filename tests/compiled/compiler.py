"""Asks a process of `compile_only` to build kernels."""

import contextlib
import json
import os
import subprocess
import sys

from tests.support import ROOT


@contextlib.contextmanager
def compiler():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    with subprocess.Popen(
        [sys.executable, "-m", "tests.compiled.compile_only"],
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
            assert [k["hazards"] for k in answer["kernels"] if k["hazards"]] == []
            assert whole_space or [k for k in answer["kernels"] if k["spill_bytes"]] == []
            return answer["kernels"]

        yield ask
