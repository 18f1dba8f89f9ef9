"""How a quantization config names modules, so that transformers finds them once it has loaded."""

import re
from collections.abc import Iterable

from weightpress.checkpoint.io.source import Json
from weightpress.planning.names import module_of
from weightpress.planning.plan import ModelWeight

_TEXT_BLOCK = re.compile(r"(?:model\.|language_model\.)+(layers\..*)")
# Linear layers that share the embedding's weight, so that no file lists them.
_TIED_HEADS = (
    r"re:(.*\.)?(\w*lm_head(\.decoder)?|predictions\.decoder|vocab_projector|proj_out"
    r"|output_projection)$|decoder$"
)


def is_causal_lm(config: Json) -> bool:
    return bool(re.search("ForCausalLM|LMHeadModel", str(config.get("architectures"))))


def dense_modules(weights: Iterable[ModelWeight]) -> list[str]:
    """The modules whose weights are matrices and stay dense."""
    matrices = (w.name for w in weights if not w.format and len(w.spec.shape) == 2)
    return [module for name in matrices if (module := module_of(name))]


def ignore_list(weights: Iterable[ModelWeight], config: Json) -> list[str]:
    """Names and patterns for the modules that stay dense.

    The list must be complete: a dense Linear that it misses is loaded with random weights.
    """
    modules: list[str] = []
    for weight in (weight for weight in weights if not weight.format):
        if len(weight.spec.shape) == 2:  # under its names in the file and in the model
            modules += filter(None, map(module_of, (weight.name, weight.parameter, *weight.tied)))
        elif len(weight.spec.shape) == 3 and "experts" in weight.name:
            modules.append(weight.name.rpartition(".")[0])
    heads = [_TIED_HEADS] if _may_be_renamed(config) else []
    return sorted({"lm_head", *heads, *(n for module in modules for n in aliases(module, config))})


def _may_be_renamed(config: Json) -> bool:
    """Whether the model is of a kind whose modules transformers may rename as it loads them."""
    return not is_causal_lm(config) and "architectures" in config


def aliases(module: str, config: Json) -> list[str]:
    """Names or patterns that match the module, even if the model class nests it differently."""
    if not _may_be_renamed(config):  # `AutoModel` drops the prefix "model."
        return [module, module.removeprefix("model.")] if ".layers." in module else [module]
    if text := _TEXT_BLOCK.fullmatch(module):
        return [rf"re:(.*\.)?(model|language_model)\.{re.escape(text[1])}$"]
    return [rf"re:(.*\.)?{re.escape(module)}$"]
