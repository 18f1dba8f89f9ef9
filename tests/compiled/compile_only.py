"""Compiles what a case launches for named targets, with no GPU, and prints a JSON report.

It runs as a process of its own, because Triton's interpreter and compiler cannot share one.
"""

import json
import sys

import triton

from tests.compiled import cases, sass
from weightpress.autotune.targets import TARGETS
from weightpress.kernels.common import offline


def describe(kernel, target):
    assert kernel.metadata.shared <= TARGETS[target].shared, kernel.metadata
    if target != "sm_90":
        return {"name": kernel.name, "spill_bytes": None, "hazards": []}
    code = sass.parse(offline.dump(kernel, "-sass"))
    return {
        "name": kernel.name,
        "warps": kernel.metadata.num_warps,
        "code": sass.texts(code),
        "loop": sass.main_loop(code),
        "hazards": sass.hazards(code),
        **offline.resources(kernel)._asdict(),
    }


def compile_case(case, arguments, target, whole_space):
    with offline.compiling(TARGETS[target]) as kernels:
        for job in getattr(cases, case)(*arguments):
            for config in job.candidates() if whole_space else [job.default_config]:
                job.run(config)
    return [describe(kernel, target) for kernel in kernels]


if __name__ == "__main__":
    # vLLM and profilers install such a hook, for which Triton writes every constexpr as JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    for line in sys.stdin:
        try:
            answer = {"kernels": compile_case(**json.loads(line))}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)
