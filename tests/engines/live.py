"""Models that are loaded in transformers. Without that package, importing this skips a file."""

import pytest
import torch

import weightpress as wp

transformers = pytest.importorskip("transformers")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def logits(model):
    with torch.no_grad():
        return model(torch.arange(16, device=model.device)[None]).logits.cpu().float()


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_close(actual, expected, limit=0.02):
    assert (actual - expected).norm() <= limit * expected.norm()


def packed_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, wp.Linear)}


def small(model_type, **settings):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 96}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()
