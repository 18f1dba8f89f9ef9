"""`pack_model`, calibration and LoRA on live pipelines of diffusers."""

import pytest
import torch

import weightpress as wp
from tests.engines.diffusers import pipelines
from tests.engines.diffusers.pipelines import arguments, diffusers, image, make, packed_counts
from tests.engines.live import assert_close
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore:Stock diffusers")


def calls_of(pipeline, seeds):
    """What the denoiser is called with, as dicts."""
    calls = []

    def record(_, args, kwargs):
        calls.append(dict(zip(["hidden_states"], args, strict=False)) | kwargs)

    with pipeline.transformer.register_forward_pre_hook(record, with_kwargs=True):
        for seed in seeds:
            image(pipeline, seed)
    return calls


def error(model, dense, calls):
    with torch.no_grad():
        return sum(float((model(**c)[0] - dense(**c)[0]).square().sum()) for c in calls)


@pytest.mark.parametrize("build", [pipelines.flux, pipelines.dit])
def test_calibration_beats_rounding(build, tmp_path):
    dense, rounded, by_prompts, by_batches = (make(build) for _ in range(4))
    wp.pack_model(rounded, "int3")
    runs = [arguments(by_prompts, seed) for seed in range(8)]
    wp.pack_model(by_prompts, "int3", calibration=wp.Calibration(runs, samples=16))
    batches = wp.Calibration(calls_of(dense, range(8)))
    wp.pack_model(by_batches.transformer, "int3", calibration=batches)
    assert packed_counts(by_prompts) == packed_counts(rounded)

    unseen = calls_of(dense, [11, 12])
    worse = error(rounded.transformer, dense.transformer, unseen)
    for pipeline in (by_prompts, by_batches):
        assert error(pipeline.transformer, dense.transformer, unseen) < 0.5 * worse
    dense.save_pretrained(tmp_path / "src")
    by_prompts.save_pretrained(tmp_path / "saved")
    assert_close(image(wp.load_model(tmp_path / "saved", device="cpu")), image(by_prompts), 1e-4)
    assert wp.verify(tmp_path / "src", tmp_path / "saved").ok


def test_a_failure_in_one_model_changes_none():
    pipeline = make(pipelines.flux)
    with pytest.raises(wp.WeightpressError, match="list of prompts"):
        wp.pack_model(pipeline, "int4", calibration=wp.Calibration())
    with pytest.raises(wp.WeightpressError, match="fails on sample 0"):
        wp.pack_model(pipeline, "int4", calibration=wp.Calibration([{"steps": 1}]))
    pipeline.transformer.transformer_blocks[0].attn.to_q.weight.data[0, 0] = torch.nan
    with pytest.raises(wp.WeightpressError, match="NaN"):
        wp.pack_model(pipeline, "int4")
    assert not packed_counts(pipeline)


def test_a_lora_applies_and_is_fused(tmp_path):
    peft = pytest.importorskip("peft")
    dense, packed = make(pipelines.flux), wp.pack_model(make(pipelines.flux), "int8")
    plain = image(packed)
    config = peft.LoraConfig(target_modules=["to_q", "to_v", "proj_mlp"], init_lora_weights=False)
    dense.transformer.add_adapter(config)
    layers = peft.get_peft_model_state_dict(dense.transformer)
    dense.save_lora_weights(tmp_path, transformer_lora_layers=layers)
    packed.load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    change = (image(dense) - plain).norm()
    assert (image(packed) - image(dense)).norm() < 0.1 * change
    with pytest.warns(UserWarning, match="merged into 8 packed layers") as caught:
        packed.fuse_lora()
    packed.unload_lora_weights()
    assert sum("merged" in str(warning.message) for warning in caught) == 1
    assert (image(packed) - image(dense)).norm() < 0.1 * change


def test_a_video_model_keeps_its_sensitive_layers_in_float32(tmp_path, out):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 64, "ffn_dim": 128}
    torch.manual_seed(0)
    dense = diffusers.WanTransformer3DModel(num_layers=1, in_channels=4, out_channels=4, **sizes)
    dense.save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int8", dtype="bfloat16")
    model = wp.load_model(out, device="cpu")
    stock = type(dense).from_pretrained(tmp_path / "src", dtype=torch.bfloat16)
    dtypes = {name: p.dtype for name, p in stock.named_parameters()}
    assert all(p.dtype == dtypes[name] for name, p in model.named_parameters())
    x = torch.randn(1, 4, 1, 8, 8).bfloat16(), torch.tensor([5]), torch.randn(1, 6, 64).bfloat16()
    assert isinstance(model.blocks[0].ffn.net[2], wp.Linear)
    assert_close(model(*x).sample.float(), stock(*x).sample.float(), 0.03)


def test_what_cannot_be_saved_is_refused_before_anything_is_written(out):
    pipeline = wp.pack_model(make(pipelines.flux), "int4")
    with pytest.raises(wp.WeightpressError, match="variant"):
        pipeline.save_pretrained(out, variant="fp16")
    assert not out.exists()
    peft = pytest.importorskip("peft")
    pipeline.transformer.add_adapter(peft.LoraConfig(target_modules=["to_q"]))
    with pytest.raises(wp.WeightpressError, match="adapters"):
        pipeline.save_pretrained(out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.enable_group_offload("cpu", offload_type="leaf_level"), "offloading"),
        (lambda m: m.enable_layerwise_casting(), "layerwise_casting"),
        (lambda m: m.fuse_qkv_projections(), "unfuse_qkv_projections"),
    ],
)
def test_a_model_whose_weights_diffusers_manages_is_refused(change, message):
    pipeline = make(pipelines.flux)
    change(pipeline.transformer)
    with pytest.raises(wp.WeightpressError, match=message):
        wp.pack_model(pipeline, "int8")


def test_a_dense_model_made_from_a_packed_ones_config_saves_as_dense(out):
    packed = wp.pack_model(make(pipelines.dit), "int8").transformer
    type(packed).from_config(packed.config).save_pretrained(out)
    assert not any(tensor.format for tensor in wp.inspect(out).tensors)


def test_a_denoiser_needs_no_transformers(out):
    script = f"""
import sys
sys.modules["transformers"] = sys.modules["peft"] = None
import diffusers, weightpress as wp
model = diffusers.DiTTransformer2DModel(2, 32, num_layers=1, sample_size=8)
wp.pack_model(model, "int8").save_pretrained({str(out)!r})
print(type(wp.load_model({str(out)!r}).transformer_blocks[0].attn1.to_q).__name__)
"""
    run = run_python("-c", script)
    assert run.stdout == "ModelLinear\n", run.stderr


def test_a_model_that_is_offloaded_to_the_disk_is_not_saved(tmp_path, out):
    model = wp.pack_model(make(pipelines.flux), "int8").transformer
    model.enable_group_offload("cpu", num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    with pytest.raises(wp.WeightpressError, match="is offloaded"):
        model.save_pretrained(out)
    assert not out.exists()
