"""The commands on a pipeline of diffusers, and on one of its models."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightpress as wp
from tests.checkpoint.models import contents
from tests.engines.diffusers import pipelines
from tests.engines.diffusers.pipelines import diffusers, image, make, packed_counts
from tests.engines.live import assert_close
from tests.support import assert_same, run_python
from weightpress.checkpoint import compress_model

pytestmark = pytest.mark.filterwarnings("ignore:Stock diffusers")
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    make(pipelines.flux).save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


@pytest.fixture
def own_flux(flux, tmp_path):
    return shutil.copytree(flux, tmp_path / "flux")


@pytest.mark.parametrize(
    ("build", "packed"),
    [
        (pipelines.flux, {"transformer", "text_encoder", "text_encoder_2"}),
        (pipelines.dit, {"transformer"}),
        (pipelines.unet, {"unet", "text_encoder"}),
    ],
)
def test_a_pipeline_runs_packed_and_is_restored(build, packed, tmp_path, out):
    (dense := make(build)).save_pretrained(src := tmp_path / "src")
    report = wp.compress(src, out, "int8")
    loaded = wp.load_model(out, device="cpu")
    assert (type(loaded), packed_counts(loaded).keys()) == (type(dense), packed)
    assert sum(packed_counts(loaded).values()) == sum(bool(t.format) for t in report.tensors)
    assert_close(image(loaded), image(dense))
    for part in ("vae", "scheduler"):
        assert contents(out / part) == contents(src / part)
    assert wp.verify(src, out).ok
    assert (
        wp.inspect(out).nbytes
        == report.nbytes
        == wp.compress(src, tmp_path / "dry", "int8", dry_run=True).nbytes
    )

    wp.decompress(out, back := tmp_path / "back")
    assert contents(back).keys() - contents(src).keys() == {(back / "README.md").relative_to(back)}
    assert contents(src).keys() <= contents(back).keys()
    restored = diffusers.DiffusionPipeline.from_pretrained(back)
    assert not packed_counts(restored)
    assert_close(image(restored), image(loaded), 1e-4)

    assert wp.pack_model(dense, "int8") is dense
    assert_close(image(dense), image(loaded), 1e-4)
    dense.save_pretrained(saved := tmp_path / "saved")
    for name in packed:
        (ours,), (theirs,) = ((folder / name).glob("*.safetensors") for folder in (saved, out))
        assert ours.name == theirs.name
        assert_same(load_file(ours), load_file(theirs))
    assert_close(image(wp.load_model(saved, device="cpu")), image(loaded), 1e-4)
    assert wp.verify(src, saved).ok


def test_stock_diffusers_refuses_it_until_the_plugin_is_imported(flux, out, tmp_path):
    wp.compress(flux, out, "int4", max_shard_size="40KB")
    assert (out / "transformer" / f"{WEIGHTS}.index.json").exists()
    script = f"""
import diffusers, pytest, torch
from tests.engines.diffusers.pipelines import image, packed_counts
with pytest.raises(ValueError, match="weightpress"):
    diffusers.FluxTransformer2DModel.from_pretrained({str(out)!r}, subfolder="transformer")
