"""What a sweep covers, and the real jobs that it builds."""

import pytest
import torch

import weightpress as wp
from tests.checkpoint.models import llama, save
from weightpress.autotune import gpu, store
from weightpress.formats.base import Spec
from weightpress.formats.registry import make_format
from weightpress.matmul.jobs import matmul_job
from weightpress.sweep import cases, workers
from weightpress.sweep.model_cases import model_cases


@pytest.mark.parametrize("operation", ["encode", "decode", "matmul", "experts"])
def test_the_timer_checks_and_races_real_kernels(operation, device, monkeypatch):
    monkeypatch.setattr(gpu, "time_us", lambda call: float(call() is not None))
    monkeypatch.setattr(workers, "_ROUNDS", 1)
    case = cases.Case(operation, make_format("int4", {}), Spec((24, 128), torch.bfloat16))
    if operation in ("matmul", "experts"):
        case = case._replace(operation="matmul", M=3, experts=2 * (operation == "experts"))
    timer, job = workers.TimingWorker(device), cases.build(case, None).job
    assert timer.time(case, job.default_config) == 1
    assert timer.rebenchmark(case, [job.default_config])[0] == [1]
    assert store.cache_key(job) == store.cache_key(timer._build(case).job)


def test_a_sweep_has_the_key_of_the_launch_when_the_dtypes_differ():
    case = cases.Case("matmul", make_format("int4", {}), Spec((16, 256), torch.bfloat16), 1)
    ready = wp.prepare(wp.encode(torch.ones(16, 256).bfloat16(), "int4"))
    job = matmul_job(torch.ones(1, 256).half(), None, ready._tensors, ready._layout, None, 16)[0]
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
