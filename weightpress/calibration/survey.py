"""Runs the whole model once before any block is solved, to find early what would fail late."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from weightpress.calibration.probe import first_argument, real_tokens
from weightpress.calibration.settings import Call
from weightpress.calibration.statistics import Statistics
from weightpress.calibration.streams import model_errors, replay, watching
from weightpress.errors import InputError


def count_calls(model: Any, names: Collection[str], batches: Sequence[Call]) -> Counter[str]:
    """The most times that one run calls each of these modules. Raises if a weight is not finite.

    Of batches with the same arguments, only the largest is run.
    """
    modules, most = {name: model.get_submodule(name) for name in names}, Counter[str]()
    calls: Counter[str] = Counter()

    def see(name: str, _: Call) -> None:
        calls[name] += 1
        for key, weight in modules[name].named_parameters(name, recurse=False):
            if calls[name] == 1 and weight.ndim > 1 and not weight.isfinite().all():
                raise InputError(f"tensor {key}: the weight holds a NaN or an infinity")

    def size(batch: Call) -> int:
        return sum(x.numel() for x in (*batch.args, *batch.kwargs.values()) if torch.is_tensor(x))

    kinds = {(len(batch.args), *batch.kwargs): batch for batch in sorted(batches, key=size)}
    with watching(modules, see), model_errors(model):
        for batch in kinds.values():
            calls.clear()
            replay(model, batch)
            most |= calls
    return most


def sum_over_calls(
    model: Any, widths: dict[str, int], batches: Sequence[Call], device: torch.device
) -> dict[str, Statistics]:
    """The inputs of linear layers that run more than once, as the original model gives them.

    A block is solved at its first visit, which would show only one of those inputs.
    """
    found = {name: Statistics(name, torch.empty(0, K, device=device)) for name, K in widths.items()}
    for batch in batches if found else ():

        def see(name: str, call: Call, masks: list[torch.Tensor] = batch.masks) -> None:
            found[name].add_inputs([real_tokens(first_argument(call), masks).float()])

        with (
            watching({name: model.get_submodule(name) for name in found}, see),
            model_errors(model),
        ):
            replay(model, batch)
    return found
