"""How a quantization config names modules, so that transformers finds them once it has loaded."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from weightpress.checkpoint.io.source import Json
from weightpress.planning.names import module_of
from weightpress.planning.plan import ModelWeight

_TEXT_BLOCK = re.compile(r"(?:model\.|language_model\.)+(layers\..*)")
# Linear layers that share the embedding's weight, so that no file lists them.
_TIED_HEADS = (
    r"(.*\.)?(\w*lm_head(\.decoder)?|predictions\.decoder|vocab_projector|proj_out"
    r"|output_projection)$|decoder$"
)


def is_causal_lm(config: Json) -> bool:
    return bool(re.search("ForCausalLM|LMHeadModel", str(config.get("architectures"))))


def dense_modules(weights: Iterable[ModelWeight]) -> list[str]:
    """The modules whose weights are matrices and stay dense."""
    matrices = (w.name for w in weights if not w.format and len(w.spec.shape) == 2)
    return [module for name in matrices if (module := module_of(name))]


def ignore_list(weights: Sequence[ModelWeight], config: Json) -> list[str]:
    """Names and patterns for the modules that stay dense.

    The list must be exact. A dense Linear that it misses is loaded with random weights, and a
    packed one that it matches is loaded without its scales.
    """
    modules: list[str] = []
    for weight in (weight for weight in weights if not weight.format):
        if len(weight.spec.shape) == 2:  # under its names in the file and in the model
            modules += filter(None, map(module_of, (weight.name, weight.parameter, *weight.tied)))
        elif len(weight.spec.shape) == 3 and "experts" in weight.name:
            modules.append(weight.name.rpartition(".")[0])
    names = (name for w in weights if w.format for name in (w.name, w.parameter))
    packed = {module for name in names if (module := module_of(name))}
    heads = [_excluding(_TIED_HEADS, packed)] if _may_be_renamed(config) else []
    return sorted({"lm_head", *heads, *aliases(modules, packed, config)})


def _may_be_renamed(config: Json) -> bool:
    """Whether the model is of a kind whose modules transformers may rename as it loads them."""
    return not is_causal_lm(config) and "architectures" in config


def aliases(modules: Iterable[str], others: Iterable[str], config: Json) -> list[str]:
    """Names or patterns that match the modules however the model nests them, and no `others`."""
    if not _may_be_renamed(config):  # `AutoModel` drops the prefix "model."
        found = ([m, m.removeprefix("model.")] if ".layers." in m else [m] for m in modules)
        return list(dict.fromkeys(name for names in found for name in names))
    by_ending = defaultdict(list)
    for other in others:
        for dot in re.finditer(r"\.", other):
            by_ending[other[dot.end() :]].append(other)
    patterns = []
    for module in modules:
        text = _TEXT_BLOCK.fullmatch(module)
        parent, ending = (r"(model|language_model)\.", text[1]) if text else ("", module)
        patterns.append(_excluding(rf"(.*\.)?{parent}{re.escape(ending)}$", by_ending[ending]))
    return list(dict.fromkeys(patterns))


def _excluding(pattern: str, modules: Iterable[str]) -> str:
    """The pattern as a config holds it, changed so that it matches none of `modules`."""
    caught = "|".join(sorted(re.escape(module) for module in modules if re.match(pattern, module)))
    return rf"re:(?!(.*\.)?({caught})$)(?:{pattern})" if caught else f"re:{pattern}"
