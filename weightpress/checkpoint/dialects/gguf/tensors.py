"""A model's tensors in transformers and in llama.cpp: their names, and how their data differs."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from weightpress.checkpoint.io.gguf_file import import_gguf
from weightpress.checkpoint.io.safetensors_file import MAX_TENSORS
from weightpress.checkpoint.io.source import Json
from weightpress.errors import InputError

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Link(NamedTuple):
    """One of transformers' tensors, as a tensor of the file or one expert's part of it."""

    name: str  # in the file
    required: bool
    shape: tuple[int, ...]  # as the config has it
    expert: int | None = None
    heads: int = 0  # if llama.cpp interleaves the two halves of each head's rows
    plus_one: bool = False  # whether it stores a norm with the 1 that transformers adds

    def converter(self, to_file: bool) -> Callable[[torch.Tensor], torch.Tensor]:
        """Only whole rows move, so this serves blocks too."""

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if self.heads:
                sizes = (self.heads, 2, -1) if to_file else (self.heads, -1, 2)
                tensor = torch.unflatten(tensor, 0, sizes).transpose(1, 2).flatten(0, 2)
            return tensor.float() + (1 if to_file else -1) if self.plus_one else tensor

        return convert

    def check(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise InputError(f"{self.name} is {[*shape]}, but the settings need {[*self.shape]}")
        if self.heads and shape[0] % (2 * self.heads):
            raise InputError(f"{self.name} has {shape[0]} rows, which are not {self.heads} heads")


def _modules(architecture: str, config: Json) -> Iterator[str]:
    """Those of a block, but for its experts."""
    yield from ("input_layernorm", "post_attention_layernorm", "self_attn.o_proj")
    if architecture == "phi3":
        yield from ("self_attn.qkv_proj", "mlp.gate_up_proj", "mlp.down_proj")
        return
    yield from (f"self_attn.{name}_proj" for name in "qkv")
    if architecture in ("qwen3", "qwen3moe", "gemma3"):
        yield from ("self_attn.q_norm", "self_attn.k_norm")
    if architecture.startswith("gemma"):
        yield from ("pre_feedforward_layernorm", "post_feedforward_layernorm")
    if architecture == "qwen2moe":
        yield from ("mlp.shared_expert_gate", *(f"mlp.shared_expert.{p}" for p in _PROJECTIONS))
    if experts_of(config):
        yield "block_sparse_moe.gate" if architecture == "llama" else "mlp.gate"
    else:
        yield from (f"mlp.{name}" for name in _PROJECTIONS)


def _shape(module: str, config: Json) -> tuple[int, ...]:
    """Of a module's weight."""
    hidden, size = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    own = "shared_expert_" if ".shared_expert." in module else "moe_" * (".experts." in module)
    inner = config.get(f"{own}intermediate_size") or config["intermediate_size"]
    rows = dict.fromkeys(("embed_tokens", "lm_head"), int(config["vocab_size"]))
    rows |= {"q_proj": q, "k_proj": kv, "v_proj": kv, "qkv_proj": q + 2 * kv}
    rows |= {"gate_proj": inner, "up_proj": inner, "gate_up_proj": 2 * inner}
    rows |= {"gate": experts_of(config), "shared_expert_gate": 1}
    others = {"o_proj": (hidden, q), "down_proj": (hidden, inner)}
    last = module.rpartition(".")[2]
    if last.endswith("norm"):
        return (size if last in ("q_norm", "k_norm") else hidden,)
    return others.get(last) or (rows[last], hidden)


def _takes_bias(architecture: str, module: str) -> bool:
    """llama.cpp would ignore or refuse any other."""
    if architecture == "llama":
        return module.endswith("_proj")
    return architecture.startswith("qwen2") and module[-7:] in (".q_proj", ".k_proj", ".v_proj")


def text_name(name: str) -> str:
    """A tensor's name in the text model of Gemma 3."""
    return re.sub(r"^(language_model\.|(model\.)language_model\.)", r"\2", name)


def experts_of(config: Json) -> int:
    count: int = config.get("num_experts") or config.get("num_local_experts") or 0
    return count


def links(architecture: str, config: Json) -> dict[str, Link]:
    """Every tensor that the model may have, by transformers' name, in the order of the file."""
    gguf, depth, experts = import_gguf(), config["num_hidden_layers"], experts_of(config)
    if depth * (3 * experts + 20) > MAX_TENSORS:
        raise InputError(f"{depth:,} blocks of {experts:,} experts are above the limit of tensors")
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    rename = gguf.get_tensor_name_map(known[architecture], depth).get_name
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    found = {}

    def add(module: str, required: bool = True) -> None:
        own = heads.get(module.rpartition(".")[2], 0) * (architecture == "llama")
        plus_one = architecture.startswith("gemma") and module.endswith("norm")
        name, shape = rename(module), _shape(module, config)
        found[f"{module}.weight"] = Link(f"{name}.weight", required, shape, None, own, plus_one)
        if _takes_bias(architecture, module):
            found[f"{module}.bias"] = Link(f"{name}.bias", False, shape[:1], None, own)

    add("model.embed_tokens")
    for block in (f"model.layers.{number}" for number in range(depth)):
        for module in _modules(architecture, config):
            add(f"{block}.{module}")
        for projection in _PROJECTIONS if experts else ():
            stack = f"{block}.mlp.experts.{projection}"
            link = Link(f"{rename(stack)}.weight", True, _shape(stack, config))
            parent, own = (
                ("block_sparse_moe", _MIXTRAL[projection])
                if architecture == "llama"
                else ("mlp", projection)
            )
            for expert in range(experts):
                found[f"{block}.{parent}.experts.{expert}.{own}.weight"] = link._replace(
                    expert=expert
                )
    add("model.norm")
    add("lm_head", required=False)
    return found
