"""Finds the token embedding that a packed module can replace, with its tied heads."""

from typing import Any, NamedTuple

import torch

from weightpress.planning.modules import is_conv1d, is_linear, tied_parameters
from weightpress.planning.names import key_of
from weightpress.planning.weight_reads import read_by_parents


class TokenTable(NamedTuple):
    """The names of a model's input embedding, and of the heads that are tied to it."""

    name: str
    heads: list[str]


def token_table(model: Any) -> TokenTable | None:
    """None unless our modules can take the places of the embedding and of all its heads."""
    try:
        table = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    scaled = type(table).__name__.startswith("Gemma") and hasattr(table, "scalar_embed_scale")
    if (
        not (scaled or type(table) is torch.nn.Embedding)
        or table.max_norm
        or "forward" in vars(table)
    ):
        return None
    name, *others = [n for n, m in model.named_modules(remove_duplicate=False) if m is table]
    key = key_of(name, "weight")
    heads = sorted(k.rpartition(".")[0] for k in tied_parameters(model).get(key, ()) if k != key)
    fits = all(is_linear(h) and not is_conv1d(h) for h in map(model.get_submodule, heads))
    is_read = not read_by_parents(model).isdisjoint(map(model.get_submodule, (name, *heads)))
    return TokenTable(name, heads) if fits and not others and not is_read else None
