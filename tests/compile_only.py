"""Compiles what a case launches for named targets, with no GPU, and prints a JSON report.

It runs as a process of its own, because Triton's interpreter and compiler cannot share one.
"""

import json
import re
import sys

from tests import compile_cases
from weightpress.autotune.targets import TARGETS
from weightpress.kernels import offline


def machine_code(kernel):
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([^;]*);"
    lines = re.findall(pattern, offline.dump(kernel, "-sass"))
    return {int(address, 16): text.strip() for address, text in lines if "NOP" not in text}


def main_loop(code):
    """The machine instructions of the tightest loop with the most work for the tensor cores."""
    jumps = [
        (int(m[1], 16), end)
        for end, text in code.items()
        if (m := re.match(r"BRA.* 0x(\w+)", text))
    ]
    loops = [[text for at, text in code.items() if start <= at <= end] for start, end in jumps]

    def merit(loop):
        return sum("MMA." in text for text in loop), -len(loop)

    return max((loop for loop in loops if merit(loop)[0]), key=merit, default=[])


def describe(kernel, target):
    assert kernel.metadata.shared <= TARGETS[target].shared, kernel.metadata
    if target != "sm_90":
        return {"name": kernel.name, "spill_bytes": None}
    code = machine_code(kernel)
    facts = {"name": kernel.name, "warps": kernel.metadata.num_warps, "code": list(code.values())}
    return facts | offline.resources(kernel)._asdict() | {"loop": main_loop(code)}


def compile_case(case, arguments, target, whole_space):
    with offline.compiling(TARGETS[target]) as kernels:
        for job in getattr(compile_cases, case)(*arguments):
            for config in job.candidates() if whole_space else [job.rule]:
                job.run(config)
    return [describe(kernel, target) for kernel in kernels]


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = {"kernels": compile_case(**json.loads(line))}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)