import weightpress.engines.diffusers
pipeline = diffusers.FluxPipeline.from_pretrained({str(out)!r}, dtype=torch.bfloat16)
pipeline.save_pretrained({str(tmp_path / "saved")!r})
again = diffusers.FluxPipeline.from_pretrained({str(tmp_path / "saved")!r}, dtype=torch.bfloat16)
assert torch.allclose(image(again), image(pipeline), atol=0.02)
print(packed_counts(again), again.transformer.dtype)
"""
    run = run_python("-c", script)
    assert run.stdout.strip() == f"{packed_counts(wp.load_model(out))} torch.bfloat16", run.stderr


@pytest.mark.parametrize("format", ["int4", "nf4", "fp8", "lossless"])
def test_one_model_of_a_pipeline(format, tmp_path, out):
    pipeline = make(pipelines.dit, torch.bfloat16)
    pipeline.save_pretrained(src := tmp_path / "src")
    with pytest.warns(UserWarning, match="import weightpress.engines.diffusers"):
        wp.compress(src, out, format, subfolder="transformer")
    model, dense = wp.load_model(out, device="cpu"), pipeline.transformer
    assert (type(model), model.dtype) == (type(dense), torch.bfloat16)
    assert model.num_parameters() == dense.num_parameters()
    wp.decompress(out, tmp_path / "back")
    assert (tmp_path / "back" / WEIGHTS).exists()
    back = type(dense).from_pretrained(tmp_path / "back", dtype=torch.bfloat16)
    x = torch.randn(1, 4, 16, 16).bfloat16(), torch.tensor([3]), torch.tensor([5])
    assert_close(model(*x).sample.float(), back(*x).sample.float())


def test_a_model_that_an_earlier_release_wrote_as_compressed_tensors(flux, out, tmp_path):
    src = shutil.copytree(flux / "transformer", tmp_path / "src")
    config = json.loads((src / "config.json").read_bytes())
    (src / "config.json").write_text("{}")  # so that it is not known for diffusers'
    wp.compress(src, out, "int8")
    stored = json.loads((out / "config.json").read_bytes())
    assert stored["quantization_config"]["quant_method"] == "compressed-tensors"
    (out / "config.json").write_text(json.dumps(config | stored))
    model = wp.load_model(out, device="cpu")
    assert isinstance(model.transformer_blocks[0].attn.to_q, wp.Linear)
    wp.decompress(out, tmp_path / "back")
    assert type(model).from_pretrained(tmp_path / "back").num_parameters() == model.num_parameters()


def test_patterns_may_name_a_component(flux, out, recwarn):
    layers = {r"^text_encoder_2\.": "int8"}
    report = wp.compress(flux, out, "int4", ignore=r"^text_encoder\.", layers=layers)
    formats = {(t.name.partition(".")[0], t.format) for t in report.tensors if t.format}
    assert formats == {("transformer", "int4"), ("text_encoder_2", "int8")}
    assert contents(out / "text_encoder") == contents(flux / "text_encoder")
    assert not [w for w in report.warnings if "pattern" in w]
    dry = wp.compress(flux, out.with_name("dry"), "int4", ignore="nowhere", dry_run=True)
    assert sum("nowhere" in warning for warning in dry.warnings) == 1


def test_other_forms_of_the_weights_are_left_out(own_flux, out):
    for name in ("vae", "transformer"):
        (own_flux / name / WEIGHTS).rename(own_flux / name / WEIGHTS.replace(".", ".fp16."))
    (own_flux / "vae" / "model.onnx").write_bytes(b"x")
    (own_flux / "whole.safetensors").write_bytes(b"x")
    with pytest.warns(UserWarning, match=r"whole\.safetensors"):
        report = wp.compress(own_flux, out, "int8")
    assert {path.name for path in (out / "vae").iterdir()} == {"config.json", WEIGHTS}
    assert any("model.onnx" in note for note in report.notes)
    assert image(wp.load_model(out, device="cpu")).isfinite().all()


def test_an_interrupted_pipeline_goes_on(flux, out, tmp_path, monkeypatch):
    stock = compress_model._write

    def failing(output, encoder, calibrated, weight, *rest):
        if weight.component == "transformer":
            raise OSError("disk full")
        return stock(output, encoder, calibrated, weight, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(compress_model, "_write", failing)
        with pytest.raises(wp.WeightpressError), pytest.warns(UserWarning, match="is kept"):
            wp.compress(flux, out, "int4")
    with pytest.raises(wp.WeightpressError, match="unfinished"):
        wp.load_model(out)
    resumed, whole = wp.compress(flux, out, "int4"), wp.compress(flux, tmp_path / "whole", "int4")
    assert "Resumed: text_encoder_2 was finished." in resumed.notes
    assert (contents(out), resumed.tensors) == (contents(tmp_path / "whole"), whole.tensors)


def test_bad_input_in_the_last_model_leaves_nothing(own_flux, out):
    tensors = load_file(path := own_flux / "transformer" / WEIGHTS)
    tensors["transformer_blocks.0.attn.to_q.weight"][0, 0] = torch.nan
    save_file(tensors, path)
    with pytest.raises(wp.WeightpressError, match=r"to_q.*NaN"):
        wp.compress(own_flux, out, "int4")
    assert not out.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("proj_out.bias"), "missing tensor proj_out.bias"),
        (lambda t: t.update(extra=torch.ones(1)), "unexpected tensor extra"),
        (lambda t: t.update({"proj_out.bias": torch.ones(1)}), r"the model needs \[16\]"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, flux, out):
    wp.compress(flux, out, "int4")
    tensors = load_file(path := out / "transformer" / WEIGHTS)
    change(tensors)
    save_file(tensors, path)
    with pytest.raises(wp.WeightpressError, match=message):
        wp.load_model(out)
    assert not wp.verify(flux, out).ok


def test_verify_sees_a_changed_copy(flux, out):
    wp.compress(flux, out, "int4")
    tensors = load_file(path := out / "vae" / WEIGHTS)
    save_file(tensors | {"quant_conv.bias": tensors["quant_conv.bias"] + 1}, path)
    assert [t.name for t in wp.verify(flux, out).tensors if t.problem] == ["vae.quant_conv.bias"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compress SRC OUT --calibrate", "pack_model"),
        ("compress SRC OUT --subfolder transformer --calibrate", "pack_model"),
        ("compress SRC OUT --max-size 1MB", "one model"),
        ("compress SRC OUT --ignore .", "nothing to compress"),
        ("compress SRC OUT.gguf", "is a diffusers pipeline"),
        ("convert SRC OUT", "name its subfolder: text_encoder, "),
        ("generate SRC hello", "is a diffusers pipeline"),
        ("eval SRC --original SRC", "is a diffusers pipeline"),
        ("compare SRC", "is a diffusers pipeline"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused(command, message, flux, out, cli):
    done = cli(*command.replace("SRC", str(flux)).replace("OUT", str(out)).split())
    assert (done.code, message in done.err, out.exists()) == (1, True, False), done.err


def test_load_model_takes_a_pipelines_options(flux, out, tmp_path):
    wp.compress(flux, out, "int8")
    pipeline = wp.load_model(out, text_encoder_2=None, dtype=torch.bfloat16)
    assert pipeline.text_encoder_2 is None
    pipeline.save_pretrained(tmp_path / "saved")
    assert wp.load_model(tmp_path / "saved", subfolder="transformer").dtype == torch.bfloat16
    (dense := make(pipelines.flux)).save_pretrained(tmp_path / "fp16", variant="fp16")
    assert_close(image(wp.load_model(tmp_path / "fp16", device="cpu")), image(dense), 1e-4)


def test_each_of_several_controlnets_is_copied(tmp_path, out):
    plain = make(pipelines.unet)
    nets = [diffusers.ControlNetModel.from_unet(plain.unet) for _ in range(2)]
    pipeline = diffusers.StableDiffusionControlNetPipeline.from_pipe(plain, controlnet=nets)
    pipeline.save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int8")
    assert len(wp.load_model(out).controlnet.nets) == 2


def test_the_copies_that_fusing_leaves_are_passed_over(tmp_path, out):
    (pipeline := make(pipelines.flux)).transformer.fuse_qkv_projections()
    pipeline.save_pretrained(tmp_path / "src")
    wp.compress(tmp_path / "src", out, "int8")
    assert_close(image(wp.load_model(out, device="cpu")), image(pipeline))


def test_the_card_does_not_call_an_earlier_compression_exact(flux, out, tmp_path):
    wp.compress(flux, tmp_path / "half", "int4", ignore="^text_encoder")
    wp.compress(tmp_path / "half", out, "int8")
    card = (out / "README.md").read_text()
    assert (" 0% in the median" in card, "had compressed already" in card) == (False, True)


def test_a_component_that_the_caller_passes_stays_where_it_is(flux, out):
    wp.compress(flux, out, "int8")
    own = make(pipelines.flux).vae.to("meta")
    assert wp.load_model(out, device="cpu", vae=own).vae.device.type == "meta"


def test_tune_takes_only_the_packed_models_of_a_pipeline(flux, out, monkeypatch):
    def sweep(cases, *_):
        found.append({str(case) for case in cases})
        return SimpleNamespace(run=lambda _: [], gpu="", timers=[])

    found = []
    monkeypatch.setattr("weightpress.sweep.api.Sweep", sweep)
    wp.compress(flux, out, "fp8", ignore="^text_encoder")
    for pipeline in (out, wp.load_model(out, device="cpu")):
        wp.tune(pipeline, only="matmul", batch=1)
    assert found[0] == found[1]
    assert {case.split()[0] for case in found[0]} == {"fp8"}
