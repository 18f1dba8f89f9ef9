"""What a model's tensors are for, told from their names and shapes and from config.json.

This serves any checkpoint. Where there is a model to ask, `inventory` corrects the answers.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from weightpress.planning.components import is_diffusers_config
from weightpress.planning.names import module_of
from weightpress.specs import Spec


class Role(StrEnum):
    """Only linear layers are compressed by default. Any other role is a reason to stay dense."""

    LINEAR = "linear layer"
    NORM = "norm"
    HEAD = "output head"
    EMBEDDING = "embedding"
    ROUTER = "router"
    TOWER = "vision or audio tower"
    SHARED = "several layers share it"
    READ_BY_PARENT = "its parent module reads the weight"
    REARRANGED = "transformers rearranges it as it loads"
    KEPT_IN_FP32 = "diffusers keeps it in float32"
    CUSTOM = "no packed module can take its place"
    OTHER = "not a weight matrix"


# Searched in ".<module>.", in this order.
_PATTERNS = {
    Role.NORM: r"\.[^.]*(?i:norm)[^.]*\.$|\.ln(_\w+)?\.$",
    Role.HEAD: r"\.(lm_head|embed_out|output_layer|vocab_projector|classifier|qa_outputs)\."
    r"|^\.(head|output|proj_out(_\d)?|score|cls|output_projection)\."
    r"|\.(shared_head|eh_proj|mtp\.fc)\.",  # of a draft head; engines build these dense
    Role.EMBEDDING: r"embed|\.(wte|wpe|shared|emb|\w+_emb|relative_attention_bias)\.$",
    Role.ROUTER: r"\.(gate|shared_expert_gate|wg)\.$|\.(router|gating)\.",
    Role.TOWER: r"\.(vis(ion|ual)\w*|audio_\w+|multi_?modal_projector|mm_projector)\.",
}
# Layers that engines concatenate, so that they must all be stored alike.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq", "wk", "wv"),
    ("in_proj_qkv", "in_proj_z"),  # linear attention
    ("in_proj_b", "in_proj_a"),
)
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")
_STACK = re.compile(
    r"(.*\bexperts|.*\bblock_sparse_moe)\."
    r"(gate_up_proj|(?:gate|up|down)_proj|w[123]|fc[12]|(?:in|out)put_linear)(?:\.weight)?"
)
_LAST_PROJECTIONS = ("down_proj", "w2", "fc2", "output_linear")


def role_of(name: str, spec: Spec, config: Mapping[str, Any]) -> Role:
    module = module_of(name)
    if is_stack(name, spec):
        return role_of_stack(name)
    if module is None or len(spec.shape) != 2:
        return Role.OTHER
    for role, pattern in _PATTERNS.items():
        is_denoiser = role == Role.TOWER and is_diffusers_config(config)  # it is all "visual"
        if re.search(pattern, f".{module}.") and not is_denoiser:
            return role
    in_a_block = any(part.isdigit() for part in module.split("."))
    is_table = not in_a_block and spec.shape[0] == config.get("vocab_size")
    return Role.EMBEDDING if is_table else Role.LINEAR


def role_of_stack(name: str) -> Role:
    return Role.TOWER if re.search(_PATTERNS[Role.TOWER], f".{name}") else Role.LINEAR


def fusion_key(name: str) -> tuple[str, ...]:
    """Equal for the weights that an engine fuses into one layer."""
    if experts := _EXPERT.match(name) or _STACK.fullmatch(name):
        return (experts[1],)
    return sibling_key(name)


def sibling_key(name: str) -> tuple[str, ...]:
    """Equal for the weights that an engine concatenates, which share their input."""
    parent, _, last = name.removesuffix(".weight").rpartition(".")
    return next(((parent, *siblings) for siblings in _FUSED if last in siblings), (name,))


def is_expert(name: str) -> bool:
    return _EXPERT.match(name) is not None


def is_stack(name: str, spec: Spec) -> bool:
    """Whether the tensor is 3-D, and holds one projection of every expert of a block."""
    return len(spec.shape) == 3 and _STACK.fullmatch(name) is not None


def transposed_stacks(specs: Mapping[str, Spec], config: Mapping[str, Any]) -> set[str]:
    """The stacks that are [experts, K, N], as in gpt-oss and Llama 4, told by their shapes."""
    blocks: dict[str, dict[bool, str]] = defaultdict(dict)
    for name, spec in specs.items():
        if is_stack(name, spec) and (match := _STACK.fullmatch(name)):
            blocks[match[1]][match[2] in _LAST_PROJECTIONS] = name
    transposed = set()
    for block, names in blocks.items():
        if len(names) == 2:
            (_, a, b), (_, c, d) = specs[names[False]].shape, specs[names[True]].shape
            if (a, b) == (d, 2 * c) or (a == d == config.get("hidden_size") and b == c != a):
                transposed.add(block)
    return {n for n in specs if is_stack(n, specs[n]) and fusion_key(n)[0] in transposed}


def conv1d_weights(specs: Mapping[str, Spec], config: Mapping[str, Any]) -> set[str]:
    """The weights of GPT-2's Conv1D layers, which are stored [K, N]."""
    names = {n for n in specs if re.search(r"\b(c_attn|q_attn|c_fc|c_proj)\.weight$", n)}
    shapes = [specs[name].shape for name in names if "c_attn" in name]
    widened = any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in shapes)
    return names if widened or config.get("model_type") in _CONV1D_MODELS else set()


def names_a_tower(pattern: re.Pattern[str], name: str) -> bool:
    """Whether the pattern asks for a tower's layer, and does not just happen to match it."""
    tower = re.search(_PATTERNS[Role.TOWER], f".{name}")  # its span has a dot at each end
    found = pattern.search(name.removesuffix(".weight"))
    return bool(tower and found and found.start() < tower.end() - 2 and found.end() > tower.start())
