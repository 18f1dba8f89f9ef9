"""Long jobs, in real processes: memory, interruptions, and several ranks."""

import contextlib
import itertools
import json
import multiprocessing.forkserver
import os
import shutil
import signal
import socket
import sys
import threading
import time
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import weightpress as wp
from tests.calibration.support import token_rows
from tests.checkpoint.children import Child, after_writes, signal_at
from tests.checkpoint.models import DOWN, Q, contents, llama, load, save
from tests.engines.live import small
from tests.engines.sweep.small_models import save_small_model
from tests.support import assert_same, run_python
from weightpress.calibration import block
from weightpress.checkpoint.io import container, safetensors_file
from weightpress.checkpoint.runner import io_workers
from weightpress.checkpoint.runner.process_group import partition
from weightpress.checkpoint.stored_weight import StoredWeight
from weightpress.errors import InputError
from weightpress.specs import Spec

pytestmark = [
    pytest.mark.filterwarnings("ignore:(Stock|vLLM|The finished)"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and Linux's peak memory"),
]
SMALL = ("--max-shard-size", "40kB", "--device", "cpu")


@pytest.fixture(scope="module", autouse=True)
def _stop_fork_server():
    """A process has one fork server. Ours imports Triton as an interpreter, which cannot compile.

    So it must end before a sweep's workers are forked.
    """
    yield
    multiprocessing.forkserver._forkserver._stop()


@pytest.fixture
def start(tmp_path):
    logs, children = itertools.count(), []

    def start(*arguments, **options):
        children.append(Child(tmp_path / f"{next(logs)}.log", *arguments, **options))
        return children[-1]

    yield start
    for child in children:
        child.process.kill()


@pytest.fixture
def whole(src, tmp_path):
    wp.compress(src, tmp_path / "whole", "int4", max_shard_size=40_000)
    return contents(tmp_path / "whole")


@pytest.fixture
def unfinished(start, src, out):
    job = start("compress", src, out, *SMALL, trouble=(after_writes, 30, "die"))
    assert job.wait() == -signal.SIGKILL
    return out


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_memory_follows_the_largest_tensor(file, start, tmp_path, full):
    weight, peaks = torch.randn(2048, 2048, generator=torch.manual_seed(0)).bfloat16(), []
    sizes, limit = ((25, 250), 256e6) if full else ((10, 26), 60e6)  # 8 MB each
    for count in sizes:
        (src := tmp_path / str(count)).mkdir()
        tensors = {f"layers.{i}.fc.weight": weight.clone() for i in range(count)}
        (torch.save if file.endswith(".bin") else save_file)(tensors, src / file)
        del tensors
        packed, peaks = tmp_path / f"{count}-packed", [*peaks, []]
        for command in (
            ("compress", src, packed, "--format", "int8"),
            ("verify", src, packed),
            ("convert", packed, tmp_path / f"{count}-converted"),
            ("decompress", packed, tmp_path / f"{count}-dense"),
        ):
            job = start(*command, "--device", "cpu")
            assert job.wait() == 0, job.text
            peaks[-1].append(int(job.text.split()[-1]))
    assert max(large - small for small, large in zip(*peaks, strict=True)) < limit


def test_a_calibrations_memory_does_not_follow_the_depth(start, samples, tmp_path, full):
    if not full:
        pytest.skip("a shallower model would not stand out from the allocator's noise")
    peaks, sizes = [], {"hidden_size": 512, "intermediate_size": 1024}
    for depth in (4, 40):  # 5 MB each, and twice that in fp32
        src = tmp_path / str(depth)
        small("llama", num_hidden_layers=depth, **sizes).bfloat16().save_pretrained(src)
        job = start("compress", src, tmp_path / f"{depth}-packed", *samples)
        assert job.wait() == 0, job.text
        peaks.append(int(job.text.split()[-1]))
    assert peaks[1] - peaks[0] < 100e6


def test_reading_computing_and_writing_overlap():
    weights = [StoredWeight(str(i), Spec((1,), torch.int8)) for i in range(3)]
    meeting = threading.Barrier(3, timeout=30)

    def work(weight, worker):
        with worker.compute_lock if weight.name == "1" else threading.Lock():
            return meeting.wait()

    results = list(io_workers.stream(weights, work, torch.device("cpu"), "triton"))
    assert [weight for weight, _ in results] == weights
    assert {result for _, result in results} == {0, 1, 2}


def test_the_way_through_buffers_gives_the_same_bytes(src, out, whole, monkeypatch, device):
    monkeypatch.setattr(io_workers, "CHUNK", 1000)
    monkeypatch.setattr(io_workers.IOWorker, "on_cpu", False)
    wp.compress(src, out, "int4", max_shard_size=40_000, device=device)
    assert contents(out) == whole


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=str)
def test_a_job_goes_on_after_a_signal_at_any_point(number, start, src, tmp_path, whole, full, cli):
    before, resumed = contents(src), 0
    for count in itertools.count(number % 3, 1 if full else 7):
        out = tmp_path / f"out{count}"
        if start("compress", src, out, *SMALL, trouble=(signal_at, count, out, number)).wait() == 0:
            break
        visible = {k: v for k, v in contents(out).items() if not str(k).startswith(".")}
        if visible != whole:
            assert not (out / "config.json").exists()
            assert cli("inspect", out).code == 1
        run = cli("compress", src, out, *SMALL)
        resumed += "Resumed" in run.out
        assert run.code == 0, run.err
        assert contents(out) == whole
    assert resumed > 3
    assert contents(src) == before


