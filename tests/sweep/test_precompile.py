"""Compiling on every core fills the cache that a later launch reads."""

from functools import partial

import pytest

from tests.support import run_python
from weightpress import selftest
from weightpress.autotune.targets import TARGETS
from weightpress.sweep.precompile import precompile

LAUNCH = """
import triton
from weightpress import selftest
from weightpress.autotune.targets import TARGETS
from weightpress.kernels.common import offline

triton.knobs.compilation.listener = lambda *, cache_hit, **_: print(cache_hit)
with offline.compiling(TARGETS["sm_80"]):
    next(check for check in selftest.checks() if check.run.func is selftest._codecs).rehearse()
"""


def test_a_failing_rehearsal_is_skipped_and_the_rest_is_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    check = next(check for check in selftest.checks() if check.run.func is selftest._codecs)
    rehearsals = [partial(int, "no number"), partial(cached_in, tmp_path, check.rehearse)]
    kernels, cpu_seconds, (error,) = precompile(rehearsals, TARGETS["sm_80"])
    assert len(kernels) == len(list(tmp_path.rglob("*.cubin"))) > 0
    assert cpu_seconds > 0
    assert "no number" in error
    assert run_python("-c", LAUNCH).stdout.split() == ["True"] * len(kernels)


def cached_in(folder, call):
    """The workers' environment is that of the first test which started one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(folder))
        call()
