"""Compiling on every core fills the cache that a later launch reads."""

from functools import partial

import pytest

from tests.support import run_python
from weightpress.autotune.targets import TARGETS
from weightpress.check import all_checks
from weightpress.sweep.precompile import precompile

LAUNCH = """
import triton
from weightpress.check import all_checks
from weightpress.autotune.targets import TARGETS
from weightpress.kernels.common import offline

triton.knobs.compilation.listener = lambda *, cache_hit, **_: print(cache_hit)
with offline.compiling(TARGETS["sm_80"]):
    next(check for check in all_checks() if check.subject.endswith("[130, 256]")).dry_run()
"""


def test_a_failing_dry_run_is_skipped_and_the_rest_is_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    check = next(check for check in all_checks() if check.subject.endswith("[130, 256]"))
    dry_runs = [partial(int, "no number"), partial(cached_in, tmp_path, check.dry_run)]
    kernels, cpu_seconds, (error,) = precompile(dry_runs, TARGETS["sm_80"])
    assert len(kernels) == len(list(tmp_path.rglob("*.cubin"))) > 0
    assert cpu_seconds > 0
    assert "no number" in error
    assert run_python("-c", LAUNCH).stdout.split() == ["True"] * len(kernels)


def cached_in(folder, call):
    """The workers' environment is that of the first test which started one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(folder))
        call()
