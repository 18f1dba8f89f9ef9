"""Looks inside one block by running it: what its layers are given, and in which order."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from weightpress.calibration.settings import Call
from weightpress.calibration.streams import Overrides, model_errors, overriding, replay, watching
from weightpress.calibration.tape import Tape


@dataclass
class Pair:
    """One batch at a block's entrance."""

    original: Call
    compressed: Call
    masks: list[torch.Tensor]  # false at padding
    original_tape: Tape = field(default_factory=Tape)
    compressed_tape: Tape = field(default_factory=Tape)

    def real(self, x: torch.Tensor) -> torch.Tensor:
        return real_tokens(x, self.masks)


def real_tokens(x: torch.Tensor, masks: list[torch.Tensor]) -> torch.Tensor:
    """`x` [..., K] as [tokens, K], without those of padding."""
    rows = x.reshape(-1, x.shape[-1])
    fitting = [mask.flatten() for mask in masks if mask.numel() == len(rows)]
    if x.ndim == 3 and not any(mask.shape == x.shape[:2] for mask in masks):  # time first
        fitting = [mask.T.flatten() for mask in masks if mask.T.shape == x.shape[:2]]
    return rows[torch.stack(fitting).all(0).to(x.device)] if fitting else rows


class _Seen(BaseException):
    """Ends a run early."""


def first_argument(call: Call) -> torch.Tensor:
    tensor: torch.Tensor = next(iter((*call.args, *call.kwargs.values())))
    return tensor


class Probe:
    def __init__(self, model: torch.nn.Module, name: str) -> None:
        self.model, self.name, self.block = model, name, model.get_submodule(name)

    def run(self, call: Call, overrides: Overrides) -> Any:
        with overriding(self.model, overrides), model_errors(self.model):
            return replay(self.block, call)

    def calls(self, layers: Iterable[str], call: Call, overrides: Overrides) -> dict[str, Call]:
        """The first call of each layer that is reached, in order. The run ends at the last."""
        modules = {name: self.model.get_submodule(name) for name in layers}
        found: dict[str, Call] = {}

        def see(name: str, call: Call) -> None:
            found.setdefault(name, call)
            if len(found) == len(modules):
                raise _Seen

        with watching(modules, see), suppress(_Seen):
            self.run(call, overrides)
        return found

    def stages(self, layers: list[str], pairs: list[Pair]) -> list[list[str]]:
        """The layers that any batch reaches, in order, grouped by the input that they share."""
        found: list[list[str]] = []
        for pair in pairs:
            if not layers:
                break
            groups: dict[object, list[str]] = {}
            for name, call in (calls := self.calls(layers, pair.compressed, {})).items():
                x = first_argument(call)
                groups.setdefault((x.data_ptr(), x.shape, x.stride()), []).append(name)
            found += groups.values()
            layers = [name for name in layers if name not in calls]
        return found

    def residuals(self, layers: list[str], call: Call) -> dict[str, str]:
        """For each of `layers` whose output is simply added to the input of a norm, that norm."""
        named = self.block.named_modules(prefix=self.name)
        norms = {n: m for n, m in named if getattr(m._parameters.get("weight"), "ndim", 0) == 1}
        modules = norms | {name: self.model.get_submodule(name) for name in layers}
        seen: dict[str, torch.Tensor] = {}
        with watching(modules, lambda name, call: seen.setdefault(name, first_argument(call))):
            output = self.run(call, {})
        order, found = list(seen), {}
        for layer in (layer for layer in layers if layer in seen and norms):
            y, at = modules[layer].forward(seen[layer]).float(), order.index(layer)
            earlier = [n for n in order[:at] if n in norms and seen[n].shape == y.shape]
            later = [*(seen[name] for name in order[at + 1 :]), *tree_leaves(output)[:1]]
            for total in later if earlier else ():
                if isinstance(total, torch.Tensor) and total.shape == y.shape:
                    misfit = (total.float() - seen[earlier[-1]] - y).norm(dim=-1) / y.norm(dim=-1)
                    if misfit.nanmedian() < 0.05:
                        found[layer] = earlier[-1]
        return found
