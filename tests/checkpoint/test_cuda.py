"""The host code that only a CUDA device reaches. `ptxrun --cuda` pretends to be one."""

import json
import threading

import pytest
import torch

import weightpress as wp
from tests.calibration.support import small_calibration
from tests.checkpoint.models import contents, llama, save
from tests.engines.live import SMOL, assert_close, logits, packed_layers
from tests.gguf.models import write_model
from weightpress.calibration.solver import inner_loops
from weightpress.checkpoint.runner import io_workers
from weightpress.formats.gguf import GgufFormat
from weightpress.formats.registry import make_format
from weightpress.matmul import reference

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers may)")
on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_a_thread_selects_its_gpu_before_it_touches_one(monkeypatch):
    events, device = [], torch.device("cuda:3")
    monkeypatch.setattr(torch.cuda, "set_device", lambda d: events.append(("select", d)))
    monkeypatch.setattr(torch, "Stream", lambda d: events.append(("stream", d)))
    monkeypatch.setattr(torch, "empty", lambda *_, pin_memory, **__: events.append(pin_memory))
    io_workers.IOWorker(device, "triton", threading.Semaphore())
    assert events == [("select", device), ("stream", device), True]


def compress_on_both(src, folder, name, monkeypatch):
    """The GPU's output, made with the reference's encoder out of reach."""
    wp.compress(src, folder / "cpu", name, device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr(type(make_format(name, {})), "encode", None)
        wp.compress(src, folder / "gpu", name, device="cuda")
    assert contents(folder / "gpu") == contents(folder / "cpu")
    return folder / "gpu"


@on_cuda
def test_a_model_is_calibrated_through_the_kernels(src, out, monkeypatch):
    for name in ("_score_scales", "_solve_block"):
        monkeypatch.setattr(inner_loops, name, lambda *_: pytest.fail("the reference ran"))
    report = wp.compress(src, out, "int4", calibration=small_calibration(), device="cuda")
    solved = [tensor for tensor in report.tensors if tensor.format]
    assert all(tensor.output_error < 0.8 * tensor.rounding_output_error for tensor in solved)
    assert (report.backend, bool(solved), report.kl > 0) == ("triton", True, True)
    assert wp.verify(src, out, device="cuda").ok


@on_cuda
@pytest.mark.parametrize("name", ["int4", "fp8", "nvfp4", "lossless", "bitmask"])
def test_compress_writes_the_cpus_bytes_and_the_model_runs(name, tmp_path, monkeypatch):
    src = save(tmp_path / "src", *llama(like=make_format(name, {})))
    out = compress_on_both(src, tmp_path, name, monkeypatch)
    assert wp.verify(src, out, device="cuda").ok
    expected, model = logits(wp.load_model(out, device="cpu")), wp.load_model(out)
    assert {layer.prepared.device.type for layer in packed_layers(model).values()} == {"cuda"}
    monkeypatch.setattr(reference, "multiply", None)
    assert_close(logits(model), expected)


@on_cuda
@pytest.mark.parametrize(("kind", "mix"), [("llama", "q4_k_m"), ("qwen3_moe", "q4_1")])
def test_a_gguf_file_has_the_cpus_bytes_and_runs(kind, mix, tmp_path, monkeypatch):
    src = write_model(kind, tmp_path / "src", num_hidden_layers=1)
    wp.compress(src, theirs := tmp_path / "cpu.gguf", mix, device="cpu")
    expected = logits(wp.load_model(theirs, device="cpu"))
    monkeypatch.setattr(GgufFormat, "encode", None)
    monkeypatch.setattr(reference, "multiply", None)
    wp.compress(src, file := tmp_path / "gpu.gguf", mix, device="cuda")
    assert file.read_bytes() == theirs.read_bytes()
    assert_close(logits(wp.load_model(file)), expected, 0.1)


@on_cuda
def test_a_gguf_file_is_calibrated_through_the_kernels(tmp_path, monkeypatch):
    src = write_model("llama", tmp_path / "src", num_hidden_layers=1)
    monkeypatch.setattr(GgufFormat, "encode", None)
    monkeypatch.setattr(inner_loops, "_solve_block", lambda *_: pytest.fail("the reference ran"))
    report = wp.compress(src, tmp_path / "model.gguf", calibration=small_calibration())
    solved = [tensor for tensor in report.tensors if tensor.output_error and "attn" in tensor.name]
    assert {t.output_error < 0.9 * t.rounding_output_error for t in solved} == {True}


@on_cuda
def test_a_model_moves_between_a_cpus_layouts_and_a_gpus(src, out, monkeypatch):
    wp.compress(src, out, "int4", layers={"mlp": "int5"}, embeddings="int8")
    expected = logits(model := wp.load_model(out, device="cpu"))
    with monkeypatch.context() as patch:
        patch.setattr(reference, "multiply", None)
        assert_close(logits(model.to("cuda")), expected)
    assert torch.equal(logits(model.to("cpu")), expected)


@on_cuda
def test_generate_runs_the_fused_matmul(talker, cli, monkeypatch):
    monkeypatch.setattr(reference, "multiply", None)
    run = cli("generate", talker, "ab", "--max-new-tokens", 3, "--json")
    assert json.loads(run.out)["new_tokens"] == 3


@on_cuda
@pytest.mark.hub
def test_a_real_model_is_compressed_and_answers(tmp_path, cli, monkeypatch):
    out = compress_on_both(SMOL, tmp_path, "int4", monkeypatch)
    monkeypatch.setattr(reference, "multiply", None)
    run = cli("generate", out, "What is the capital of France?", "--max-new-tokens", 8)
    assert "Paris" in run.out


@on_cuda
def test_a_pipeline_runs_the_fused_matmul(tmp_path, out, monkeypatch):
    from tests.engines.diffusers.pipelines import dit, image, make

    make(dit).save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int8", device="cuda")
    expected = image(offloaded := wp.load_model(out, device="cpu"))
    monkeypatch.setattr(reference, "multiply", None)
    assert_close(image(wp.load_model(out)), expected)
    offloaded.enable_model_cpu_offload(device="cuda")
    assert_close(image(offloaded), expected)


@on_cuda
@pytest.mark.filterwarnings("ignore:The adapter was merged")
def test_an_adapter_is_merged_and_the_result_loaded_from_meta(src):
    peft = pytest.importorskip("peft")
    model = wp.pack_model(wp.load_model(src), "int8")
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, init_lora_weights=False)
    expected = logits(model := peft.get_peft_model(model, config))
    assert_close(logits(model := model.merge_and_unload()), expected)
    layer = model.model.layers[0].self_attn.q_proj
    empty = torch.nn.Sequential(torch.nn.Linear(128, 128, False, "meta", torch.bfloat16))
    wp.pack_model(empty, "int8")[0].load_state_dict(layer.state_dict(), assign=True)
    x = torch.ones(2, 128, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(empty(x), layer(x))
