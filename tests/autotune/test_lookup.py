"""Look-up, search and the cache, with a stand-in for the GPU's name and clock."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

import weightpress as wp
from tests.support import assert_same
from weightpress.autotune import gpu, lookup, store
from weightpress.autotune.search import search
from weightpress.autotune.space import Job, Problem, combinations
from weightpress.formats.int_packed import Int4
from weightpress.ops import decode_job, encode_job

GPU = "Test GPU 80GB"
JOB = Job(
    problem=Problem("toy.encode", torch.bfloat16, 100, 4096),
    device=torch.device("cpu"),
    default_config={"BLOCK": 2},
    space=lambda: combinations(BLOCK=(1, 2, 4, 8)),
    run=lambda config: config["BLOCK"],
    sources=[SimpleNamespace(cache_key="source")],
)


def right(config):
    return True


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The results of the runs that were timed. Each seems faster than the one before."""
    runs = []
    monkeypatch.setenv("WEIGHTPRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WEIGHTPRESS_AUTOTUNE", "1")
    monkeypatch.setattr(store, "TABLES", tmp_path)
    monkeypatch.setattr(lookup, "_chosen", {})
    monkeypatch.setattr(gpu, "name", lambda device: GPU)
    monkeypatch.setattr(gpu, "capturing", lambda: False)
    monkeypatch.setattr(gpu, "time_us", lambda call: runs.append(call()) or 100 / len(runs))
    return runs


def in_a_new_process(job, monkeypatch):
    monkeypatch.setattr(lookup, "_chosen", {})
    monkeypatch.delenv("WEIGHTPRESS_AUTOTUNE", raising=False)
    return lookup.choose(job, right)


def test_a_launch_never_benchmarks_unasked_or_during_capture(timed, monkeypatch):
    monkeypatch.setattr(gpu, "capturing", lambda: True)
    assert lookup.choose(JOB, right) == JOB.default_config
    monkeypatch.setattr(gpu, "capturing", lambda: False)
    assert in_a_new_process(JOB, monkeypatch) == JOB.default_config
    assert timed == []


def test_kernels_that_share_a_problem_share_no_choice(timed, monkeypatch):
    assert lookup.choose(JOB, right) == {"BLOCK": 8}
    monkeypatch.delenv("WEIGHTPRESS_AUTOTUNE")
    other = dataclasses.replace(JOB, sources=[SimpleNamespace(cache_key="other")])
    assert lookup.choose(other, right) == JOB.default_config


def test_without_a_real_gpu_nothing_is_timed_or_stored(monkeypatch, tmp_path):
    monkeypatch.setenv("WEIGHTPRESS_CACHE", str(tmp_path))
    monkeypatch.setenv("WEIGHTPRESS_AUTOTUNE", "1")
    assert lookup.choose(JOB, right) == JOB.default_config
    assert list(tmp_path.iterdir()) == []


def test_the_fastest_right_candidate_wins_and_is_kept(timed, monkeypatch):
    def check(config):
        if config["BLOCK"] == 1:
            raise RuntimeError("out of shared memory")
        return config["BLOCK"] != 8

    assert lookup.choose(JOB, check) == lookup.choose(JOB, check) == {"BLOCK": 4}
    assert in_a_new_process(JOB, monkeypatch) == {"BLOCK": 4}
    assert timed == [2, 4]


def test_no_right_candidate_is_an_error(timed):
    with pytest.raises(wp.WeightpressError, match="differs from the reference"):
        lookup.choose(JOB, lambda config: False)


def test_the_cache_is_exact_in_shape_source_and_triton(timed, monkeypatch):
    lookup.choose(JOB, right)
    for change in ({"sources": ["edited"]}, {"problem": JOB.problem._replace(N=101)}):
        assert (
            in_a_new_process(dataclasses.replace(JOB, **change), monkeypatch) == JOB.default_config
        )
    assert in_a_new_process(JOB, monkeypatch) == {"BLOCK": 8}
    monkeypatch.setattr("triton.__version__", "0")
    assert in_a_new_process(JOB, monkeypatch) == JOB.default_config


def test_the_cache_comes_before_the_table_which_serves_a_bucket(timed, monkeypatch, tmp_path):
    lookup.choose(JOB, right)
    table = {"toy.encode bfloat16 M0 N128 K4096": {"BLOCK": 1}}
    monkeypatch.setattr(store, "TABLES", tmp_path / "cache")
    (store.TABLES / "test-gpu-80gb.json").write_text(json.dumps(table))
    for N, block in [(100, 8), (65, 1), (129, 2)]:
        job = dataclasses.replace(JOB, problem=JOB.problem._replace(N=N))
        assert in_a_new_process(job, monkeypatch) == {"BLOCK": block}


@pytest.mark.parametrize("text", ["", "[]", '{"config": {"BLOCK": 3}}', '{"config": 4}'])
def test_a_damaged_or_stale_entry_is_ignored(text, timed, monkeypatch):
    lookup.choose(JOB, right)
    (entry,) = store.cache_folder().rglob("*.json")
    entry.write_text(text)
    assert in_a_new_process(JOB, monkeypatch) == JOB.default_config


STALE = [{"OLD": 1}, {"BLOCK": 1, "OLD": 1}, {"BLOCK": 3}, {"BLOCK": "1"}, {}, [1], 1, None]


@pytest.mark.parametrize("config", STALE, ids=str)
def test_a_stale_entry_gives_way_to_the_next_source(config, timed, monkeypatch):
    key = store.table_key(JOB.problem)
    (store.TABLES / store.table_name(GPU)).write_text(json.dumps({key: {"BLOCK": 4}}))
    store.add_table(GPU, {key: config})
    store.record(GPU, store.cache_key(JOB), {"OLD": 1}, 1.0)
    assert in_a_new_process(JOB, monkeypatch) == {"BLOCK": 4}
    (store.TABLES / store.table_name(GPU)).write_text(json.dumps({key: config}))
    store._table.cache_clear()
    assert in_a_new_process(JOB, monkeypatch) == JOB.default_config


def test_a_cache_that_cannot_be_written_only_warns(timed):
    store.cache_folder().write_text("a file, not a folder")
    with pytest.warns(UserWarning, match="cannot save"):
        assert lookup.choose(JOB, right) == {"BLOCK": 8}


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("WEIGHTPRESS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.cache_folder() == tmp_path / "weightpress"


def test_real_kernels_are_searched_through_the_public_calls(timed, device):
    weight = torch.linspace(-1, 2, 1024, device=device).view(4, 256)
    expected = wp.decode(wp.encode(weight, "int4", backend="torch"), backend="torch")
    assert_same(wp.decode(wp.encode(weight, "int4", backend="triton"), backend="triton"), expected)
    assert len(list(store.cache_folder().rglob("*.json"))) == 2


def test_a_kernel_that_writes_nothing_cannot_pass(timed, device, monkeypatch):
    weight = torch.linspace(-1, 2, 1024, device=device).view(4, 256)
    tensors = Int4().encode(weight)
    jobs = encode_job(Int4(), weight), decode_job(Int4(), tensors, weight.clone())
    assert all(check(job.default_config) for job, check in jobs)
    for module in ("scaled.one_pass", "vectors"):
        monkeypatch.setattr(f"weightpress.kernels.codecs.{module}.launch", lambda *_, **__: None)
    for job, check in jobs:
        with pytest.raises(wp.WeightpressError, match="differs from the reference"):
            search(job, check)
