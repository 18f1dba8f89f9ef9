"""The commands `tune` and `table`, in their real processes, on a stand-in for the GPU."""

import csv
import json
import os
from pathlib import Path

import pytest
import torch

from tests.sweep.toy import (
    CRASHES,
    CROWDED,
    GPU,
    HANGS,
    SPILLS,
    TOO_LARGE,
    WRONG,
    Bench,
    Toy,
    ToyCompiler,
    ToyTimer,
)
from weightpress.autotune import gpu, lookup, store
from weightpress.specs import Spec
from weightpress.sweep import cases, processes, tune

SHAPE = ("tune", "--shape", "64x128")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setenv("WEIGHTPRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(processes, "CompileWorker", lambda target: ToyCompiler(None, tmp_path))
    monkeypatch.setattr(
        tune, "timing_workers", lambda _: [ToyTimer(i, tmp_path) for i in range(bench.gpus)]
    )
    return bench


def launched(bench, monkeypatch):
    """What a new process would launch the toy decoder with."""
    monkeypatch.setattr(lookup, "_chosen", {})
    monkeypatch.setattr(gpu, "name", lambda device: GPU)
    case = cases.Case("decode", None, Spec((64, 128), torch.bfloat16))
    return lookup.choose(*Toy(0, bench.folder)._build(case)[:2])["B"]


def test_a_sweep_ends_with_a_table_and_later_processes_start_tuned(
    bench, cli, monkeypatch, tmp_path
):
    bench.gpus = 2
    bench.set(delay=0.01)
    assert launched(bench, monkeypatch) == 5
    first = cli(*SHAPE, "--plot", tmp_path / "plot.svg", "--csv", tmp_path / "all.csv")
    row = next(line for line in first.out.splitlines() if "M=16" in line)
    assert row.split()[4:] == ["B=1", "5", "of", "5", "0", "6.0", "2.0", "3.00", "6.2"]
    assert "int4 matmul 64x128: dense becomes faster at M = 128." in first.out
    assert {device for device, _, _ in bench.timed()} == {0, 1}
    assert "speed-up over dense" in (tmp_path / "plot.svg").read_text()
    assert len(list(csv.DictReader((tmp_path / "all.csv").read_text().splitlines()))) == 25
    assert (cli(*SHAPE).out, launched(bench, monkeypatch), bench.timed()) == (first.out, 1, [])


def test_only_what_changed_is_timed_again(bench, cli):
    cli(*SHAPE, "--batch", 1)
    timed = [B for _, operation, B in bench.timed() if operation == "encode"]
    assert timed == [5, 1, 2, 3, 4] + [1, 2, 3, 5] * 5  # each once, then the finalists' rounds
    bench.set(space=(1, 2, 3, 4, 9))
    cli(*SHAPE, "--batch", 1)
    assert [B for _, _, B in bench.timed()] == [9] * 3
    bench.set(edited="decode")
    cli(*SHAPE, "--batch", 1)
    assert {operation for _, operation, _ in bench.timed()} == {"decode"}


def test_faulty_candidates_are_recorded_and_do_not_end_the_sweep(bench, cli, monkeypatch):
    monkeypatch.setitem(processes.TIMEOUTS, "time", 2)
    bench.set(space=(SPILLS, TOO_LARGE, WRONG, CRASHES, HANGS, 1, CROWDED))
    for launches in ({5, CRASHES, HANGS, 1, CROWDED}, {CROWDED}):
        done = cli(*SHAPE, "--only", "decode", "--json")
        rows = json.loads(done.out)["candidates"]
        assert [row["time_us"] for row in rows] == [6, None, None, None, None, None, 2, None]
        words = ("spills", "shared memory", "differs", "crashed", "hung")
        assert all(word in row["error"] for word, row in zip(words, rows[1:], strict=False))
        assert (done.code, {B for _, _, B in bench.timed()}) == (0, launches)


def test_a_sweep_cut_short_by_its_budget_goes_on(bench, cli, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(tune, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    store.add_table(GPU, {"toy.decode bfloat16 M0 N64 K128": {"B": 2}})
    assert "budget ran out" in cli(*SHAPE, "--only", "decode", "--budget", 2).err
    assert launched(bench, monkeypatch) == 2
    early = {B for _, _, B in bench.timed()}
    assert "budget" not in cli(*SHAPE, "--only", "decode").err
    assert (early, [B for _, _, B in bench.timed()[:-20]]) == ({5}, [2, 1, 3, 4])


def test_a_corrupt_or_unwritable_cache_is_harmless(bench, cli, monkeypatch):
    expected = cli(*SHAPE, "--only", "decode").out
    for number, path in enumerate(store.cache_folder().rglob("*.json")):
        path.write_text('{"times": 3, "config": {"B": 1}}' * (number % 2))
    assert cli(*SHAPE, "--only", "decode").out == expected
    monkeypatch.setenv("WEIGHTPRESS_CACHE", str(bench.folder / "setup" / "cache"))
    done = cli(*SHAPE, "--only", "decode")
    assert (done.out, "cannot save" in done.err) == (expected, True)


def test_tables_are_exported_merged_and_imported(bench, cli, monkeypatch, tmp_path):
    a, b, both = (tmp_path / f"{name}.json" for name in "abc")
    assert "holds no timings" in cli("table", "export", a).err
    for operation, path in (("decode", a), ("encode", b)):
        monkeypatch.setenv("WEIGHTPRESS_CACHE", str(tmp_path / operation))
        cli(*SHAPE, "--only", operation)
        assert cli("table", "export", path).code == 0
    assert cli("table", "merge", both, a, b).code == 0
    assert len(json.loads(both.read_text())) == 3
    assert launched(bench, monkeypatch) == 5
    assert "2 rows for test-gpu" in cli("table", "import", both).err
    assert launched(bench, monkeypatch) == 1
    b.write_text('{"gpu": "another"}')
    assert "is for another" in cli("table", "merge", both, a, b).err


def test_a_stale_row_is_named_and_replaces_no_usable_one(bench, cli, monkeypatch, tmp_path):
    def table(name, **rows):
        rows = {f"toy.{kernel} bfloat16 M0 N64 K128": config for kernel, config in rows.items()}
        (tmp_path / name).write_text(json.dumps({"gpu": GPU, **rows}))
        return tmp_path / name

    new, old = table("new", decode={"B": 2}), table("old", decode={"OLD": 1}, gone={"B": 1})
    done = cli("table", "import", new, old)
    assert (done.code, *done.err.splitlines()) == (
        0,
        "warning: skipped 1 of the 3 rows: toy.decode has no config key OLD",
        "warning: skipped 1 of the 3 rows: unknown kernel toy.gone",
        "Added 1 rows for test-gpu.",
    )
    done = cli("table", "import", old)
    assert (done.code, done.err.splitlines()[-1]) == (0, "Added 0 rows for test-gpu.")
    assert launched(bench, monkeypatch) == 2


def test_with_no_gpu_it_compiles_for_a_target(cli, tmp_path):
    flags = ("--format", "fp8", "--only", "decode", "--plot", tmp_path / "plot.png")
    done = cli(*SHAPE, *flags, "--target", "sm_90", "--json")
    rows = json.loads(done.out)["candidates"]
    assert (done.code, len(rows) > 1) == (0, True)
    keys = ["kernel", "config", "registers", "spill_bytes", "shared_bytes", "time_us", "error"]
    keys += ["occupancy"]
    for row in rows:
        assert list(row) == keys
        assert (row["registers"] > 8, row["time_us"], row["error"]) == (True, None, None)
    assert not list(Path(os.environ["WEIGHTPRESS_CACHE"]).rglob("*.json"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either a MODEL or --shape"),
        ("--shape 4096", "like 4096x14336"),
        ("--shape 8x8 --batch 0", "like 1,16,128"),
        ("--shape 8x8 --budget 0", "positive number"),
        ("--shape 8x8 --target h100", "sm_90"),
        ("--shape 8x6 --format sparse24 --target sm_90", "K % 4"),
        ("--shape 8x8 --device cpu", "--target sm_90"),
        ("--shape 8x8 --csv nowhere/a.csv", "cannot write"),
    ],
)
def test_bad_flags(flags, message, cli):
    done = cli("tune", *flags.split())
    assert (done.code, message in done.err) == (1, True), done.err
