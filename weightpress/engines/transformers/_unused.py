"""Tells the parts of a checkpoint that a model does not build from tensors that it would lose."""

import warnings
from collections.abc import Collection
from typing import Any

from weightpress.errors import refuse_tensors

# How configs count the draft layers, for speculative decoding, that follow the last real one.
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def check_unused(model: Any, keys: Collection[str]) -> None:
    """Pass over whole parts, such as a draft head or another task's head, and refuse the rest."""
    modules = dict(model.named_modules(remove_duplicate=False))
    config = model.config.get_text_config()
    counts = (getattr(config, name, None) for name in _DRAFT_COUNTS)
    drafts = max((count for count in counts if isinstance(count, int)), default=0)

    def part_of(key: str) -> str | None:
        path, prefix = key.split(".")[:-1], model.base_model_prefix
        if path[:1] == [prefix] and prefix not in modules:
            path = path[1:]
        elif path and path[0] not in modules and f"{prefix}.{path[0]}" in modules:
            path = [prefix, *path]
        for depth, step in enumerate(path):
            if (name := ".".join(path[: depth + 1])) in modules:
                continue
            if any(earlier.isdigit() for earlier in path[:depth]):  # inside a layer that is built
                return None
            built = len(modules[".".join(path[:depth])]._modules)
            is_layer = step.isdigit() and int(step) >= built + drafts
            return None if is_layer or not built else name
        return None

    parts = {key: part_of(key) for key in keys}
    lost = (key for key, part in parts.items() if part is None)
    refuse_tensors("unexpected", lost, f": {type(model).__name__} has no such weight")
    if names := ", ".join(sorted(set(filter(None, parts.values())))):
        text = f"{type(model).__name__} does not build {names}, so those tensors were not loaded."
        warnings.warn(text, stacklevel=2)
