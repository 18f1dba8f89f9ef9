"""Tensor names, as a state dict spells them."""


def module_of(name: str) -> str | None:
    """The module whose `weight` this tensor is, or None for any other tensor."""
    module, _, last = name.rpartition(".")
    return module if last == "weight" else None


def key_of(module: str, suffix: str) -> str:
    """The name of a module's tensor. The root module's name is empty."""
    return f"{module}.{suffix}" if module else suffix
