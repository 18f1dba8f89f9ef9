"""What a sweep covers, and the real jobs that it builds."""

import math
from concurrent.futures import Future

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import llama, save
from weightpress.autotune import gpu, store
from weightpress.autotune.search import WRONG
from weightpress.autotune.space import Job
from weightpress.autotune.targets import TARGETS
from weightpress.formats.registry import make_format
from weightpress.matmul.jobs import matmul_job
from weightpress.specs import Spec
from weightpress.sweep import cases, tune, workers
from weightpress.sweep.model_cases import model_cases


class InProcess:
    """Stands in for a TimingWorker's process and for the pool of compilers."""

    def __init__(self, worker):
        self.worker = worker

    def call(self, method, *arguments):
        if method == "identify":
            return "Test GPU", TARGETS["sm_90"]
        if method == "describe":
            job = self.worker._build(*arguments).job
            return job.problem, store.cache_key(job), job.candidates()[:3]
        return getattr(self.worker, method)(*arguments)

    def submit(self, *_):
        (compiled := Future()).set_result({})
        return compiled

    def close(self):
        pass


@pytest.fixture
def rigged(monkeypatch):
    """The candidates of every real job take 30, 10 and 20 us, and the fastest spoils one element.

    A call that runs no candidate is the dense matmul, and takes 50 us.
    """
    init, ran = Job.__init__, []

    def rig(job, *arguments, **keywords):
        init(job, *arguments, **keywords)
        run = job.run

        def rigged_run(config):
            out = run(config)
            ran.append(job.candidates().index(config))
            if ran[-1] == 1:
                (out["weight_packed"] if isinstance(out, dict) else out)[-1, -1] += 1
            return out

        vars(job)["run"] = rigged_run

    def time_us(call):
        ran.clear()
        call()
        return (30.0, 10.0, 20.0)[ran[0]] if ran else 50.0

    monkeypatch.setattr(Job, "__init__", rig)
    monkeypatch.setattr(gpu, "time_us", time_us)


@pytest.mark.parametrize("operation", ["encode", "decode", "matmul", "experts"])
def test_the_fastest_right_kernel_wins(operation, rigged, device, monkeypatch, tmp_path):
    worker = workers.TimingWorker(device)
    monkeypatch.setenv("WEIGHTPRESS_CACHE", str(tmp_path))
    monkeypatch.setattr(workers, "_ROUNDS", 1)
    monkeypatch.setattr(tune, "_FINALISTS", 1)  # so that the first timings must rank them too
    monkeypatch.setattr(tune, "timing_workers", lambda _: [worker])
    monkeypatch.setattr(tune, "WorkerProcess", InProcess)
    monkeypatch.setattr(tune, "CompilePool", lambda *_, **__: InProcess(worker))
    case = cases.Case(operation, make_format("int4", {}), Spec((24, 128), torch.bfloat16))
    if operation in ("matmul", "experts"):
        case = case._replace(operation="matmul", M=3, experts=2 * (operation == "experts"))
    (result,) = tune.Sweep([case], None, None, math.inf).run(lambda done, total: None)
    figures = [(candidate.time_us, candidate.error) for candidate in result.candidates]
    assert figures == [(30, None), (None, WRONG), (20, None)]
    assert result.best is result.candidates[2]
    if operation != "experts":  # torch has no grouped matmul on some devices
        assert result.dense_us == (50 if case.M else None)
    # The job that is only compiled has the key of the one that was timed.
    assert store.cached("Test GPU", cases.build(case, None).job) == result.best.config


def test_a_sweep_has_the_key_of_the_launch_when_the_dtypes_differ():
    case = cases.Case("matmul", make_format("int4", {}), Spec((16, 256), torch.bfloat16), 1)
    ready = wp.prepare(wp.encode(torch.ones(16, 256).bfloat16(), "int4"))
    job = matmul_job(torch.ones(1, 256).half(), None, ready._tensors, ready._layout, None, 1)[0]
    swept = cases.build(case._replace(x_dtype=torch.float16), None).job
    assert store.cache_key(swept) == store.cache_key(job)


def test_a_models_cases(tmp_path, src):
    def matmuls(folder, format, fused=False):
        found = model_cases(folder, format, {}, [4], None, fused)
        return sorted(str(case) for case in found if case.M)

    shapes = ("128x128", "128x192", "192x128")
    assert matmuls(src, None) == [f"int4 matmul {shape} M=4" for shape in shapes]
    assert "int4 matmul 384x128 M=4" in matmuls(src, "int4", fused=True)
    tensors, config = llama()
    for name, shape in (("gate_up_proj", (3, 256, 128)), ("down_proj", (3, 128, 128))):
        tensors[f"model.layers.0.mlp.experts.{name}"] = torch.ones(shape).bfloat16()
    with pytest.warns(UserWarning, match="fused in 3-D"):
        wp.compress(save(tmp_path / "moe", tensors, config), tmp_path / "out", "fp8")
    assert "fp8 matmul 3x256x128 M=8" in matmuls(tmp_path / "out", None)
    assert "int8 matmul 3x256x128 M=8" in matmuls(tmp_path / "out", "int8")
