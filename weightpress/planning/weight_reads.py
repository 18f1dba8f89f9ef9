"""Finds the layers whose `weight` another module's forward pass uses, so that it must be dense.

The methods that `forward` can reach are scanned for attribute chains such as `self.dt_proj.weight`.
Bytecode serves, because a class need not have a source file.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

# What follows `weight` where a packed layer's stand-in will do; the last is `isinstance`.
_HARMLESS = (("dtype",), ("device",), ("is_cuda",), ("torch", "Tensor"))


class _Read(NamedTuple):
    path: str  # the attributes before `weight`
    from_self: bool  # if not, the chain starts at some local variable


def read_by_parents(model: torch.nn.Module) -> set[torch.nn.Module]:
    read: set[torch.nn.Module] = set()
    for module in model.modules():
        if isinstance(module, torch.nn.MultiheadAttention | torch.nn.TransformerEncoderLayer):
            read.update(module.children())
        elif hasattr(module, "A_log"):  # engines read these two in every Mamba mixer
            read.update(m for name, m in module.named_children() if name in ("dt_proj", "x_proj"))
        kind: type = type(module)
        for path, from_self in _reads_of(kind):
            if not _is_dormant(module, path):
                read.update(
                    child
                    for name, child in module.named_modules(remove_duplicate=False)
                    if name == path or (not from_self and name.endswith(f".{path}"))
                )
    return read


def _is_dormant(module: Any, path: str) -> bool:
    """Reads of large layers that inference never reaches."""
    if hasattr(module, "A_log"):  # a Mamba mixer hands this one to a fused kernel for training
        return path == "out_proj"
    if hasattr(module, "slow_but_exact"):  # BLOOM
        return not (module.slow_but_exact and module.pretraining_tp > 1)
    # DeBERTa, if it is given `query_states`, which no config does.
    return (type(module).__name__, path) == ("DisentangledSelfAttention", "in_proj")


@functools.lru_cache(1024)
def _reads_of(kind: type) -> frozenset[_Read]:
    reads: set[_Read] = set()
    pending, seen = ["forward"], {"forward"}
    while pending:
        for code in _methods(kind, pending.pop()):
            if "weight" in code.co_names:
                reads.update(_chains(code))
            pending += set(code.co_names) - seen
            seen.update(code.co_names)
    return frozenset(reads)


def _methods(kind: type, name: str) -> Iterator[CodeType]:
    """The code of a method in each class that defines it, and of the functions nested in that."""
    for base in kind.__mro__:
        method = vars(base).get(name)
        method = method.fget if isinstance(method, property) else method
        if base is not torch.nn.Module and isinstance(method, FunctionType):
            codes = [getattr(inspect.unwrap(method), "__code__", method.__code__)]
            for code in codes:
                codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            yield from codes


def _chains(code: CodeType) -> Iterator[_Read]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    root, chain = None, list[str]()
    for at, step in enumerate(steps):
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            # From Python 3.13 on, one instruction may load two variables.
            root, chain = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,), []
            continue
        after = tuple(following.argval for following in steps[at + 1 : at + 3])
        if step.argval == "weight" and chain and not (after in _HARMLESS or after[:1] in _HARMLESS):
            yield _Read(".".join(chain), root == ("self",))
        chain.append(step.argval)