def interrupt(monkeypatch, count):
    """Stop the job dead at its nth change to a name: as after a kill, nothing is cleaned up."""
    seen = itertools.count()

    def guard(change):
        def guarded(path, *arguments, **options):
            if next(seen) == count:
                for frozen in ("replace", "unlink", "rmdir"):
                    monkeypatch.setattr(os, frozen, lambda *_, **__: None)
                raise KeyboardInterrupt
            return change(path, *arguments, **options)

        return guarded

    for name in ("replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, guard(getattr(os, name)))


@pytest.mark.quick
@pytest.mark.parametrize("place", ["elsewhere", "src/out", "src/templates/out"])
def test_a_job_goes_on_from_every_step_of_its_end(place, tmp_path, monkeypatch):
    src = save(tmp_path / "src", {"fc.weight": llama()[0][Q], "b.weight": llama()[0][DOWN]}, {})
    (src / "templates").mkdir()
    (src / "templates" / "tool.jinja").write_text("x")
    job = partial(wp.compress, src, format="int4", max_shard_size=10_000)
    job(tmp_path / "whole")
    whole, out = contents(tmp_path / "whole"), tmp_path / place
    for count in itertools.count():
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            interrupt(patch, count)
            job(out)
            break
        if (out / "config.json").exists():
            with pytest.raises(wp.WeightpressError, match=r"not empty|unfinished job"):
                job(out, format="int8")
        assert job(out).warnings == ()
        assert contents(out) == whole, count
        assert len(os.listdir(out)) == len(os.listdir(tmp_path / "whole"))
        shutil.rmtree(out)
    assert count > 15


def test_a_full_disk(start, src, out, whole, monkeypatch):
    job = start("compress", src, out, *SMALL, trouble=(after_writes, 30, "full"))
    assert job.wait() == 1
    assert "No space left" in job.text
    assert "finished work is kept" in job.text
    written, write = set(), safetensors_file.TensorLocation.write_bytes
    monkeypatch.setattr(
        safetensors_file.TensorLocation,
        "write_bytes",
        lambda s, *a: written.add(s.path) or write(s, *a),
    )
    report = wp.compress(src, out, "int4", max_shard_size=40_000)
    assert contents(out) == whole
    assert 0 < len(written) < len(list(out.glob("*.safetensors")))
    assert all(row.error for row in report.tensors if row.format)


@pytest.mark.parametrize("command", ["decompress", "convert"])
def test_the_other_commands_go_on_too(command, start, src, tmp_path, out, cli):
    wp.compress(src, packed := tmp_path / "packed", "gptq")
    assert start(command, packed, out, *SMALL, trouble=(after_writes, 15, "full")).wait() == 1
    assert "Resumed" in cli(command, packed, out, *SMALL).out
    cli(command, packed, tmp_path / "once", *SMALL)
    assert contents(out) == contents(tmp_path / "once")


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (("--format", "int8"), "format was int4"),
        (("--group-size", "128"), "format was"),
        (("--ignore", "down"), "ignore was"),
        (("--layer", "down=int8"), "layers was"),
        (("--max-shard-size", "1GB"), "max_shard_size was 40000"),
    ],
)
def test_changed_options_are_noticed(flags, word, unfinished, src, cli, whole):
    run = cli("compress", src, unfinished, *SMALL, *flags)
    assert (run.code, word in run.err) == (1, True), run.err
    assert "Resumed" in cli("compress", src, unfinished, *SMALL).out
    assert contents(unfinished) == whole


