"""What a model's tensors are for, told from their names and shapes and from config.json."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from weightpress.checkpoint.io.source import Json
from weightpress.checkpoint.weights import module_of
from weightpress.formats.base import Spec

TOWER = "vision or audio tower"
# Matrices that stay dense, by a pattern that is searched in ".<module>."
_ROLES = {
    "norm": r"\.[^.]*(?i:norm)[^.]*\.$|\.ln(_\w+)?\.$",
    "output head": r"\.(lm_head|embed_out|output_layer|vocab_projector|classifier|qa_outputs)\."
    r"|^\.(head|output|proj_out|score|cls|output_projection)\.",
    "embedding": r"embed|\.(wte|wpe|shared|emb|\w+_emb|relative_attention_bias)\.$",
    "router": r"\.(gate|shared_expert_gate|wg)\.$|\.(router|gating)\.",
    TOWER: r"\.(vis(ion|ual)\w*|audio_\w+|multi_?modal_projector|mm_projector)\.",
}
# Layers that engines concatenate, so that they must all be stored alike.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")
_STACK = re.compile(
    r"(.*\bexperts|.*\bblock_sparse_moe)\."
    r"(gate_up_proj|(?:gate|up|down)_proj|w[123]|fc[12]|(?:in|out)put_linear)(?:\.weight)?"
)
_LAST_PROJECTIONS = ("down_proj", "w2", "fc2", "output_linear")
_TEXT_BLOCK = re.compile(r"(?:model\.|language_model\.)+(layers\..*)")
# Linear layers that share the embedding's weight, so that no file lists them.
_TIED_HEADS = (
    r"re:(.*\.)?(\w*lm_head(\.decoder)?|predictions\.decoder|vocab_projector|proj_out"
    r"|output_projection)$|decoder$"
)


def dense_role(name: str, spec: Spec, config: Json) -> str | None:
    """Why a tensor stays dense whatever the format, or None if it is a linear layer's weight."""
    module = module_of(name)
    if is_stack(name, spec):
        return TOWER if re.search(_ROLES[TOWER], f".{name}") else None
    if module is None or len(spec.shape) != 2:
        return "not a weight matrix"
    for role, pattern in _ROLES.items():
        if re.search(pattern, f".{module}."):
            return role
    in_a_block = any(part.isdigit() for part in module.split("."))
    if not in_a_block and spec.shape[0] == config.get("vocab_size"):
        return "embedding"
    return None


def fusion_key(name: str) -> tuple[str, ...]:
    """Equal for the weights that an engine fuses into one layer."""
    if experts := _EXPERT.match(name) or _STACK.fullmatch(name):
        return (experts[1],)
    return sibling_key(name)


def sibling_key(name: str) -> tuple[str, ...]:
    """Equal for the weights that an engine concatenates into one matrix."""
    parent, _, last = name.removesuffix(".weight").rpartition(".")
    return next(((parent, *siblings) for siblings in _FUSED if last in siblings), (name,))


def is_expert(name: str) -> bool:
    return _EXPERT.match(name) is not None


def is_stack(name: str, spec: Spec) -> bool:
    """Whether it holds one matrix of every expert of a block."""
    return len(spec.shape) == 3 and _STACK.fullmatch(name) is not None


def turned_stacks(specs: Mapping[str, Spec], config: Json) -> set[str]:
    """Those that are [experts, K, N], as gpt-oss and Llama 4 have them. The shapes tell."""
    blocks: dict[str, dict[bool, str]] = defaultdict(dict)
    for name, spec in specs.items():
        if is_stack(name, spec) and (match := _STACK.fullmatch(name)):
            blocks[match[1]][match[2] in _LAST_PROJECTIONS] = name
    turned = set()
    for block, names in blocks.items():
        if len(names) == 2:
            (_, a, b), (_, c, d) = specs[names[False]].shape, specs[names[True]].shape
            if (a, b) == (d, 2 * c) or (a == d == config.get("hidden_size") and b == c != a):
                turned.add(block)
    return {n for n in specs if is_stack(n, specs[n]) and fusion_key(n)[0] in turned}


def conv1d_weights(specs: Mapping[str, Spec], config: Json) -> set[str]:
    """The weights of GPT-2's Conv1D layers, which are stored [K, N]."""
    names = {n for n in specs if re.search(r"\b(c_attn|q_attn|c_fc|c_proj)\.weight$", n)}
    shapes = [specs[name].shape for name in names if "c_attn" in name]
    widened = any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in shapes)
    return names if widened or config.get("model_type") in _CONV1D_MODELS else set()


def is_causal_lm(config: Json) -> bool:
    return bool(re.search("ForCausalLM|LMHeadModel", str(config.get("architectures"))))


def ignore_list(dense: Iterable[tuple[str, Spec]], config: Json) -> list[str]:
    """compressed-tensors' `ignore`. A Linear that is missing from it loads with random weights."""
    modules = []
    for name, spec in dense:
        if len(spec.shape) == 2 and (module := module_of(name)) is not None:
            modules.append(module)
        elif len(spec.shape) == 3 and "experts" in name:
            modules.append(name.rpartition(".")[0])
    heads = [_TIED_HEADS] if _may_be_renamed(config) else []
    return sorted({"lm_head", *heads, *(n for module in modules for n in aliases(module, config))})


def _may_be_renamed(config: Json) -> bool:
    return not is_causal_lm(config) and "architectures" in config


def aliases(module: str, config: Json) -> list[str]:
    """Names that find it in a loaded model. Another class may load the file, and move its parts."""
    if not _may_be_renamed(config):  # `AutoModel` drops the first part
        return [module, module.removeprefix("model.")] if ".layers." in module else [module]
    if text := _TEXT_BLOCK.fullmatch(module):
        return [rf"re:(.*\.)?(model|language_model)\.{re.escape(text[1])}$"]
    return [rf"re:(.*\.)?{re.escape(module)}$"]


def names_a_tower(pattern: re.Pattern[str], name: str) -> bool:
    """Whether the pattern asks for a tower's layer, and does not just happen to match it."""
    tower = re.search(_ROLES[TOWER], f".{name}")  # its span has a dot at each end
    found = pattern.search(name.removesuffix(".weight"))
    return bool(tower and found and found.start() < tower.end() - 2 and found.end() > tower.start())
