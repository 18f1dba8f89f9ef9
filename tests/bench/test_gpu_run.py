"""The order, the deadline and the log of `bench/gpu_run.sh`."""

import os
import signal
import subprocess
import sys
import zipfile

import pytest
import torch

import weightpress as wp
from bench import plan, results, run
from bench.steps import Setup, Step
from tests.support import ROOT

CPU = torch.device("cpu")


def test_the_most_valuable_steps_come_first():
    steps = {s.key: s for stage in plan.everything(Setup(CPU, False)) for s in stage.steps}
    parts = list(dict.fromkeys(step.part for step in steps.values()))
    headline = [f"{kind}:{name}" for kind in ("time-matmul", "time") for name in plan.HEADLINE]
    assert parts[:13] == ["check", *headline, "stress", "tokens"]
    tuning = [step.part.startswith("tune") for step in steps.values()]
    assert tuning == sorted(tuning)
    assert {f"{kind}:{name}" for kind in ("time", "tune") for name in wp.list_formats()} < {*parts}


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Runs a step for each function of rows, as one call would, and gives its status and log."""
    monkeypatch.setenv("RESULTS", str(tmp_path))
    handler = signal.getsignal(signal.SIGTERM)

    def start(*flags, alone=None, **measures):
        steps = [Step(name, {}, measure, (), alone) for name, measure in measures.items()]
        monkeypatch.setattr(plan, "everything", lambda _: [plan.Stage("all", steps)])
        monkeypatch.setattr(sys, "argv", ["", "--smoke", f"--marker={tmp_path}/marker", *flags])
        return run.main(), results.read(next(tmp_path.glob("*.jsonl")))

    yield start
    signal.signal(signal.SIGTERM, handler)


def rows(*values):
    return lambda: ({"value": value} for value in values)


def values(lines):
    return [line["value"] for line in lines if "value" in line]


def test_a_run_that_is_cut_off_loses_nothing_and_goes_on(call, capfd, tmp_path):
    def cut_off():
        yield {"value": 2}
        yield {"error": "only this once"}
        signal.raise_signal(signal.SIGTERM)

    status, lines = call(a=rows(1), b=cut_off, c=rows(3))
    assert (status, values(lines)) == (1, [1, 2])
    assert "the next call goes on at b" in capfd.readouterr().out
    with next(tmp_path.glob("*.jsonl")).open("a") as file:
        file.write('{"torn')
    status, lines = call(a=rows(4), b=rows(5), c=rows(6))
    assert (status, values(lines)) == (0, [1, 2, 5, 6])
    assert values(call("--again", b=rows(7))[1]) == [1, 6, 7]


def test_changed_code_is_measured_anew(call, monkeypatch):
    call(a=rows(1), b=rows(2))
    monkeypatch.setattr(results, "_digest", lambda _: "changed")
    assert values(call(a=rows(3))[1]) == [2, 3]


def test_the_next_call_starts_from_the_repositorys_results(call, tmp_path, monkeypatch):
    call(a=rows(1))
    monkeypatch.setattr(results, "_KEPT", tmp_path)
    monkeypatch.setenv("RESULTS", str(fresh := tmp_path / "fresh"))
    call(a=rows(2), b=rows(3))
    assert values(results.read(next(fresh.iterdir()))) == [1, 3]


def test_after_an_exception_a_step_is_tried_without_peers(call):
    status, lines = call(a=lambda: 1 / 0, b=rows(2), alone=rows(1))
    assert (status, values(lines)) == (1, [1, 2])


def test_after_a_crash_a_step_is_tried_without_peers_and_then_passed(call):
    def crash():
        raise SystemExit

    for alone in (rows(1), crash):
        with pytest.raises(SystemExit):
            call("--again", a=crash, b=rows(2), alone=alone)
        if alone is crash:
            with pytest.raises(SystemExit):
                call("--again", a=crash, b=rows(2), alone=alone)
        status, lines = call("--again", a=crash, b=rows(2), alone=alone)
        assert (status, values(lines)) == (1, [2] if alone is crash else [1, 2])


@pytest.mark.parametrize(
    ("found", "status"),
    [
        ([{"contender": "absent", "error": "no module"}], 0),
        ([{"contender": "present", "error": "too large"}, {"contender": "present"}], 0),
        ([{"contender": "present", "error": "broken"}], 1),
        ([{"contender": "weightpress", "error": "wrong"}, {"contender": "weightpress"}], 1),
    ],
)
def test_a_peer_that_is_installed_must_give_a_row(found, status, call, monkeypatch):
    monkeypatch.setattr(results, "PEERS", {"present": "pytest", "absent": "no-such-package"})
    assert call(a=lambda: found)[0] == status


def wheel(folder):
    """Calls itself torchao, and runs a program of its own, as Humming does, before it fails."""
    code = "import subprocess\nraise OSError(subprocess.check_output(__path__[0] + '/tool'))\n"
    with zipfile.ZipFile(folder / "torchao-0.1-py3-none-any.whl", "w") as archive:
        (tool := zipfile.ZipInfo("torchao/tool")).external_attr = 0o100755 << 16
        archive.writestr(tool, "#!/bin/sh\necho it ran\n")
        archive.writestr("torchao/__init__.py", code)
        about = {"METADATA": "Metadata-Version: 2.1\nName: torchao\nVersion: 0.1\n", "RECORD": ""}
        for name, text in (about | {"WHEEL": "Wheel-Version: 1.0\n"}).items():
            archive.writestr(f"torchao-0.1.dist-info/{name}", text)
    return folder


def test_the_script_installs_peers_and_a_failing_part_does_not_stop_the_rest(tmp_path):
    settings = {"PYTHON": sys.executable, "RESULTS": tmp_path, "WHEELS": wheel(tmp_path)}
    done = subprocess.run(
        [ROOT / "bench" / "gpu_run.sh", "--smoke", "time:int9", "time:int4", "tune-matmul:fp8:fp8"],
        env={**os.environ, **settings, "COMMIT": "abc"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "failed: time:int9 time:int4")
    assert "torchao gave no row: OSError: b'it ran" in done.stderr
    stamp, *lines = results.read(next(tmp_path.glob("smoke-*.jsonl")))
    assert (stamp["commit"], stamp["versions"]["torchao"]) == ("abc", "0.1")
    assert [r["part"] for r in lines if "finished" in r] == ["time:int4", "tune-matmul:fp8:fp8"]
    timed = {row["contender"]: row["eager_us"] for row in lines if "eager_us" in row}
    assert {"copy", "weightpress"} <= timed.keys()
    assert bool(timed["weightpress"]) == torch.cuda.is_available()
