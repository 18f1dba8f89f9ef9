"""The catalog knows every row that this version can write, and names what is wrong with others."""

from contextlib import closing

import pytest
import torch

from tests.support import DEFAULTS, VARIANTS
from weightpress import check, ops
from weightpress.autotune import store
from weightpress.autotune.targets import TARGETS
from weightpress.formats.registry import make_format
from weightpress.specs import Spec
from weightpress.sweep.cases import Case, build, shape_cases
from weightpress.sweep.processes import CompilePool


@pytest.fixture(scope="module")
def catalog():
    with closing(CompilePool(TARGETS["sm_90"])) as pool:
        return pool.call("catalog")


def problems(catalog, jobs):
    assert jobs
    rows = [(store.table_key(job.problem), config) for job in jobs for config in job.candidates()]
    return {catalog.problem_with(*row) for row in rows}


def test_it_knows_other_shapes_dtypes_and_options_than_its_samples(catalog):
    unusual = [("bitmask+fp8", {"strategy": "block"}), ("int4", {"group_size": 96})]
    formats = [*DEFAULTS, *(make_format(*format) for format in unusual)]
    wanted = [Case("encode", f, f.fit(Spec((3, 301), torch.float16))) for f in VARIANTS]
    for format in formats:
        weight = format.fit(Spec((32, 384), torch.float16))
        wanted += shape_cases(format, weight, (3, 100, 4096), None)
        wanted += [Case("matmul", format, weight, M, experts=5) for M in (3, 600)]
    wanted += shape_cases(make_format("int4", {}), Spec((32, 256), torch.float32), (3, 512), "int8")
    assert problems(catalog, [build(case, None).job for case in wanted]) == {None}


def test_it_knows_the_kernels_that_tune_does_not_sweep(catalog, device, monkeypatch):
    jobs = []
    monkeypatch.setattr(ops, "choose", lambda job, _: jobs.append(job) or job.default_config)
    comparisons = check._check_others(device) + check._check_solver(device)
    assert not any(comparison.problem for comparison in comparisons)
    assert problems(catalog, jobs) == {None}


def test_it_names_what_it_does_not_know(catalog):
    job = build(Case("decode", make_format("int4", {}), Spec((8, 128), torch.bfloat16)), None).job
    row, config, kernel = store.table_key(job.problem), job.default_config, job.problem.kernel
    renamed = {("warps" if key == "num_warps" else key): value for key, value in config.items()}
    short = {key: value for key, value in config.items() if key != "num_warps"}
    assert catalog.problem_with(row, renamed) == f"{kernel} has no config key warps"
    assert catalog.problem_with(row, short) == f"{kernel} also needs the config key num_warps"
    for other in ("int9.decode", "int4.unpack.g128", "linear.gone.int4", "int4"):
        assert catalog.problem_with(row.replace(kernel, other), config) == f"unknown kernel {other}"
    assert catalog.problem_with(kernel, config) == f"unknown kernel {kernel}"