def test_a_changed_source_is_noticed(unfinished, src, cli):
    stat, (tensors, config) = (src / "model.safetensors").stat(), load(src)
    save(src, tensors | {Q: -tensors[Q]}, config)
    os.utime(src / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    run = cli("compress", src, unfinished, *SMALL)
    assert "source has changed since (model.safetensors)" in run.err


def test_a_source_that_changes_during_the_job(src, tmp_path, out):
    path = src / "model.safetensors"
    assert wp.compress(src, tmp_path / "fine", "int4", progress=lambda *_: path.chmod(0o600)).ok
    with pytest.raises(wp.WeightpressError, match="changed while it was being read"):
        wp.compress(src, out, "int4", progress=lambda *_: os.utime(path, (1, 1)))


def test_a_lost_draft_is_written_again(unfinished, src, cli, whole):
    os.truncate(min(unfinished.rglob("*.draft")), 100)
    assert cli("compress", src, unfinished, *SMALL).code == 0
    assert contents(unfinished) == whole


def test_two_jobs_cannot_share_an_output(start, src, out, cli, whole):
    first = start("compress", src, out, *SMALL, trouble=(after_writes, 0, 600))
    while not any(out.rglob("*.draft")):
        assert first.process.is_alive()
        time.sleep(0.01)
    assert "another job is writing" in cli("compress", src, out, *SMALL).err
    assert any(out.rglob("*.draft"))
    first.process.kill()
    first.wait()
    assert cli("compress", src, out, *SMALL).code == 0
    assert contents(out) == whole


def ranks(start, troubles, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    meeting |= {"WORLD_SIZE": str(len(troubles)), "GLOO_SOCKET_IFNAME": "lo"}
    return [
        start(*arguments, trouble=trouble, environment=meeting | {"RANK": str(rank)})
        for rank, trouble in enumerate(troubles)
    ]


def test_torchrun(src, out, whole):
    meeting = ("--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
    run = run_python(
        *("-m", "torch.distributed.run", *meeting, "--local-addr", "127.0.0.1"),
        *("-m", "weightpress", "compress", src, out, *SMALL, "--json"),
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert run.returncode == 0, run.stderr
    assert "2 ranks shared the work." in json.loads(run.stdout)["notes"]
    assert contents(out) == whole


@pytest.mark.parametrize("format", ["lossless", "nvfp4"])
def test_ranks_share_one_shard(format, start, src, out, tmp_path):
    jobs = ranks(start, [None] * 3, "compress", src, out, "--format", format, "--device", "cpu")
    assert [job.wait() for job in jobs] == [0] * 3, jobs[0].text
    wp.compress(src, tmp_path / "alone", format)
    assert contents(out) == contents(tmp_path / "alone")


def test_ranks_share_a_gguf_file(start, tmp_path):
    from tests.gguf.models import write_model

    src, file = write_model("mixtral", tmp_path / "model"), tmp_path / "shared.gguf"
    jobs = ranks(start, [None] * 2, "compress", src, file, "--format", "q4_0", "--device", "cpu")
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].text
    wp.compress(src, alone := tmp_path / "alone.gguf", "q4_0")
    assert file.read_bytes() == alone.read_bytes()


@pytest.fixture
def samples(tmp_path):
    """Two batches to fit, so that a third rank has none."""
    rows = [row[: 32 - index % 2] for index, row in enumerate(token_rows(18))]
    (path := tmp_path / "samples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ("--calibration-data", path, "--device", "cpu", "--json")


def json_of(job):
    return json.JSONDecoder().raw_decode(job.text, job.text.index("{\n"))[0]


@pytest.mark.parametrize("kind", ["llama", "mixtral", "llama4_text"])
def test_ranks_share_a_calibration(kind, start, samples, out, tmp_path):
    save_small_model(kind, src := tmp_path / "model")
    static = kind != "llama4_text"  # whose experts lie in one tensor, which cannot have them
    flags = (*samples, "--format=fp8", "--no-smoothing", *["--activations=fp8-static"] * static)
    jobs = [start("compress", src, tmp_path / "alone", *flags)]
    jobs += ranks(start, [None] * 3, "compress", src, out, *flags)
    assert [job.wait() for job in jobs] == [0] * 4, [job.text for job in jobs]
    assert wp.verify(src, out).ok
    alone, shared = map(json_of, jobs[:2])
    assert shared["kl"] == pytest.approx(alone["kl"], rel=0.3)
    # Sums in another order change a few codes. Without some rank's samples, these would differ.
    for key in ("output_error", "rounding_output_error"):
        found = [[t[key] or 0 for t in report["tensors"]] for report in (shared, alone)]
        assert found[0] == pytest.approx(found[1], rel=0.1)
    ours, theirs = load(out)[0], load(tmp_path / "alone")[0]
    scales = [name for name in theirs if name.endswith("input_scale")]
    assert bool(scales) == static
    assert all(torch.allclose(ours[name], theirs[name], rtol=0.03) for name in scales)


def count_solves(failing=False):
    solve = block.solve

    def counted(targets, *arguments):
        print("solves a layer\n" * len(targets))
        if failing:
            raise InputError("this rank's own fault")
        return solve(targets, *arguments)

    block.solve = counted


def test_ranks_write_their_own_samples_and_solve_each_layer_once(start, out, tmp_path):
    save_small_model("llama", src := tmp_path / "model")
    flags = ("--calibrate", "--samples", 8, "--sample-length", 16, "--device", "cpu", "--json")
    jobs = ranks(start, [(count_solves,)] * 2, "compress", src, out, *flags)
    assert [job.wait() for job in jobs] == [0, 0], [job.text for job in jobs]
    counts, report = [job.text.count("solves a layer") for job in jobs], json_of(jobs[0])
    assert min(counts) > 0
    assert sum(counts) == sum(bool(tensor["format"]) for tensor in report["tensors"])
    assert "Calibrated on 8 samples of 128 tokens in all." in report["notes"]
    assert wp.verify(src, out).ok


def test_a_rank_that_fails_to_calibrate_stops_all(start, samples, out, tmp_path):
    save_small_model("llama", src := tmp_path / "model")
    jobs = ranks(start, [None, (count_solves, True)], "compress", src, out, *samples)
    assert all(job.wait() for job in jobs)
    assert all("this rank's own fault" in job.text for job in jobs)
    assert not out.exists()


@pytest.mark.parametrize("dead", [0, 2])
def test_a_dead_rank_fails_the_job_and_fewer_finish_it(dead, start, src, out, whole):
    troubles = [(after_writes, 8, "die" if rank == dead else 2) for rank in range(3)]
    jobs = ranks(start, troubles, "compress", src, out, *SMALL)
    assert [job.wait() for job in jobs] == [-signal.SIGKILL if r == dead else 1 for r in range(3)]
    assert "another rank has died" in jobs[1].text
    assert not (out / "config.json").exists()
    jobs = ranks(start, [None] * 2, "compress", src, out, *SMALL)
    assert [job.wait() for job in jobs] == [0, 0]
    assert "Resumed" in jobs[0].text
    assert contents(out) == whole


def test_one_ranks_bad_weight_is_every_ranks_error(start, tmp_path, out):
    tensors, config = llama()
    tensors[DOWN][0, 0] = torch.nan
    jobs = ranks(
        start, [None] * 2, "compress", save(tmp_path / "src", tensors, config), out, *SMALL
    )
    assert [(job.wait(), DOWN in job.text) for job in jobs] == [(1, True)] * 2
    assert not out.exists()


def test_a_shard_stays_on_one_machine_and_the_work_is_even():
    batches = [[StoredWeight(f"{s}.{i}", Spec((8,), torch.int8)) for i in range(4)] for s in "abcd"]
    dealt = [[w.name for w in partition(batches, [[0, 1], [2, 3]], rank)] for rank in range(4)]
    assert sorted(itertools.chain(*dealt)) == [w.name for batch in batches for w in batch]
    assert ["".join(name[0] for name in names) for names in dealt] == ["aacc"] * 2 + ["bbdd"] * 2


@pytest.mark.parametrize(
    ("text", "size"), [("5GB", 5e9), ("1.5 gb", 1.5e9), ("2MiB", 2 << 20), ("10k", 1e4), (77, 77)]
)
def test_shard_sizes(text, size):
    assert container.parse_size(text) == size


def test_no_shard_is_above_the_limit(src, out):
    wp.decompress(src, out, max_shard_size=70_000)
    held = [safetensors_file.read_header(path).values() for path in out.glob("*.safetensors")]
    assert max(sum(place.spec.nbytes for place in places) for places in held) <= 70_000
    assert_same(load(out)[0], load(src)[0])
