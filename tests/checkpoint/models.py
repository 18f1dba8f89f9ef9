"""Small checkpoints, made without transformers."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import width
from weightpress.specs import Spec

Q = "model.layers.0.self_attn.q_proj.weight"
DOWN = "model.layers.1.mlp.down_proj.weight"


def llama(hidden=128, inner=192, dtype=torch.bfloat16, tied=True, zeros=0.0, like=None):
    """The tensors and config of a two-layer Llama, with weights fit for the format `like`."""
    hidden, inner = width(like, hidden), width(like, inner)
    shapes = {"model.embed_tokens": (96, hidden), "model.norm": (hidden,)}
    if not tied:
        shapes["lm_head"] = (96, hidden)
    for i in range(2):
        block = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
        block |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
        block |= {"mlp.down_proj": (hidden, inner)}
        block |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in block.items()}
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for module, shape in shapes.items():
        weight = torch.randn(shape, generator=generator) * 0.05 + (len(shape) == 1)
        weight[torch.rand(shape, generator=generator) < zeros] = 0
        if like and "_proj" in module:
            weight = like.example(Spec(shape, dtype), generator)
        tensors[f"{module}.weight"] = weight.to(dtype)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": str(dtype).removeprefix("torch."),
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 96,
        "tie_word_embeddings": tied,
    }
    return tensors, config


def save(folder, tensors, config, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    homes = {
        name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
        for i, name in enumerate(tensors)
    }
    for home in set(homes.values()):
        save_file({n: t for n, t in tensors.items() if homes[n] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def load(folder):
    """Copies of all tensors, and the config."""
    files = folder.glob("*.safetensors")
    tensors = {name: t.clone() for file in files for name, t in load_file(file).items()}
    return tensors, json.loads((folder / "config.json").read_bytes())


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
