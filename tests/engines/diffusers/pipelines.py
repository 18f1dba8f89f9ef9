"""Small random pipelines. Without diffusers, importing this skips a file."""

import string

import pytest
import torch

import weightpress as wp

diffusers = pytest.importorskip("diffusers")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")


def _tokenizer():
    letters = ["<pad>", *string.ascii_lowercase, " "]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", model_max_length=16
    )


def _vae(**settings):
    sizes = {"block_out_channels": (32,), "layers_per_block": 1, "latent_channels": 4}
    return diffusers.AutoencoderKL(sample_size=16, **sizes, **settings)


def _clip():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    ids = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.CLIPTextConfig(num_hidden_layers=1, **sizes, **ids)
    return transformers.CLIPTextModel(config)


def flux():
    t5 = transformers.T5Config(vocab_size=32, d_model=64, d_ff=128, num_layers=1, num_heads=2)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        axes_dims_rope=(8, 12, 12),
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(shift_factor=0.1),
        text_encoder=_clip(),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=_tokenizer(),
        transformer=transformer,
    )


def dit():
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=32, num_layers=2, sample_size=16, out_channels=8
    )
    return diffusers.DiTPipeline(transformer, _vae(), diffusers.DDIMScheduler())


def unet():
    model = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(64, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=64,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = _vae(), _clip(), _tokenizer(), model, scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def make(build, dtype=torch.float32):
    torch.manual_seed(0)
    pipeline = build().to(dtype)
    for model in models(pipeline).values():
        model.eval()
    return pipeline


def models(pipeline):
    return {k: m for k, m in pipeline.components.items() if isinstance(m, torch.nn.Module)}


def arguments(pipeline, seed=0):
    shared = {"num_inference_steps": 3, "output_type": "np"}
    shared["generator"] = torch.Generator().manual_seed(seed)
    if isinstance(pipeline, diffusers.DiTPipeline):
        return shared | {"class_labels": [seed]}
    if isinstance(pipeline, diffusers.FluxPipeline):
        shared["max_sequence_length"] = 16
    return shared | {"prompt": f"a {string.ascii_lowercase[seed:]}"[:14], "height": 16, "width": 16}


def image(pipeline, seed=0):
    pipeline.set_progress_bar_config(disable=True)
    return torch.from_numpy(pipeline(**arguments(pipeline, seed)).images)


def packed_counts(pipeline):
    """The number of packed layers in each model that has any."""
    counts = {
        name: sum(isinstance(module, wp.Linear) for module in model.modules())
        for name, model in models(pipeline).items()
    }
    return {name: count for name, count in counts.items() if count}
