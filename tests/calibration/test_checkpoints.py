"""`compress` with a calibration, and transformers' models."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

import weightpress as wp
from tests.calibration.support import small_calibration, token_rows
from tests.checkpoint.models import contents, load
from tests.engines.live import assert_close, logits, small, stock
from tests.engines.sweep.small_models import outputs, save_small_model
from weightpress.calibration import block, experts
from weightpress.calibration.samples import make_samples
from weightpress.checkpoint import streamed_model
from weightpress.checkpoint.streamed_model import StreamedModel

pytestmark = pytest.mark.filterwarnings("ignore:(Stock|vLLM|transformers|The finished)")


@pytest.fixture
def deep(tmp_path):
    model = small("llama", intermediate_size=128, num_hidden_layers=4, initializer_range=0.1)
    model.bfloat16().save_pretrained(tmp_path / "deep")
    return tmp_path / "deep"


def compress(src, out, format="int4", **options):
    return wp.compress(src, out, format, **{"calibration": small_calibration()} | options)


@pytest.mark.filterwarnings("ignore:The(se experts| samples)")
@pytest.mark.parametrize(
    "kind", ["gemma3", "gpt2", "bert", "t5", "jamba", "gemma3n_text", "gpt_oss", "llama4_text"]
)
def test_a_varied_sample_of_architectures(kind, tmp_path):
    model_class, inputs = save_small_model(kind, src := tmp_path / "src")
    expected, errors = outputs(model_class.from_pretrained(src), inputs), []
    for name, calibration in [("ours", small_calibration()), ("plain", None)]:
        wp.compress(src, tmp_path / name, "int4", calibration=calibration)
        errors.append((outputs(wp.load_model(tmp_path / name), inputs) - expected).norm())
    assert errors[0] < 0.85 * errors[1]
    assert wp.verify(src, tmp_path / "ours").ok


def test_the_output_is_an_ordinary_file_and_the_same_on_every_run(deep, tmp_path):
    pytest.importorskip("compressed_tensors")
    report = compress(deep, out := tmp_path / "out")
    compress(deep, tmp_path / "again")
    assert contents(out) == contents(tmp_path / "again")
    wp.compress(deep, tmp_path / "plain", "int4")
    (tensors, config), (plain, plain_config) = load(out), load(tmp_path / "plain")
    assert {k: (t.shape, t.dtype) for k, t in tensors.items()} == {
        k: (t.shape, t.dtype) for k, t in plain.items()
    }
    del config["quantization_config"]["producer"]["digests"]
    assert config == plain_config
    assert_close(logits(stock(out)), logits(wp.load_model(out)))

    solved = [tensor for tensor in report.tensors if tensor.format]
    assert len(solved) == 28
    assert all(0 < tensor.output_error < tensor.rounding_output_error for tensor in solved)
    held_out = make_samples(small_calibration(), stock(deep), lambda: None, True).held_out[0]
    p, q = (
        wp.load_model(m)(**held_out.kwargs).logits[0].float().log_softmax(1) for m in (deep, out)
    )
    assert report.kl == pytest.approx(float((p.exp() * (p - q)).sum(1).mean().detach()), rel=0.15)


@pytest.mark.parametrize("name", ["mlp.up_proj.weight_scale", "input_layernorm.weight"])
def test_verify_checks_digests_and_says_so(deep, out, name):
    compress(deep, out)
    report = wp.verify(deep, out)
    assert report.ok
    assert "digests" in report.notes[0]
    tensors, _ = load(out)
    tensors[f"model.layers.2.{name}"].view(-1)[0] *= 2
    save_file(tensors, out / "model.safetensors")
    assert [t.problem for t in wp.verify(deep, out).tensors if t.problem] == [
        "its bytes do not match its digest"
    ]


@pytest.mark.parametrize(("format", "prune"), [("bitmask+int8", 0.6), ("sparse24", "2:4")])
def test_pruned_output_has_its_exact_size(deep, out, format, prune):
    report = compress(deep, out, format, prune=prune)
    assert not [warning for warning in report.warnings if "magnitude" in warning]
    assert report.nbytes == wp.inspect(out).nbytes
    assert wp.verify(deep, out).ok
    assert logits(wp.load_model(out)).isfinite().all()


def test_an_interrupted_job_solves_no_block_twice(deep, tmp_path, monkeypatch):
    compress(deep, tmp_path / "whole")
    solve, seen = block.BlockSolver.run, []

    def interrupted(self, weights):
        seen.append(weights[0].name.split(".")[2])
        if len(seen) == 3:
            raise KeyboardInterrupt
        solve(self, weights)

    monkeypatch.setattr(block.BlockSolver, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compress(deep, out := tmp_path / "out")
    with pytest.raises(wp.WeightpressError, match="options differ: calibration"):
        wp.compress(deep, out, "int4")
    others = {"is no file": "typo.txt", "other calibration data": token_rows()[:11]}
    for message, data in others.items():
        with pytest.raises(wp.WeightpressError, match=message):
            compress(deep, out, calibration=wp.Calibration(data, samples=10, length=32))
    assert "Resumed: 2 blocks were calibrated." in compress(deep, out).notes
    assert seen == ["0", "1", "2", "2", "3"]
    assert contents(out) == contents(tmp_path / "whole")


def test_running_out_of_memory_keeps_the_models_own_samples(deep, out, monkeypatch):
    def run_out(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    calibration = wp.Calibration(samples=4, length=8)
    with monkeypatch.context() as patch:
        patch.setattr("weightpress.calibration.probe.replay", run_out)
        with pytest.raises(wp.WeightpressError, match="out of memory"):
            compress(deep, out, calibration=calibration)
    monkeypatch.setattr("weightpress.checkpoint.calibrated.write_samples", None)
    assert compress(deep, out, calibration=calibration).kl > 0


def test_a_nan_in_the_last_block_is_refused_first(deep, out, monkeypatch):
    tensors = load(deep)[0]
    tensors["model.layers.3.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, deep / "model.safetensors")
    monkeypatch.setattr("weightpress.calibration.run.BlockSolver", None)
    with pytest.raises(wp.WeightpressError, match=r"3\.mlp\.up_proj\.weight.*NaN"):
        compress(deep, out)
    assert not out.exists()


def test_verify_tells_another_source(deep, tmp_path):
    compress(deep, out := tmp_path / "out")
    wp.load_model(out).save_pretrained(saved := tmp_path / "saved")
    for name, checkpoint in [("layers.1.mlp.up_proj", out), ("embed_tokens", saved)]:
        assert wp.verify(deep, checkpoint).ok
        tensors = load(deep)[0]
        tensors[f"model.{name}.weight"][0, 0] += 1
        save_file(tensors, deep / "model.safetensors")
        assert not wp.verify(deep, checkpoint).ok


def test_two_blocks_are_held_at_a_time_and_each_is_read_twice(deep, out, monkeypatch):
    load_block, held = StreamedModel._load, []

    def counting(self, names):
        load_block(self, names)
        held.append(sum(not layer.mlp.up_proj.weight.is_meta for layer in self.model.model.layers))

    monkeypatch.setattr(StreamedModel, "_load", counting)
    compress(deep, out)
    assert held == [0, 1, *[2] * 7]


def test_tapes_save_products_and_change_no_byte(deep, tmp_path, monkeypatch):
    products = []
    for room in (1 << 30, 600_000, 0):
        monkeypatch.setattr("weightpress.calibration.run._TAPE_BYTES", room)
        with FlopCounterMode(display=False) as counter:
            compress(deep, tmp_path / str(room))
        products.append(counter.get_total_flops())
        assert contents(tmp_path / str(room)) == contents(tmp_path / str(1 << 30))
    assert products[0] < products[1] < products[2]


def test_a_model_that_does_not_fit_writes_the_same_samples(deep, tmp_path, monkeypatch):
    calibration = wp.Calibration(samples=4, length=8)
    compress(deep, tmp_path / "fits", calibration=calibration)
    load_block, held = StreamedModel._load, []

    def counting(self, names):
        load_block(self, names)
        held.append(sum(not layer.mlp.up_proj.weight.is_meta for layer in self.model.model.layers))

    monkeypatch.setattr(StreamedModel, "_load", counting)
    monkeypatch.setattr(streamed_model, "_free_bytes", lambda device: 0)
    compress(deep, tmp_path / "streamed", calibration=calibration)
    assert max(held) == 2
    assert contents(tmp_path / "streamed") == contents(tmp_path / "fits")


@pytest.mark.filterwarnings("ignore:The(se experts| samples)")
@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in ("int4", "nvfp4", "mxfp4", "nf4", "fp8")),
        ("int3", {"symmetric": False}),
        ("fp8", {"strategy": "tensor"}),
        ("sparse24", {"prune": "2:4"}),
        ("sparse24+int4", {"prune": "2:4"}),
    ],
)
def test_experts_in_one_tensor_are_solved_in_batches(format, options, tmp_path, monkeypatch):
    model_class, inputs = save_small_model("llama4_text", src := tmp_path / "src")
    compress(src, tmp_path / "together", format, **options)
    solve, counts = block.solve, []
    monkeypatch.setattr(block, "solve", lambda *a: counts.append(len(a[1])) or solve(*a))
    monkeypatch.setattr(experts, "_BATCH_BYTES", 1)
    compress(src, tmp_path / "apart", format, **options)
    assert (max(counts) == 1) == ("strategy" not in options)
    assert wp.verify(src, tmp_path / "apart").ok
    expected = outputs(model_class.from_pretrained(src), inputs)
    together, apart = (
        (outputs(wp.load_model(tmp_path / name), inputs) - expected).norm()
        for name in ("together", "apart")
    )
    assert apart < 1.2 * together


def test_an_adapter_beside_the_model_stops_smoothing(deep, out):
    (deep / "adapter_config.json").write_text("{}")
    save_file({"lora_A.weight": torch.ones(2, 64)}, deep / "adapter_model.safetensors")
    compress(deep, out)
    before, after = load(deep)[0], load(out)[0]
    assert all(after[name].equal(t) for name, t in before.items() if "norm" in name)


def test_experts_without_tokens_are_rounded_and_named(tmp_path, monkeypatch):
    sizes = {"intermediate_size": 64, "num_local_experts": 64, "num_key_value_heads": 2}
    small("mixtral", **sizes).save_pretrained(src := tmp_path / "src")
    hessians, batches = experts.Routing.statistics, []

    def counting(self, batch, first):
        batches.append(len(batch))
        return hessians(self, batch, first)

    monkeypatch.setattr(experts.Routing, "statistics", counting)
    monkeypatch.setattr(experts, "_BATCH_BYTES", 1 << 19)
    calibration = wp.Calibration([torch.tensor([[3, 4, 5, 6]])])
    with pytest.warns(UserWarning, match="These experts got no token"):
        report = wp.compress(src, tmp_path / "ours", "int4", calibration=calibration)
    assert (max(batches), sum(batches)) == (16, 128)
    wp.compress(src, tmp_path / "plain", "int4")
    ours, plain = (load(tmp_path / name)[0] for name in ("ours", "plain"))
    (warning,) = (text for text in report.warnings if "no token" in text)
    idle = warning.partition("rounded: ")[2].partition(",")[0]
    assert all(ours[name].equal(plain[name]) for name in ours if name.startswith(f"{idle}."))
    assert f"{idle}.w1.weight_packed" in ours
    assert all(tensor.isfinite().all() for tensor in ours.values())


def test_a_live_model_is_calibrated_saved_and_verified(deep, out):
    batch = torch.tensor(token_rows())
    mask = (torch.arange(32) < 20).expand(12, -1).long()
    models = [
        wp.pack_model(stock(deep), "int4", calibration=wp.Calibration([data]))
        for data in (
            {"input_ids": batch, "attention_mask": mask, "labels": batch},
            {"input_ids": batch * mask, "attention_mask": mask},
        )
    ]
    assert logits(models[0]).equal(logits(models[1]))
    models[0].save_pretrained(out)
    assert wp.verify(deep, out).ok
    assert_close(logits(wp.load_model(out)), logits(models[0]))


def test_the_command_line(talker, src, tmp_path, cli):
    sizes, page = ("--samples", 4, "--sample-length", 24), tmp_path / "report.html"
    run = cli("compress", src, tmp_path / "own", "--calibrate", *sizes, "--report", page)
    assert "<th>If only rounded<th>Calibrated" in page.read_text()
    assert "Calibrated on 4 samples of 96 tokens in all." in run.out
    assert "output if rounded" in run.out
    assert "KL divergence from the original" in run.out
    assert cli("verify", src, tmp_path / "own").code in (0, None)

    (text := tmp_path / "text").write_text("The quick brown fox. " * 20)
    run = cli("compress", src, tmp_path / "given", "--calibration-data", text, *sizes, "--json")
    assert json.loads(run.out)["kl"] > 0
    text.write_text("Too short.")
    assert "at least 512" in cli("compress", src, tmp_path / "no", "--calibration-data", text).err
    assert "need --calibrate" in cli("compress", src, tmp_path / "no", *sizes).err
    assert not (tmp_path / "no").exists()
